"""What UI-guided token selection drops from real screenshots, and how much faster a step gets. Needs no Ray.

The model has Qwen2-VL-2B's widths, random weights, and by default a quarter of its layers and of its tower's blocks.
"""

import argparse
import json
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.gpu_step import DEVICE, PRECISION, timed, write_model
from benchmarks.measure import report
from benchmarks.workloads import SHARED
from raytune_vlm.data.features import FeatureStore
from raytune_vlm.data.shards import ShardImages
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.gui import uigraph
from raytune_vlm.tasks.gui.rows import graph_of
from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Placement
from tests import gui_data, harness

RATIOS = (0.5, 0.75)


def graph_milliseconds(task: Any, file: Path) -> float:
    pixels = task.tokeniser.pixels(Image.open(file).convert("RGB").resize((40 * 28, 32 * 28)))["pixel_values"]
    times = timeit.repeat(lambda: uigraph.kept(uigraph.components(pixels, 32, 40, 1), 0.5), number=1, repeat=30)
    return 1000 * median(times)


def dropped_shares(task: Any, files: list[Path]) -> dict[float, list[float]]:
    graphs = [graph_of(task.tokeniser, file.read_bytes(), 1) for file in files]
    return {ratio: [1 - uigraph.kept(labels, ratio).mean() for labels in graphs] for ratio in RATIOS}


def step_seconds(recipe: dict[str, Any], variants: dict[str, list[str]]) -> dict[str, float]:
    """Forward and backward on each screenshot with cached features, the variants taking turns; and the tower's pass."""
    runs: dict[str, Any] = {}
    placement = Placement(DEVICE, PRECISION)
    for name, overrides in variants.items():
        ready = harness.ready_for(recipe, *overrides)
        if not runs:
            encode, tower = ready.task.build_encoder(placement), 0.0
            store = FeatureStore(recipe["data"]["cache"] + "/features")
            images = ShardImages(ready.sets["train"][0].shards[0].uri)
            for key in images.keys:
                pixels = ready.task.pixels(images.read(key))
                tower += timed(lambda: store.put(key, encode([pixels])[0]))  # noqa: B023
        cached = [replace(one, features=store.folder) for one in ready.sets["train"]]
        ready.splits = replace(ready.splits, sets={**ready.sets, "train": cached})
        runs[name] = ready.task.build(placement).to(DEVICE).train(), gui_data.steps_of(ready, training=True)
    seconds = dict.fromkeys(variants, 0.0)
    for at in [0, *range(len(images.keys))]:
        for name, (model, steps) in runs.items():
            taken = timed(lambda: model(steps[at].batches[0], Request())[0]["loss"].backward())  # noqa: B023
            seconds[name] = taken + (seconds[name] if at else 0)  # the first pass only warms up
    return {"tower": tower, **seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=float, default=0.25)
    parser.add_argument("--timed", type=int, default=3, help="screenshots, spread from the fullest to the emptiest")
    parser.add_argument("--dropped", type=float, help="instead, time those that lose nearest this share, as 0.33")
    parser.add_argument("--screenshots", type=Path, default=SHARED / "gui", help="a folder of .png and .jpg files")
    arguments = parser.parse_args()
    files = sorted(file for file in arguments.screenshots.absolute().rglob("*") if file.suffix in (".png", ".jpg"))
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch, "model"), small=False, depth=arguments.depth, words=384)
        source = {"path": f"{scratch}/data.json", "format": "table", "box": "xyxy", "units": "relative"}
        recipe = {
            "task": "gui",
            "model": {"name": f"{scratch}/model"},
            "data": {"train": [source], "cache": f"{scratch}/cache"},
            "train": {"global_batch_size": 1},
            "fast": {"label_logits": False},  # it spares one layer's MLP, which counts for more in a shallow model
            "gui": {"prompts": {"locate": ["which is"], "point": ""}},
        }
        task = load_recipe(recipe).make_task()
        report("UI graph and selection", {"milliseconds_for_1280_cells": graph_milliseconds(task, files[0])})
        shares = dropped_shares(task, files)
        for suffix in sorted({file.suffix for file in files}):
            own = [at for at, file in enumerate(files) if file.suffix == suffix]
            means = {ratio: fmean(shares[ratio][at] for at in own) for ratio in RATIOS}
            report(f"{len(own)} {suffix} screenshots", {"dropped_by_ratio": means})
        report(f"all {len(files)}", {"dropped_by_ratio": {ratio: fmean(shares[ratio]) for ratio in RATIOS}})
        places = (np.arange(arguments.timed) + 0.5) / arguments.timed * len(files)
        chosen = np.argsort(shares[0.5])[places.astype(int)]
        if arguments.dropped:
            chosen = np.argsort(np.abs(np.subtract(shares[0.5], arguments.dropped)))[: arguments.timed]
        records = [{"image": str(files[at]), "instruction": "the red square", "box": [0, 0, 1, 1]} for at in chosen]
        Path(source["path"]).write_text(json.dumps(records))
        variants = {layers: [f"gui.selection={{ratio: 0.5, layers: {layers}}}"] for layers in ("alternate", "all")}
        seconds = step_seconds(recipe, {"none": [], **variants})
    for name in variants:
        figures = {
            "dropped": fmean(shares[0.5][at] for at in chosen),
            "speed_up": seconds["none"] / seconds[name],
            "with_the_tower": (seconds["none"] + seconds["tower"]) / (seconds[name] + seconds["tower"]),
        }
        report(f"{name} layers, ratio 0.5", figures)
    report("seconds", seconds)


if __name__ == "__main__":
    main()
