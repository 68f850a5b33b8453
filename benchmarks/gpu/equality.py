"""One step's loss and gradients against the plain loop's in fp32."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch

from benchmarks.gpu.sides import Ours, Plain, Question
from raytune_vlm.data.batches import Step
from raytune_vlm.lm.packed import PackedModel
from raytune_vlm.tasks.model import Request
from raytune_vlm.training.feed import ahead

_NEW_TOKENS = 4
_LOSS_SCALE = 256  # keeps fp16's gradients from underflowing


@dataclass(frozen=True)
class Outcome:
    loss: float
    gradient: torch.Tensor
    answers: list[list[int]]  # in fp32 only: in half precision, near ties of a random model fall either way
    waits: int = 0
    flash: bool = False

    def errors(self, exact: "Outcome") -> tuple[float, float]:
        """Relative: of the loss, and of the gradient by its norm."""
        return abs(self.loss / exact.loss - 1), float((self.gradient - exact.gradient).norm() / exact.gradient.norm())


def _adapters(net: Any) -> list[torch.nn.Parameter]:
    """Filled by name, so that both sides start alike; a zero B would leave A without a gradient."""
    trainable = {name: one for name, one in sorted(net.named_parameters()) if one.requires_grad}
    for name, parameter in trainable.items():
        values = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        parameter.data.copy_(0.02 * values)
    return list(trainable.values())


def _gradient(adapters: Sequence[torch.nn.Parameter]) -> torch.Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in adapters]).cpu().double() / _LOSS_SCALE


@contextmanager
def _waits(device: torch.device) -> Iterator[list[Any]]:
    """Afterwards, the warnings of each time that the host waited for the GPU."""
    mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        mode("default")
    caught[:] = [one for one in caught if "synchronizing CUDA operation" in str(one.message)]


def plain_step(spec: Any, questions: Sequence[Question], device: torch.device, precision: str) -> Outcome:
    """One sample at a time."""
    plain, labels, loss = Plain(spec, device, precision), sum(len(one.answer) for one in questions), 0.0
    adapters, answers = _adapters(plain.net), []
    for one in questions:
        share = plain.net(**plain.inputs([one]), use_cache=False).loss * len(one.answer) / labels
        (share * _LOSS_SCALE).backward()
        loss += share.item()
    for one in questions if precision == "fp32" else ():
        inputs, how = plain.inputs([one], answered=False), {"do_sample": False, "eos_token_id": 0, "pad_token_id": 0}
        tokens = plain.net.eval().generate(**inputs, max_new_tokens=_NEW_TOKENS, **how)
        answers.append([token for token in tokens[0, inputs["input_ids"].shape[1] :].tolist() if token])
    return Outcome(loss, _gradient(adapters), answers)


def our_step(spec: Any, questions: Sequence[Question], device: torch.device, precision: str, cached: bool) -> Outcome:
    ours = Ours(spec, device, precision)
    pixels = ours.pixels(questions) if cached else {}
    features = dict(zip(pixels, ours.encoder()(list(pixels.values())) if pixels else (), strict=True))
    model, labels = ours.model(), sum(len(one.answer) for one in questions)
    batches, adapters = ours.collate(questions, 4096, features.get if cached else None), _adapters(model.net)
    list(ahead([Step(1, batches, [])], range(1, 2), device))  # which pins them
    with _waits(device) as waits:
        shares = [model(batch, Request())[0]["loss"] / labels for batch in batches]
        (torch.stack(shares).sum() * _LOSS_SCALE).backward()
    answers: dict[int, list[int]] = {}
    with torch.no_grad():
        for batch in batches:
            _, made = model.eval()(batch, Request(predict=True, max_new_tokens=_NEW_TOKENS))
            answers.update(zip(batch.members, made, strict=True))
    in_order = [answers[member] for member in sorted(answers)] if precision == "fp32" else []
    loss, flash = sum(share.item() for share in shares), cast(PackedModel, model.lm).flash
    return Outcome(loss, _gradient(adapters), in_order, len(waits), flash)


def verdict(ours: Outcome, plain: Outcome, exact: Outcome, device: torch.device) -> dict[str, Any]:
    """A row of the table. In half precision we may be three times as far from fp32 as the plain loop is."""
    errors, theirs = ours.errors(exact), plain.errors(exact)
    floors = (2e-3, 1e-2) if plain is not exact else (1e-5, 1e-5) if device.type == "cpu" else (1e-4, 1e-4)
    close = all(error <= max(3 * other, floor) for error, other, floor in zip(errors, theirs, floors, strict=True))
    return {
        "attention": "flash" if ours.flash else "sdpa",
        "loss error": f"{errors[0]:.1e}",
        "gradient error": f"{errors[1]:.1e}",
        "plain loop's": f"{theirs[1]:.1e}" if plain is not exact else "",
        "answers": "" if plain is not exact else "same" if ours.answers == exact.answers else "differ",
        "host waits": ours.waits if device.type == "cuda" else "",
        "result": "ok" if close and ours.answers == plain.answers and not ours.waits else "FAILED",
    }
