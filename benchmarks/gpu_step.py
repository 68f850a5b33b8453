"""Our step against the plain transformers + PEFT step, on the Qwen2-VL-2B architecture with random weights.

Needs no Ray, DeepSpeed or download. Both sides get their batches ready-made, as from a loader that keeps up.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image

from benchmarks.measure import report
from raytune_vlm.data.features import FeatureStore
from raytune_vlm.data.shards import SampleSet, ShardImages
from raytune_vlm.models.loading import DTYPES
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.features import FeatureWriter
from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Placement
from raytune_vlm.tasks.reading import collect, plan_readings, run_here
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.training.feed import ahead
from raytune_vlm.training.schedule import make_plan
from tests import tiny

QUERIES, EPOCHS = 8, 3
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
PRECISION: Any = "bf16" if GPU else "fp32"


def write_model(folder: Path, small: bool, depth: float = 1, words: int = 151936) -> tuple[int, int]:
    """Qwen2-VL-2B, or a share of its `depth`. Returns the decoder's and the tower's parameters in linear layers."""
    if small:
        model, processor = tiny.qwen2vl()
    else:
        processor, ids = tiny.qwen_processor(min_pixels=256 * 784, max_pixels=1280 * 784)
        sizes = {
            "hidden_size": 1536,
            "intermediate_size": 8960,
            "num_hidden_layers": int(28 * depth),
            "vocab_size": words,
        }
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        text = {**sizes, **tiny.ENDS, "num_attention_heads": 12, "num_key_value_heads": 2, "rope_parameters": rope}
        vision = {"depth": int(32 * depth), "embed_dim": 1280, "hidden_size": 1536, "num_heads": 16}
        config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids)
        with DEVICE:
            model = transformers.Qwen2VLForConditionalGeneration(config)
    model.to(DTYPES[PRECISION]).save_pretrained(folder)
    processor.save_pretrained(folder)
    decoder, tower = model.model.language_model.layers, model.model.visual.blocks
    return sum(p.numel() for p in decoder.parameters()), sum(p.numel() for p in tower.parameters())


def write_data(folder: Path, screenshots: int, small: bool) -> list[dict[str, str]]:
    rng, records = random.Random(0), []
    for number in range(screenshots):
        tiny.picture(folder / f"{number}.png", number, (112, 84) if small else (40 * 28, 32 * 28))
        for _ in range(QUERIES):
            question, answer = (" ".join(rng.choices(tiny.WORDS, k=count)) for count in (10, 12))
            records.append({"image": str(folder / f"{number}.png"), "question": question, "answer": answer})
    (folder / "data.json").write_text(json.dumps(records))
    return records


def timed(action: Callable[[], Any]) -> float:
    torch.accelerator.synchronize() if GPU else None
    started = time.perf_counter()
    action()
    torch.accelerator.synchronize() if GPU else None
    return time.perf_counter() - started


def peak_gb() -> float | None:
    """The most memory used since the last call."""
    if not GPU:
        return None
    peak = torch.cuda.max_memory_allocated() / 1e9
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def update(optimizer: Any) -> None:
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def plain(folder: Path, records: list[dict[str, str]], size: int, micro: int) -> float:
    """Seconds a sample, with `size` samples a step in micro-batches of `micro`."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=DTYPES[PRECISION]).to(DEVICE)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=r".*language_model.*_proj")
    model = get_peft_model(model, lora, autocast_adapter_dtype=False).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    chats = [
        [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": one["question"]}]},
            {"role": "assistant", "content": one["answer"]},
        ]
        for one in records[:micro]
    ]
    images = [Image.open(one["image"]) for one in records[:micro]]
    batch = processor(text=processor.apply_chat_template(chats), images=images, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, :-14] = -100
    batch = batch.to(DEVICE)

    def step() -> None:
        for _ in range(size // micro):
            model(**batch, use_cache=False).loss.backward()
        update(optimizer)

    step()
    return min(timed(step) for _ in range(2)) / size


def ours(recipe: Any) -> dict[str, float]:
    task, placement = recipe.make_task(), Placement(DEVICE, PRECISION)
    run_here(readings := plan_readings(task, recipe.data.train[0], recipe.data.cache))
    shards = collect(readings).samples.shards
    writer = FeatureWriter(task, placement, store := FeatureStore(recipe.data.cache + "/features"))
    stored = [ShardImages(shard.uri) for shard in shards]
    pixels = {key: task.pixels(images.read(key)) for images in stored for key in images.keys}
    keys = list(pixels)

    def encode_all() -> None:
        for some in (keys[at : at + 4] for at in range(0, len(keys), 4)):
            writer.write({key: pixels[key] for key in some})

    writer.encode([pixels[key] for key in keys[:4]])
    encoding = timed(encode_all)
    plan = make_plan(recipe.train, recipe.data.train, [SampleSet(shards, store.folder)])
    model = task.build(placement).to(DEVICE).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    numbers = range(1, plan.steps + 1)
    steps = list(map(StepMaker(task, plan, 0, 1, model.token_budget(), training=True), numbers))

    def train(count: int) -> None:
        for step in ahead(steps[:count], numbers[:count], DEVICE):
            for batch in step.batches:
                (model(batch, Request())[0]["loss"] / sum(b.weights["loss"] for b in step.batches)).backward()
            update(optimizer)

    warm_up = timed(lambda: train(2))
    batches = [batch for step in steps for batch in step.batches]
    return {
        "encoding_seconds": encoding,
        "warm_up_seconds": warm_up,
        "loop_seconds": timed(lambda: train(plan.steps)),
        "tokens": sum(batch.tokens for batch in batches),
        "computed_tokens": sum(batch.arrays["ids"].size for batch in batches),
        "patches": sum(len(one["pixel_values"]) for one in pixels.values()),
    }


def main(words: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=[""], help="overrides to try, such as 'fast.liger=true'")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, for a CPU")
    parser.add_argument("--screenshots", type=int, default=48)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--peak-tflops", type=float, default=989, help="the card's dense bf16 peak; default: H100 SXM")
    arguments, results = parser.parse_args(words), []
    with tempfile.TemporaryDirectory() as scratch:
        folder, size = Path(scratch), arguments.batch_size
        decoder, tower = write_model(folder / "model", arguments.tiny)
        records = write_data(folder, arguments.screenshots, arguments.tiny)
        peak_gb()
        tried = {m: (plain(folder / "model", records, size, m), peak_gb()) for m in (2, 4, 8) if m <= size}
        rate, memory = min(tried.values())
        report(
            "plain", {"device": torch.cuda.get_device_name() if GPU else "CPU", "seconds_and_gb_by_micro_batch": tried}
        )
        source = {"path": str(folder / "data.json"), "format": "qa"}
        recipe = {
            "model": {"name": str(folder / "model")},
            "data": {"train": [source], "cache": str(folder / "cache")},
            "train": {"epochs": EPOCHS, "global_batch_size": size, "group_size": QUERIES},
        }
        for variant in arguments.variants:
            own = ours(load_recipe(recipe, variant.split()))
            seconds, peer = own["encoding_seconds"] + own["loop_seconds"], rate * len(records) * EPOCHS
            # Linear layers of the decoder (forward, and backward to the input) and of the tower (forward) only.
            flops = 4 * decoder * own["computed_tokens"] + 2 * tower * own["patches"]
            plain_flops = 4 * decoder * own["tokens"] + 2 * tower * own["patches"] * QUERIES * EPOCHS
            figures = {
                "ratio": peer / seconds,
                "tokens_per_second": {"ours": own["tokens"] / seconds, "plain": own["tokens"] / peer},
                "share_of_peak": {
                    "ours": flops / seconds / arguments.peak_tflops / 1e12,
                    "plain": plain_flops / peer / arguments.peak_tflops / 1e12,
                },
                "memory_gb": {"ours": peak_gb(), "plain": memory},
                **own,
            }
            report(variant or "default", figures)
            results.append(figures)
    return results


if __name__ == "__main__":
    main()
