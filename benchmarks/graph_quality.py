"""Trains the graph recipes on public sets, for each seed, and scores them beside a trivial baseline. Needs no Ray."""

import argparse
import functools
import json
import multiprocessing
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.graph_corpus import write_corpus
from benchmarks.measure import describe_machine, report
from raytune_vlm import storage
from raytune_vlm.data.shards import read_rows
from raytune_vlm.recipe import load_recipe
from raytune_vlm.settings import fingerprint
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
HELD_OUT = ("molesol", "molbace")  # the sets whose validation and test molecules pre-training never sees
OTHER_MOLECULES = ("moleculenet/tox21.csv", "moleculenet/BBBP.csv")
PRETRAINING = {  # the recipe, and what differs from it
    "descriptors": ("descriptors", []),
    "masked": ("pretraining", ["graph.split_by=random", "graph.split_shares=[0.98, 0.02, 0]", "train.epochs=12"]),
}
FINE_TUNING = {  # what differs from a set's recipe after pre-training
    "molesol": ["train.lr=1e-3", "train.epochs=20", "eval.every=145"],
    "molbace": [],
}
_SHAPE = ("name", "hidden_size", "layers", "heads", "intermediate_size", "aggregation")


def recipe_for(kind: str, path: Path, form: str, changes: Sequence[str], output: Path) -> dict[str, Any]:
    recipe = load_recipe(harness.ROOT / f"pipelines/graph-{kind}.yaml", changes).to_dict()
    for source in (source for split in ("train", "validation", "test") for source in recipe["data"][split]):
        source |= {"path": str(path), "format": form}
    recipe["data"]["cache"] = str(output.parent / "cache")
    return recipe | {"output": str(output), "tune": {}}


def pretrain(how: str, data: Path, others: Sequence[Path], work: Path, overrides: Sequence[str]) -> Path:
    """One run serves every set and seed. It is kept, and made again only for other settings or molecules."""
    corpus, (kind, changes) = work / "molecules.csv", PRETRAINING[how]
    counts = write_corpus([data / RUNS[name][1] for name in HELD_OUT], others, corpus)
    report("pre-training molecules", {"file": str(corpus), **counts})
    recipe = recipe_for(kind, corpus, "smiles", [*changes, *overrides], work / how)
    folder, spent = work / f"{how}-{fingerprint(recipe, storage.digest(str(corpus)))[:8]}", time.process_time()
    if not (folder / "result.json").exists():
        harness.fit(recipe, f"output={folder}")
    result = json.loads((folder / "result.json").read_text())
    losses = {stage: result[stage]["loss"] for stage in ("before", "after") if result.get(stage)}
    report(f"pre-training, {how}", {"loss": losses, "cpu_seconds": time.process_time() - spent, "run": str(folder)})
    return folder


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


def one_run(name: str, recipe: dict[str, Any], overrides: Sequence[str], seed: int) -> dict[str, Any]:
    started, spent = time.perf_counter(), time.process_time()
    run = harness.fit(recipe, f"train.seed={seed}", *overrides)
    times = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - spent}
    stages = {stage: run.result[stage] for stage in ("best_step", "plain", "after", "test") if stage in run.result}
    report(f"{name}, seed {seed}", {**stages, **times, "run": str(run.folder)})
    split, task = "test" if "test" in stages else "validation", run.loop.task
    scores, baseline = stages.get("test") or stages["after"], task.metrics and trivial(run, split)
    return {"split": split, "scores": scores, "trivial": baseline, "walks": task.options.walks}


def summarise(name: str, metric: str | None, runs: Sequence[dict[str, Any]]) -> str | None:
    """The table's row for the metric that chose their weights."""
    split, baseline, walks = (runs[0][key] for key in ("split", "trivial", "walks"))
    if not baseline:
        return None
    means = {key: statistics.fmean(one["scores"][key] for one in runs) for key in runs[0]["scores"]}
    report(name, {"split": split, "mean": means, "trivial": baseline})
    each = ", ".join(f"{one['scores'][metric]:.3f}" for one in runs)
    return f"| {name} | {split} | {metric} | {walks} | {means[metric]:.3f} | {each} | {baseline[metric]:.3f} |"


def _join_alone(scratch: str) -> None:
    torch.set_num_threads(1)  # so small a model gains little from more
    harness.join_group(tempfile.mkdtemp(dir=scratch))


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the sets")
    parser.add_argument("run", choices=[*RUNS, "molecules"], help=f"molecules is {' and '.join(HELD_OUT)}")
    parser.add_argument("overrides", nargs="*", help="recipe keys to change")
    parser.add_argument("--validation", action="store_true", help="never score the test split; for choosing settings")
    parser.add_argument("--pretrain", choices=PRETRAINING, help="start from a model that is pre-trained this way")
    parser.add_argument("--pretrain-with", nargs="+", default=[], metavar="KEY=VALUE", help="its keys to change")
    parser.add_argument(
        "--molecules",
        type=Path,
        nargs="*",
        metavar="CSV",
        help=f"SMILES to pre-train on, beside the sets' training splits. Default: {', '.join(OTHER_MOLECULES)}",
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=1, help="seeds that train at once, on a core each")
    parser.add_argument("--work", type=Path, default=Path("runs/graph-quality"), help="for the cache and the runs")
    arguments = parser.parse_args(words)
    if arguments.pretrain and arguments.run not in (*HELD_OUT, "molecules"):
        parser.error(f"--pretrain keeps only the test molecules of {' and '.join(HELD_OUT)} unseen")
    if not arguments.pretrain and (arguments.pretrain_with or arguments.molecules is not None):
        parser.error("--pretrain-with and --molecules need --pretrain")
    return arguments


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(words)
    data, work, rows, start = arguments.data.absolute(), arguments.work.absolute(), [], None
    overrides = [*arguments.overrides, *["data.test=[]"] * arguments.validation]
    describe_machine()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn"), _join_alone, (scratch,)) as pool,
    ):
        harness.join_group(scratch)
        each = pool.map if arguments.workers > 1 else map
        if arguments.pretrain:
            others = [data / name for name in OTHER_MOLECULES] if arguments.molecules is None else arguments.molecules
            start = pretrain(arguments.pretrain, data, others, work, arguments.pretrain_with)
        for name in HELD_OUT if arguments.run == "molecules" else [arguments.run]:
            kind, path, form, changes = RUNS[name]
            recipe = recipe_for(kind, data / path, form, FINE_TUNING[name] if start else changes, work / name)
            if start:  # whose sizes then hold
                recipe["model"] = {key: value for key, value in recipe["model"].items() if key not in _SHAPE}
                recipe["model"]["init_from"] = str(start)
            runs = list(each(functools.partial(one_run, name, recipe, overrides), arguments.seeds))
            rows.append(summarise(name, recipe["train"]["best_metric"], runs))
    if any(rows):
        print("| Set | Split | Metric | Walks | Mean | Seeds | Trivial |", "|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
