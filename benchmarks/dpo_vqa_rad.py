"""DPO on vqa-rad's answers against SmolVLM's own wrong ones, and how much of what it learns is only style."""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from benchmarks.measure import COMMAND, report, run, run_verb
from benchmarks.workloads import WORKLOADS

VQA = WORKLOADS["vqa-rad"]
OPPOSITE = {"yes": "No", "no": "Yes"}
Record = dict[str, Any]


def is_right(said: str, answer: str) -> bool:
    """Whatever the style: a yes or a no must come first, and any other answer may be anywhere."""
    words, wanted = (" ".join(re.findall(r"\w+", text.lower())) for text in (said, answer))
    return f"{words} ".startswith(f"{wanted} ") if wanted in OPPOSITE else f" {wanted} " in f" {words} "


def source(file: Path, records: list[Record], format: str) -> list[Record]:
    file.write_text("".join(json.dumps(one) + "\n" for one in records))
    return [{"path": str(file), "format": format, "images": str(VQA.images)}]


def answered(start: Path, questions: list[Record], output: Path, overrides: list[str]) -> list[Record]:
    """The questions, each with what a recipe's untuned model or a run `said`."""
    if not output.exists():
        asked = json.dumps(source(output.with_suffix(".asked.jsonl"), questions, "qa"))
        changes = [f"data.test={asked}", *(one for one in overrides if one.startswith("scale."))]
        run([*COMMAND, "predict", start, *changes, "--output", output])
    said = {line["id"]: line["prediction"] for line in map(json.loads, output.read_text().splitlines())}
    return [one | {"said": said[one["id"]]} for one in questions]


def pair(one: Record, rejected: str) -> Record:
    return {"image": one["image"], "prompt": one["question"], "chosen": one["answer"], "rejected": rejected}


def own_errors(records: list[Record]) -> list[Record]:
    return [pair(one, one["said"]) for one in records if one["said"] and not is_right(one["said"], one["answer"])]


def accuracies(records: list[Record]) -> dict[str, float]:
    closed = [one for one in records if one["answer"].lower() in OPPOSITE]
    return {
        "exact_match": fmean(one["said"].lower() == one["answer"].lower() for one in records),
        "right_in_any_style": fmean(is_right(one["said"], one["answer"]) for one in records),
        "yes_or_no_right": fmean(is_right(one["said"], one["answer"]) for one in closed),
        "words": fmean(len(one["said"].split()) for one in records),
    }


def measure(folder: Path, overrides: list[str]) -> None:
    questions = [
        {"id": str(at), "image": image.name, "question": question, "answer": answer[:1].upper() + answer[1:]}
        for at, (question, answer, image) in enumerate(VQA.examples())
        if image
    ]
    images = sorted({one["image"] for one in questions})
    held = random.Random(0).sample(images, len(images) // 3)
    recipe = VQA.recipe(folder / "cache", epochs=2)
    recipe["fast"] = {"features": True}  # for the first `predict` too, so that no image is encoded twice
    (untuned := folder / "untuned.yaml").write_text(yaml.safe_dump(recipe))
    records = answered(untuned, questions, folder / "untuned.jsonl", overrides)
    train, before = ([one for one in records if (one["image"] in held) == side] for side in (False, True))
    closed = [one for one in before if one["answer"].lower() in OPPOSITE]
    pairs = {"train": own_errors(train), "validation": own_errors(before)}
    pairs["test"] = [pair(one, OPPOSITE[one["answer"].lower()]) for one in closed]  # both sides in one style
    recipe["data"] |= {name: source(folder / f"{name}.jsonl", some, "preference") for name, some in pairs.items()}
    recipe["objective"], recipe["train"]["lr"] = "dpo", 1e-4
    recipe["eval"] |= {"generate": False, "every_epochs": 2}
    _, result = run_verb("train", recipe, folder / "dpo", *overrides)
    report("own errors", {key: result[key] for key in ("records", "steps", "before", "after")})
    commoner = max(fmean(one["answer"].lower() == word for one in closed) for word in OPPOSITE)
    report("yes against no", {"pairs": len(closed), **result["test"], "best_constant": commoner})
    unseen = [one for one in questions if one["image"] in held]
    after = answered(folder / "dpo", unseen, folder / "tuned.jsonl", overrides)
    report("answers", {"questions": len(before), "before": accuracies(before), "after": accuracies(after)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="keys of the DPO recipe to change")
    parser.add_argument("--folder", type=Path, help="keep the data, cache and runs here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.folder or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        measure(folder, arguments.overrides)


if __name__ == "__main__":
    main()
