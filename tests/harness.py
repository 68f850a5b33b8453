"""Runs the real loop on real DeepSpeed in this process, without Ray; and the command in another."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import yaml
from safetensors.torch import load_file

from raytune_vlm.data.blobs import Blobs
from raytune_vlm.data.plan import Plan
from raytune_vlm.events import NoteEvent
from raytune_vlm.jobs.prepare.features import training_visits, with_features
from raytune_vlm.jobs.prepare.lower_layers import cache_lower_layers
from raytune_vlm.jobs.prepare.splits import SPLITS, read_splits, training_plan
from raytune_vlm.jobs.prepare.task import checked_task
from raytune_vlm.jobs.ray import cards
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.run.lifecycle import (
    begin,
    inputs_of,
    recorded,
    require_same_inputs,
    require_same_settings,
    training_spec,
)
from raytune_vlm.jobs.run.saved import with_its_split
from raytune_vlm.recipe import load_recipe
from raytune_vlm.reporting.examples import Scored
from raytune_vlm.tasks.features import FeatureWriter
from raytune_vlm.tasks.protocol import Placement
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.training.evaluation import Scorer
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.training.journal import read_metrics
from tests.services import wait_until

ROOT = Path(__file__).parent.parent
ON_GPU = torch.cuda.is_available()  # `make test` hides any GPU; `make test-gpu` does not


class Laptop(Runtime):
    """Knows its device without starting Ray."""

    def start(self):
        raise AssertionError("this test is to run without Ray; nothing would stop an instance started here")

    def device(self):
        return "gpu" if self.scale.device == "gpu" else "cpu"

    def _probe(self):
        return cards.probe()


class Ready:
    """A recipe after the product's stages of checking and reading."""

    def __init__(self, recipe, sink, names=SPLITS, labelled=True):
        self.recipe, self.sink, self.runtime = recipe, sink, Laptop(recipe.scale)
        self.task = checked_task(recipe, self.runtime.device(), sink, resuming=True)
        self.splits = read_splits(self.task, recipe.data, self.runtime, sink, names, labelled, sys.maxsize)
        self.rejects, self.faults, self.counts = list(self.splits.rejects), list(self.splits.faults), self.splits.counts
        self.device = torch.device("cuda:0" if self.runtime.device() == "gpu" else "cpu")

    @property
    def sets(self):
        return self.splits.sets

    def accept(self):
        self.splits.accept(self.sink)

    def plan(self):
        return training_plan(self.recipe, self.task, self.splits)

    def inputs(self):
        return inputs_of(self.task, self.splits)

    def layout(self):
        return self.runtime.layout(self.recipe)

    def require_same_run(self):
        """As `train` does before it resumes."""
        require_same_settings(self.recipe)
        require_same_inputs(self.recipe, self.task, self.splits, self.sink)


def ready_for(recipe, *overrides, sink=lambda event: None, **options):
    return Ready(with_its_split(load_recipe(recipe, overrides)), sink, **options)


def cache_features(ready):
    def here(runtime, task, precision, store, shards, sink):
        writer = FeatureWriter(task, Placement(ready.device, precision), store)
        for shard in shards:
            writer.write_shard(shard)
        return 0.0

    visits = training_visits(ready.plan(), ready.recipe, ready.splits)
    ready.splits = with_features(ready.recipe, ready.task, ready.splits, visits, ready.runtime, ready.sink, here)


def cached_images(cache):
    """The key of each entry in the feature cache, with its place."""
    return [entry for folder in Path(cache).glob("features-v2/*") for entry in Blobs(str(folder)).places()]


def said(events):
    """The notes and warnings among these events, a line each."""
    return "\n".join(event.text for event in events if isinstance(event, NoteEvent))


def join_group(folder, rank=0, world=1):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
    if not dist.is_initialized():
        dist.init_process_group("nccl" if ON_GPU else "gloo", f"file://{folder}/group", rank=rank, world_size=world)


