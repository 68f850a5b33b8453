"""Checks the GPU path against plain transformers and PEFT, then times both on Qwen3-VL-2B's architecture."""

import argparse
import functools
import gc
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu import architectures, equality, speed, trace
from benchmarks.gpu.sides import QUESTIONS, make_questions
from benchmarks.gpu.spec import BareSpec
from raytune_vlm.errors import UserError
from raytune_vlm.models.gpu import use_gpu
from raytune_vlm.models.loading import DTYPES
from tests import tiny

FAMILIES = [
    *("llama", "smolvlm", "qwen2vl", "qwen25vl", "qwen3vl", "llava", "phi3v"),
    *("tiny_decoders.gemma3", "tiny_decoders.qwen35"),
    *("tiny_towers.qwen3moe", "tiny_towers.qwen3vlmoe", "tiny_towers.internvl", "tiny_towers.onevision"),
]
SCREENSHOT, THUMBNAIL = (1280, 1024), (256, 192)
Row = dict[str, Any]


def table(title: str, rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, ["---"] * len(columns), *([str(row.get(name, "")) for name in columns] for row in rows)]
    return "\n".join([f"## {title}\n", *(f"| {' | '.join(line)} |" for line in lines), ""])


def compare(name: str, folder: Path, device: torch.device, cases: Sequence[str], real: bool = False) -> Iterator[Row]:
    """A case is a precision, then `uncached` or any overrides. One that raises fails, and the others still run."""
    questions = make_questions(spec := BareSpec(folder), 1 if real else 2, SCREENSHOT if real else THUMBNAIL, True)
    plain = functools.cache(lambda precision: equality.plain_step(spec, questions, device, precision))
    for case in cases:
        precision, *words = case.split()
        own = BareSpec(folder, [word for word in words if word != "uncached"])
        try:
            ours = equality.our_step(own, questions, device, precision, cached="uncached" not in words)
            row = equality.verdict(ours, plain(precision), plain("fp32"), device)
        except (RuntimeError, UserError) as error:
            row = {"result": f"FAILED: {str(error).strip().splitlines()[0]}"}
        gc.collect()
        print(name, case, row["result"], file=sys.stderr)
        yield {"model": name, "case": case, **row}


def check_families(scratch: Path, kinds: Sequence[str], device: torch.device, half: str) -> Iterator[Row]:
    for kind in kinds:
        cases = ["fp32", half] if half != "fp32" else ["fp32"]
        if kind == "qwen3vl":
            cases += [f"{half} uncached", f"{half} fast.shared_prefix=false"]
            cases += [f"{half} model.attention=sdpa", "fp16"] * (half == "bf16")
        yield from compare(
            f"tiny {kind.rpartition('.')[2]}", Path(tiny.save_model(kind, scratch / kind)), device, cases
        )


def race(folder: Path, arguments: Any, clock: speed.Clock, unit: Callable[[float], Row]) -> list[Row]:
    """`unit` words the cost of the whole run."""
    spec, size = BareSpec(folder), arguments.batch_size
    questions = make_questions(spec, arguments.screenshots, THUMBNAIL if arguments.tiny else SCREENSHOT)
    micro, (rate, memory) = next(iter(speed.best_plain(spec, questions, size, clock).items()))
    plain = rate * len(questions) * speed.EPOCHS

    def row(name: str, cost: float, peak: float | None) -> Row:
        return {"": name, **unit(cost), "ratio": f"{plain / cost:.1f}x", "peak GB": f"{peak:.1f}" if peak else ""}

    rows = [row(f"plain, in micro-batches of {micro}", plain, memory)]
    for variant in arguments.variants:
        own = speed.our_cost(BareSpec(folder, variant.split()), questions, size, clock)
        rows.append(row(f"ours {variant}".strip(), own["encoding"] + own["loop"], clock.peak_gb()))
    return rows


def write_model(folder: Path, device: torch.device, precision: str, weights: bool) -> Path:
    config, processor = architectures.qwen3_vl_2b()
    if weights:
        torch.manual_seed(0)
        with device:
            config = transformers.AutoModelForImageTextToText.from_config(config, dtype=DTYPES[precision])
    for part in (config, processor):
        part.save_pretrained(folder)
    return folder


def count_flops(scratch: Path, arguments: Any) -> Iterator[str]:
    folder = write_model(scratch / "model", trace.DEVICE, "bf16", weights=False)
    arguments.screenshots, arguments.batch_size = 1, QUESTIONS  # FLOPs add up, so one stands for all
    with trace.traced() as card:
        rows = race(folder, arguments, trace.FlopCounter(card), lambda flops: {"TFLOPs": f"{flops / 1e12:.1f}"})
    yield table(f"FLOPs counted in a trace, not speed: Qwen3-VL-2B, one screenshot, {speed.EPOCHS} epochs", rows)


def measure(scratch: Path, arguments: Any, device: torch.device) -> Iterator[str]:
    gpu = device.type == "cuda"
    half = "fp32" if not gpu else "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    yield f"# {torch.cuda.get_device_name() if gpu else 'CPU'}, PyTorch {torch.__version__}\n"
    rows = list(check_families(scratch, arguments.families, device, half))
    if arguments.tiny:
        name, folder = "a tiny Qwen3-VL", Path(tiny.save_model("qwen3vl", scratch / "model"))
    else:
        name, folder = "Qwen3-VL-2B", write_model(scratch / "model", device, half, weights=True)
        rows += compare(name, folder, device, [half], real=True)
    yield table("Equality with the plain loop in fp32", rows)
    samples = arguments.screenshots * QUESTIONS * speed.EPOCHS
    rows = race(folder, arguments, speed.Clock(device, half), lambda s: {"samples a second": f"{samples / s:.1f}"})
    yield table(f"Speed: {name} in {half}, {QUESTIONS} questions a screenshot (target: {speed.TARGET}x)", rows)


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("variants", nargs="*", default=[""], help="overrides to time, such as 'fast.compile=true'")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--tiny", action="store_true", help="time a tiny model instead, on the CPU if there is no GPU")
    mode.add_argument("--trace", action="store_true", help="only count FLOPs and memory on the meta device")
    parser.add_argument("--families", nargs="*", default=FAMILIES, choices=FAMILIES, help="those to check")
    parser.add_argument("--screenshots", type=int, default=48)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu.md"))
    arguments, started, report = parser.parse_args(words), time.monotonic(), ""
    if arguments.screenshots < 1 or arguments.batch_size < 2:
        parser.error("it takes at least 1 screenshot, and 2 samples a step")
    device = torch.device("cpu" if arguments.trace or (arguments.tiny and not torch.cuda.device_count()) else "cuda:0")
    try:
        use_gpu(device)
    except UserError as error:
        parser.error(f"{str(error).splitlines()[0]}\nWithout a GPU, there are --trace and --tiny.")
    torch.backends.cudnn.allow_tf32 = False  # or the towers' convolutions would not be fp32 in the fp32 cases
    transformers.logging.disable_progress_bar()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        for part in count_flops(Path(name), arguments) if arguments.trace else measure(Path(name), arguments, device):
            print(part, flush=True)
            arguments.output.write_text(report := f"{report}{part}\n")
    print(f"Written to {arguments.output} in {time.monotonic() - started:.0f} s.")
    return int("FAILED" in report)


if __name__ == "__main__":
    sys.exit(main())
