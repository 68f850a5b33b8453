"""ANLS on SROIE's receipts: Cream with and without its OCR, Cream into a language model, and SmolVLM with OCR.

Of every twelve receipts, by name, two are the test split and one the validation split. Last weights are scored.
"""

import argparse
import json
import shutil
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from benchmarks.measure import describe_machine, evaluated, report, run_verb, steps_of
from benchmarks.workloads import SMOLVLM
from raytune_vlm.tasks.text_scores import score

Lines = list[dict[str, Any]]
_SPLITS = {0: "test", 6: "test", 3: "validation"}
_BARE = {"bare_questions": 1.0}  # the four questions are always worded alike
_WITH_LLM: dict[str, Any] = {
    "model": {
        "llm": "distilbert/distilgpt2",  # it has BART's tokens, and a fifth of SmolLM2-135M's layers
        "queries": 16,
        "attention": "eager",  # in bf16 on a CPU, the fused kernel's backward pass is slow
        "parts": dict.fromkeys(("vision", "aux_embeddings", "aux_layers"), "frozen"),
    },
    "lora": {"rank": 16, "alpha": 32},
    "document": _BARE | {"repetition_penalty": 1.0},  # amounts and dates repeat their digits
    "train": {"epochs": 3, "lr": 3e-4, "global_batch_size": 16},
    "scale": {"micro_batch_tokens": 4096},
}
RUNS: dict[str, dict[str, Any]] = {
    "cream": {
        "model": {
            "name": "facebook/bart-base",
            "vision": "facebook/dinov2-small",
            "max_patches": 128,
            "parts": {"vision": "frozen", "embeddings": "frozen"},
        },
        "document": _BARE | {"contrastive": 0.1, "word_dropout": [0, 0.33, 1]},
        "train": {"epochs": 3, "lr": 1e-4, "global_batch_size": 16},
    },
    "cream-llm": _WITH_LLM,
    "cream-llm-taught": _WITH_LLM | {"document": _WITH_LLM["document"] | {"query_loss": 1.0}},
    "vlm": {
        "model": {"name": SMOLVLM, "processor": {"do_image_splitting": False}},
        "train": {"epochs": 1, "lr": 5e-4, "global_batch_size": 16},
    },
}


def write_splits(sroie: Path, folder: Path) -> None:
    for at, image in enumerate(sorted((sroie / "img").iterdir())):
        for file in sroie.glob(f"*/{image.stem}.*"):
            (into := folder / _SPLITS.get(at % 12, "train") / file.parent.name).mkdir(parents=True, exist_ok=True)
            if not (into / file.name).exists():
                shutil.copy2(file, into)


def answers_in(folder: Path) -> Lines:
    receipts = (json.loads(file.read_text()) for file in sorted(folder.glob("key/*")))
    pairs = ((key, text.strip()) for receipt in receipts for key, text in receipt.items())
    return [{"prompt": f"What is the {key}?", "target": text} for key, text in pairs if text]


def recipe_of(name: str, folder: Path) -> dict[str, Any]:
    run = RUNS[name]
    return run | {
        "task": "document",
        "model": {"name": str(folder / "cream/model")} | run["model"],
        "data": {"train": [source_of(folder, "train")], "cache": str(folder / "cache")},
        "train": run["train"] | {"warmup_ratio": 0.05},
        "eval": {"max_new_tokens": 64},
    }


def source_of(folder: Path, split: str) -> dict[str, str]:
    return {"path": str(folder / "data"), "split": split, "format": "sroie"}


def figures(lines: Lines, known: dict[str, Counter[str]]) -> dict[str, Any]:
    """Shops recur among the receipts, so only an answer that training never had must have been read."""
    groups: dict[str, Lines] = defaultdict(list)
    for line in lines:
        groups[line["prompt"].split()[-1].rstrip("?")].append(line)
        groups["seen_answers" if line["target"] in known[line["prompt"]] else "new_answers"].append(line)
    whole, parts = score(lines), {name: score(some)["anls"] for name, some in sorted(groups.items())}
    counts = {"questions": len(lines), "new_answers": len(groups["new_answers"])}
    return {**counts, "anls": whole["anls"], "exact_match": whole["exact_match"], "anls_of": parts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sroie", type=Path, help="the folder that holds img/, box/ and key/")
    parser.add_argument("folder", type=lambda text: Path(text).absolute(), help="keeps the splits, cache and runs")
    parser.add_argument("overrides", nargs="*", help="recipe keys to change")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS), help="cream-llm* need cream")
    parser.add_argument("--suffix", default="", help="of the runs' names, to try other keys")
    parser.add_argument("--validation", action="store_true", help="score that split; for choosing settings")
    arguments = parser.parse_intermixed_args()
    folder, split = arguments.folder, "validation" if arguments.validation else "test"
    describe_machine()
    write_splits(arguments.sroie, folder / "data")
    known: dict[str, Counter[str]] = defaultdict(Counter)
    for line in answers_in(folder / "data/train"):
        known[line["prompt"]][line["target"]] += 1
    asked = answers_in(folder / "data" / split)
    guesses = [line | {"prediction": known[line["prompt"]].most_common(1)[0][0]} for line in asked]
    report(f"commonest answer, {split}", figures(guesses, known))
    for name in arguments.runs:
        run = folder / f"{name}{arguments.suffix}"
        _, result = run_verb("train", recipe_of(name, folder), run, *arguments.overrides)
        steps = steps_of(run)[-20:]
        last = {key: statistics.fmean(step[key] for step in steps) for key in steps[0] if key.startswith("loss")}
        report(run.name, {"records": result["records"], "seconds": result["seconds"], "last_steps": last})
        for share in (0, 0.33, 1) if name == "cream" else (0,):
            changes = f"data.{split}={json.dumps([source_of(folder, split)])}", f"document.dropped_words={share}"
            lines = evaluated(run, run / f"{split}-{share}.jsonl", split, *changes)
            report(f"{run.name}, {split}, {share:.0%} of the words dropped", figures(lines, known))


if __name__ == "__main__":
    main()