@dataclass
class Run:
    folder: Path
    result: dict
    events: list = None
    loop: object = None

    def lines(self, key="loss"):
        return [line for line in read_metrics(str(self.folder)) if key in line]

    def curve(self, key="loss"):
        return [line[key] for line in self.lines(key)]

    def outcome(self):
        """The result without its times."""
        return {key: value for key, value in self.result.items() if not key.endswith("seconds")}

    def weights(self):
        return load_file(next((self.folder / self.result["weights"]).glob("*.safetensors")))

    def predictions(self):
        return [json.loads(line) for line in (self.folder / "predictions.jsonl").read_text().splitlines()]


def make_loop(recipe, *overrides, events=None, **hooks):
    sink = (events if events is not None else []).append
    ready = ready_for(recipe, *overrides, sink=sink)
    ready.accept()
    cache_features(ready)
    visits = training_visits(ready.plan(), ready.recipe, ready.splits)
    cache_lower_layers(ready.recipe, ready.task, ready.splits, visits, ready.layout(), sink)
    if dist.get_rank() == 0:
        begin(ready.recipe, ready.task, ready.splits)
    return training_spec(ready.recipe, ready.task, ready.splits, ready.layout()).loop(ready.device, sink, **hooks)


def fit(recipe, *overrides, **hooks):
    """Into a new folder, unless an override names one."""
    events = []
    fresh = f"output={recipe['output']}-{uuid.uuid4().hex[:8]}"
    loop = make_loop(recipe, fresh, *overrides, events=events, **hooks)
    result = loop.fit()
    if dist.get_rank() == 0:
        RunFolder(loop.run).write_result(result)
    return Run(Path(loop.run), result, events, loop)


def reported(recipe, *overrides, **hooks):
    """A run with the result and the report that `train` gives it."""
    ready = ready_for(recipe, *overrides)
    scored = Scored(ready.task, ready.sets["validation"], ready.sets["train"])
    with recorded(RunFolder(recipe["output"]), ready.counts(), lambda: scored) as result:
        run = fit(recipe, f"output={recipe['output']}", *overrides, **hooks)
        result |= run.result
    return run


def scores_of(recipe, *overrides, checkpoint=None):
    """What `evaluate` computes, without its Ray pool."""
    ready = ready_for(recipe, *overrides)
    step = StepMaker(ready.task, Plan.once(ready.sets["validation"], 64), 0, 1, 4096, training=False)(1)
    scorer = Scorer(ready.task, torch.device("cpu"), "fp32", True, ready.recipe.eval.max_new_tokens, checkpoint)
    return scorer(step).metrics(ready.task)


def read_run(folder):
    return Run(Path(folder), json.loads((Path(folder) / "result.json").read_text()))


def stop_at(step):
    """A signal that stops a fresh run once it has taken this many steps."""
    from raytune_vlm.training.loop import Signal

    calls = iter(range(10**6))
    return lambda: Signal.STOP if next(calls) == step else Signal.NONE


def on_two_ranks(folder, jobs):
    """Each job is a recipe, its overrides (with an output) and the step to stop at, or None."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    for recipe, overrides, _ in jobs:
        cache_features(ready_for(recipe, *overrides))
    command = [sys.executable, "-m", "tests.harness", str(folder)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT, env=environment) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def write_recipe(recipe, path):
    path.write_text(yaml.safe_dump(recipe))
    return str(path)


def start_command(*arguments, **options):
    command = [sys.executable, "-m", "raytune_vlm", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, status=0, timeout=300):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def command(*arguments, status=0, **options):
    return finish(start_command(*arguments, **options), status)


def running(processes):
    """The command lines of those that have not ended."""
    found = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found[process.pid] = " ".join(process.cmdline())
    return found


def assert_ends(processes):
    try:
        wait_until(lambda: not running(processes), "the processes to end", 20)  # unaided, Ray's agents take a minute
    except AssertionError as error:
        error.add_note(f"still running: {running(processes)}")
        raise


if __name__ == "__main__":
    join_group(sys.argv[1], int(sys.argv[2]), 2)
    for recipe, overrides, stop in json.loads(Path(sys.argv[1], "jobs.json").read_text()):
        fit(recipe, *overrides, **({"signal": stop_at(stop)} if stop else {}))
    dist.destroy_process_group()
