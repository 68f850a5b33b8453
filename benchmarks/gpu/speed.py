"""The cost of a fine-tune on each side. Both get their batches ready-made, as from a loader that keeps up."""

import gc
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors.numpy import load_file, save_file

from benchmarks.gpu.sides import Ours, Plain, Question, optimizer_for, update
from raytune_vlm.data.batches import Step
from raytune_vlm.tasks.model import Request
from raytune_vlm.training.feed import ahead

EPOCHS, TARGET = 3, 8


class Clock:
    """Measures seconds, and a GPU's memory."""

    tries = 3  # of the plain step, of which the quickest counts
    micro_batches: Sequence[int] = (2, 4, 8)  # likewise

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device, self.precision = device, precision

    def cost(self, action: Callable[[], Any]) -> float:
        wait = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        wait()
        started = time.perf_counter()
        action()
        wait()
        return time.perf_counter() - started

    def peak_gb(self) -> float | None:
        """The most memory used since the last call."""
        if self.device.type != "cuda":
            return None
        peak = torch.cuda.max_memory_allocated() / 1e9
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return peak


def plain_cost(spec: Any, questions: Sequence[Question], size: int, micro: int, clock: Clock) -> float:
    """Of one sample, with `size` samples a step in micro-batches of `micro`. Infinite if those do not fit."""
    plain = Plain(spec, clock.device, clock.precision)
    optimizer, batch = optimizer_for(plain.net), plain.inputs(questions[:micro])

    def step() -> None:
        for _ in range(size // micro):
            plain.net(**batch, use_cache=False).loss.backward()
        update(optimizer)

    try:
        return min(clock.cost(step) for _ in range(clock.tries)) / (size // micro * micro)
    except torch.OutOfMemoryError:
        return float("inf")


def best_plain(spec: Any, questions: Sequence[Question], size: int, clock: Clock) -> dict[int, tuple[float, Any]]:
    """A sample's cost and the peak memory, by the micro-batch's size; the cheapest first."""
    clock.peak_gb()
    sizes = (micro for micro in clock.micro_batches if micro <= size)
    tried = {micro: (plain_cost(spec, questions, size, micro, clock), clock.peak_gb()) for micro in sizes}
    return dict(sorted(tried.items(), key=lambda item: item[1][0]))


def our_cost(spec: Any, questions: Sequence[Question], size: int, clock: Clock, epochs: int = EPOCHS) -> dict[str, Any]:
    """Of the whole run: encoding each screenshot once, writing its features, and every step."""
    ours = Ours(spec, clock.device, clock.precision)
    pixels, encoder = ours.pixels(questions), ours.encoder()
    fours = [list(pixels)[at : at + 4] for at in range(0, len(pixels), 4)]
    with tempfile.TemporaryDirectory() as cache:

        def encode(groups: Sequence[Sequence[str]], encoder: Any = encoder) -> None:
            for keys in groups:
                for key, features in zip(keys, encoder([pixels[key] for key in keys]), strict=True):
                    save_file(features, f"{cache}/{key}")

        encode(fours[:1])
        encoding = clock.cost(lambda: encode(fours))
        encoder.model = None  # as a run's encoders end before it trains
        model = ours.model()
        budget, optimizer = model.token_budget(), optimizer_for(model)
        parts = [questions[at : at + size] for at in range(0, len(questions), size)]
        epoch = [ours.collate(part, budget, lambda key: load_file(f"{cache}/{key}")) for part in parts]
    steps = [Step(number, batches, []) for number, batches in enumerate(epoch * epochs)]

    def train(count: int) -> None:
        for step in ahead(steps[:count], range(len(steps))[:count], clock.device):
            for batch in step.batches:
                (model(batch, Request())[0]["loss"] / sum(b.weights["loss"] for b in step.batches)).backward()
            update(optimizer)

    batches = [batch for step in steps for batch in step.batches]
    return {
        "encoding": encoding,
        "warm_up": clock.cost(lambda: train(2)),
        "loop": clock.cost(lambda: train(len(steps))),
        "tokens": sum(batch.tokens for batch in batches),
        "computed_tokens": sum(batch.arrays["ids"].size for batch in batches),
        "patches": sum(len(one["pixel_values"]) for one in pixels.values()),
    }
