"""Trains the graph recipes on public sets, for each seed, and scores them beside a trivial baseline. Needs no Ray."""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import describe_machine, report
from raytune_vlm.data.shards import read_rows
from raytune_vlm.recipe import load_recipe
from tests import harness


def _shorter(epochs: int, every: int) -> list[str]:
    """For sets that the recipe was not tuned on."""
    same = ["model.initializer_range=0.1", "train.weight_decay=0", "graph.walks=4", "eval.plain=false"]
    return [*same, f"train.epochs={epochs}", f"eval.every={every}", "eval.before=false"]


RUNS = {  # the recipe, the data, its format, and what differs from the recipe
    "molesol": ("regression", "ogbg_molesol", "ogb", []),
    "molbace": ("classification", "ogbg_molbace", "ogb", []),
    "proteins": ("classification", "PROTEINS", "tu", ["graph.scope=640", "graph.max_length=2048", *_shorter(10, 70)]),
    "tox21": ("classification", "moleculenet/tox21.csv", "smiles", ["graph.labels=[NR-*, SR-*]", *_shorter(8, 784)]),
    "cora-nodes": ("nodes", "cora/cora.zip", "edge_list", []),
    "cora-links": ("links", "cora/cora.zip", "edge_list", []),
    "pretraining": ("pretraining", "ogbg_molbace", "ogb", []),
}


def recipe_for(name: str, data: Path, work: Path) -> dict[str, Any]:
    kind, path, form, changes = RUNS[name]
    recipe = load_recipe(harness.ROOT / f"pipelines/graph-{kind}.yaml", changes).to_dict()
    for source in (source for split in ("train", "validation", "test") for source in recipe["data"][split]):
        source |= {"path": str(data / path), "format": form}
    recipe["data"]["cache"] = str(work / "cache")
    return recipe | {"output": str(work / name), "tune": {}}


def trivial(run: Any, split: str) -> dict[str, float]:
    """The scores of always answering with the training mean, or the commonest class."""
    task = run.loop.task

    def references(of: str) -> list[dict[str, Any]]:
        shards = (shard for one in run.loop.splits[of] for shard in one.shards)
        return [task.reference(row) for shard in shards for row in read_rows(shard.uri).take(shard.rows()).to_pylist()]

    targets, labels = [one["target"] for one in references("train")], task.labels
    if labels.kind != "single":
        answer = np.nanmean(np.array(targets, float), 0).tolist()
    elif labels.binary:
        answer = targets.count(labels.classes[1]) / len(targets)
    else:
        answer = Counter(targets).most_common(1)[0][0]
    return task.score([one | {"prediction": answer} for one in references(split)])


def measure(name: str, recipe: dict[str, Any], seeds: Sequence[int], overrides: Sequence[str]) -> None:
    scores = []
    for seed in seeds:
        started, spent = time.perf_counter(), time.process_time()
        run = harness.fit(recipe, f"train.seed={seed}", *overrides)
        split = "test" if "test" in run.result else "validation"
        scores.append(run.result.get("test") or run.result["after"])
        times = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - spent}
        stages = {stage: run.result[stage] for stage in ("best_step", "plain", "after", "test") if stage in run.result}
        report(f"{name}, seed {seed}", {**stages, **times, "run": str(run.folder)})
    if run.loop.task.metrics:
        means = {metric: statistics.fmean(one[metric] for one in scores) for metric in scores[0]}
        report(name, {"split": split, "mean": means, "trivial": trivial(run, split)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the sets")
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("overrides", nargs="*", help="recipe keys to change; data.test=[] keeps the test unseen")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--work", type=Path, default=Path("runs/graph-quality"), help="for the cache and the runs")
    arguments = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        harness.join_group(scratch)
        recipe = recipe_for(arguments.run, arguments.data.absolute(), arguments.work.absolute())
        measure(arguments.run, recipe, arguments.seeds, arguments.overrides)


if __name__ == "__main__":
    main()
