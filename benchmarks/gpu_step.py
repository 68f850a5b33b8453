"""Our step against the plain transformers + PEFT step, on the Qwen2-VL-2B architecture with random weights.

It is the timing of `python -m benchmarks.gpu` on another model, with overrides read by the recipe itself.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu import architectures
from benchmarks.gpu.sides import QUESTIONS, make_questions
from benchmarks.gpu.speed import EPOCHS, Clock, best_plain, our_cost
from benchmarks.measure import report
from raytune_vlm.models.gpu import use_gpu
from raytune_vlm.models.loading import DTYPES
from raytune_vlm.recipe import load_recipe
from tests import tiny

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
PRECISION: Any = "bf16" if GPU else "fp32"
CLOCK = Clock(DEVICE, PRECISION)
timed = CLOCK.cost


def write_model(folder: Path, small: bool, depth: float = 1, words: int = 151936) -> tuple[int, int]:
    """Qwen2-VL-2B, or a share of its `depth`. Returns the decoder's and the tower's parameters in linear layers."""
    if small:
        model, processor = tiny.qwen2vl()
    else:
        config, processor = architectures.qwen2_vl_2b()
        text = config.text_config
        text.num_hidden_layers, text.vocab_size, config.vision_config.depth = int(28 * depth), words, int(32 * depth)
        text.layer_types = text.layer_types[:1] * text.num_hidden_layers
        with DEVICE:
            model = transformers.Qwen2VLForConditionalGeneration(config)
    model.to(DTYPES[PRECISION]).save_pretrained(folder)
    processor.save_pretrained(folder)
    decoder, tower = model.model.language_model.layers, model.model.visual.blocks
    return sum(p.numel() for p in decoder.parameters()), sum(p.numel() for p in tower.parameters())


def main(words: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=[""], help="overrides to try, such as 'fast.liger=true'")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, for a CPU")
    parser.add_argument("--screenshots", type=int, default=48)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--peak-tflops", type=float, default=989, help="the card's dense bf16 peak; default: H100 SXM")
    arguments, results = parser.parse_args(words), []
    use_gpu(DEVICE)
    with tempfile.TemporaryDirectory() as folder:
        decoder, tower = write_model(Path(folder), arguments.tiny)
        base = {
            "model": {"name": folder},
            "data": {},
            "train": {"epochs": EPOCHS, "global_batch_size": arguments.batch_size},
        }
        spec = load_recipe(base).make_task().lm  # type: ignore[attr-defined]
        questions = make_questions(spec, arguments.screenshots, (112, 84) if arguments.tiny else (40 * 28, 32 * 28))
        tried = best_plain(spec, questions, arguments.batch_size, CLOCK)
        rate, memory = next(iter(tried.values()))
        report(
            "plain", {"device": torch.cuda.get_device_name() if GPU else "CPU", "seconds_and_gb_by_micro_batch": tried}
        )
        for variant in arguments.variants:
            recipe = load_recipe(base, variant.split())
            spec, epochs = recipe.make_task().lm, recipe.train.epochs  # type: ignore[attr-defined]
            own = our_cost(spec, questions, recipe.train.global_batch_size, CLOCK, epochs)
            own |= {f"{stage}_seconds": own.pop(stage) for stage in ("encoding", "warm_up", "loop")}
            seconds, peer = own["encoding_seconds"] + own["loop_seconds"], rate * len(questions) * epochs
            # Linear layers of the decoder (forward, and backward to the input) and of the tower (forward) only.
            flops = 4 * decoder * own["computed_tokens"] + 2 * tower * own["patches"]
            plain_flops = 4 * decoder * own["tokens"] + 2 * tower * own["patches"] * QUESTIONS * epochs
            figures = {
                "ratio": peer / seconds,
                "tokens_per_second": {"ours": own["tokens"] / seconds, "plain": own["tokens"] / peer},
                "share_of_peak": {
                    "ours": flops / seconds / arguments.peak_tflops / 1e12,
                    "plain": plain_flops / peer / arguments.peak_tflops / 1e12,
                },
                "memory_gb": {"ours": CLOCK.peak_gb(), "plain": memory},
                **own,
            }
            report(variant or "default", figures)
            results.append(figures)
    return results


if __name__ == "__main__":
    main()
