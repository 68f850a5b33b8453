"""SmolVLM2 learns to tell real clips apart: python -m benchmarks.video FOLDER, which has a folder of clips a class."""

import argparse
import json
import random
import tempfile
from pathlib import Path

import raytune_vlm
from benchmarks.measure import report

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--question", default="Is there a fight in this video? Answer yes or no.")
    parser.add_argument("--answers", default="fight=yes,noFight=no", help="each class's folder, and its answer")
    parser.add_argument("--clips", type=int, nargs=2, default=(40, 20), help="of each class, to train and to score")
    parser.add_argument("--frames", type=int, default=2)
    arguments = parser.parse_args()
    records: dict[str, list[dict[str, str]]] = {"train": [], "validation": []}
    for name, answer in (pair.split("=") for pair in arguments.answers.split(",")):
        files = sorted(str(file) for file in (arguments.folder.resolve() / name).iterdir())
        cut = 2 * len(files) // 3  # neighbours are often cut from one recording, so the sides are kept apart
        for split, some, count in zip(records, (files[:cut], files[cut:]), arguments.clips, strict=True):
            chosen = random.Random(0).sample(some, count)
            records[split] += [{"video": file, "question": arguments.question, "answer": answer} for file in chosen]
    with tempfile.TemporaryDirectory() as scratch:
        data: dict[str, object] = {"cache": f"{scratch}/cache"}
        for split, some_records in records.items():
            Path(path := f"{scratch}/{split}.json").write_text(json.dumps(some_records))
            data[split] = [{"path": path, "format": "qa", "video": {"max_frames": arguments.frames}}]
        recipe = {"model": {"name": MODEL}, "data": data, "train": {"epochs": 2, "global_batch_size": 8, "lr": 1e-3}}
        recipe |= {"eval": {"max_new_tokens": 3, "every": 1000}, "tracking": {"mlflow": False}}
        result = raytune_vlm.train(recipe, [f"output={scratch}/run"])
        lines = Path(scratch, "run/predictions.jsonl").read_text().splitlines()
    report("video", {key: result[key] for key in ("records", "before", "after", "seconds")} | {"scored": len(lines)})


if __name__ == "__main__":
    main()
