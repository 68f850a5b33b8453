"""ANLS on SROIE receipts, a quarter of them held out: Cream, Cream with a language model, and SmolVLM with OCR."""

import argparse
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import raytune_vlm
from benchmarks.measure import describe_machine, report, run_verb, steps_of, worker_memory
from benchmarks.workloads import SHARED, SMOLLM, SMOLVLM
from raytune_vlm.data.shards import read_rows
from tests.harness import ready_for

_CREAM = {
    "name": "facebook/bart-base",
    "vision": "facebook/dinov2-small",
    "max_patches": 128,
    "parts": {"vision": "frozen", "embeddings": "frozen"},
}
_BARE = {"bare_questions": 1.0}  # the four questions are always worded alike
RUNS: dict[str, dict[str, Any]] = {
    "cream": {
        "model": _CREAM,
        "document": _BARE | {"contrastive": 0.1},
        "train": {"epochs": 16, "lr": 1e-4},
    },
    "cream-pixels": {
        "model": _CREAM,
        "document": _BARE | {"inputs": "pixels"},
        "train": {"epochs": 16, "lr": 1e-4},
    },
    "cream-llm": {
        "model": _CREAM | {"llm": SMOLLM, "queries": 16},
        "document": _BARE | {"repetition_penalty": 1.0},  # amounts and dates repeat their digits
        "train": {"epochs": 8, "lr": 2e-4},
    },
    "vlm": {
        "model": {"name": SMOLVLM, "processor": {"do_image_splitting": False}},
        "train": {"epochs": 4, "lr": 5e-4},
    },
}


def recipe_of(name: str, cache: Path) -> dict[str, Any]:
    source = {"path": str(SHARED / "document/sroie"), "format": "sroie"}
    return RUNS[name] | {
        "task": "document",
        "data": {"train": [source], "validation_share": 0.25, "split_method": "rank", "cache": str(cache)},
        "train": RUNS[name]["train"] | {"global_batch_size": 8, "warmup_ratio": 0.05, "checkpoint_every": 10_000},
        "eval": {"every": 10_000, "max_new_tokens": 64},  # only the last step is scored, so nothing is chosen by it
    }


def most_common(cache: Path) -> dict[str, Any]:
    """Answers each question as the training receipts most often do."""
    ready = ready_for(recipe_of("vlm", cache))
    train, held = (
        [row for shard in ready.sets[split][0].shards for row in read_rows(shard.uri).take(shard.rows()).to_pylist()]
        for split in ("train", "validation")
    )
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for row in train:
        answers[row["prompt"]][row["references"][0]] += 1
    guesses = [
        {"prediction": answers[row["prompt"]].most_common(1)[0][0], "place": [0], **ready.task.reference(row)}
        for row in held
    ]
    known = sum(row["references"][0] in answers[row["prompt"]] for row in held)  # shops recur among the receipts
    return {"train": len(train), "held_out": len(held), "answers_seen_in_training": known, **ready.task.score(guesses)}


def measure(name: str, folder: Path, overrides: list[str]) -> dict[str, Any]:
    measured, result = run_verb("train", recipe_of(name, folder / f"{name}-cache"), folder / name, *overrides)
    steps = steps_of(folder / name)
    figures = {stage: result[stage] for stage in ("before", "after")}
    if name == "cream":
        figures["after_without_ocr"] = raytune_vlm.evaluate(folder / name, ["document.inputs=pixels"])
    pace = {"steps": len(steps), "seconds_a_step": statistics.median(step["seconds"] for step in steps)}
    cost = {"minutes": measured.seconds / 60, "peak_gb": measured.peak_gb}
    return figures | pace | cost | worker_memory(folder / f"{name}.yaml", measured, *overrides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="recipe keys to change, such as train.max_steps=5")
    parser.add_argument("--runs", nargs="+", choices=["common", *RUNS], default=["common", *RUNS])
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs; default: a temporary one")
    arguments = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        for name in arguments.runs:
            report(name, measure(name, folder, arguments.overrides) if name in RUNS else most_common(folder / "cache"))


if __name__ == "__main__":
    main()
