"""Kills runs of SFT, DPO and GRPO at random moments, resumes each at a random size, and compares with unbroken runs.

The ranks are real processes on DeepSpeed and gloo, and get SIGKILL. They run without Ray, and fork from a process that
has done the imports, which makes an attempt cheap. `kills.py` goes through the command and Ray instead.
"""

import argparse
import gc
import importlib
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import report, steps_of
from tests import harness, tiny
from tests.objectives.conftest import OBJECTIVES, with_feedback

FORKS = multiprocessing.get_context("fork")
TOLERANCE = 1e-3  # sums are taken in another order at another size


def rank_of(recipe: dict[str, Any], group: str, rank: int, world: int) -> None:
    harness.join_group(group, rank, world)
    harness.fit(recipe, f"output={recipe['output']}")
    torch.distributed.barrier()
    Path(group, f"modules-{rank}").write_text(" ".join(sys.modules))


def import_ahead(scratch: Path) -> None:
    """What the ranks that finished have imported, so that later ones need not."""
    for name in (name for file in scratch.glob("*/modules-0") for name in file.read_text().split()):
        with suppress(ImportError):  # some exist only once another has made them
            importlib.import_module(name)
    gc.freeze()  # DeepSpeed collects garbage, and would walk all the imports


def start(recipe: dict[str, Any], scratch: Path, world: int, zero: int) -> list[Any]:
    sized, group = recipe | {"scale": {"workers": world, "zero": zero}}, tempfile.mkdtemp(dir=scratch)
    ranks = [FORKS.Process(target=rank_of, args=(sized, group, rank, world), daemon=True) for rank in range(world)]
    for rank in ranks:
        rank.start()
    return ranks


def finish(ranks: list[Any]) -> None:
    for rank in ranks:
        rank.join()
        if rank.exitcode:
            sys.exit("a rank failed")


def recipe_of(name: str, scratch: Path, steps: int) -> dict[str, Any]:
    """Without dropout, whose masks depend on the number of workers."""
    kind, data = "smolvlm" if name == "sft" else "llama", {}
    for split, count in (("train", 22), ("validation", 3)):
        source = {"path": tiny.write_chats(scratch, split, count, name == "sft"), "format": "messages"}
        data[split] = [with_feedback(source, "preference") if name == "dpo" else source]
    return {
        "model": {"name": tiny.save_model(kind, scratch / "model")},
        "data": data,
        "objective": {"sft": "sft", "dpo": OBJECTIVES["dpo"], "grpo": OBJECTIVES["grpo"] | {"beta": 0.1}}[name],
        "train": {
            "max_steps": steps,
            "global_batch_size": 4,
            "lr": 2e-3,
            "eps": 1e-4,
            "checkpoint_every": 2,
            "ema": 0.9,
        },
        "eval": {"every": 5, "max_new_tokens": 3},
    }


def placed(recipe: dict[str, Any], folder: Path) -> dict[str, Any]:
    """With a cache of its own, so that kills also meet the features and references being written."""
    return recipe | {"data": recipe["data"] | {"cache": str(folder / "cache")}, "output": str(folder / "run")}


def kill(ranks: list[Any], run: Path, rng: random.Random, pace: float) -> str:
    """At once, or within a step's time of one of the next three steps. Returns what the run was doing."""
    since, wanted = time.time(), rng.choice([0, 1, 1, 2, 2, 3, 3])
    while sum(line["time"] > since for line in steps_of(run)) < wanted:
        if not all(rank.is_alive() for rank in ranks):
            sys.exit("a rank ended before it was killed")
        time.sleep(0.05)
    time.sleep(rng.uniform(0, pace if wanted else 1))
    for rank in rng.sample(ranks, len(ranks)):
        rank.kill()
    for rank in ranks:
        rank.join()
    if not any(line["time"] > since for line in steps_of(run)):
        return "starting"
    if any(not (folder / "manifest.json").exists() for folder in run.glob("checkpoints/*")):
        return "saving"
    last = harness.read_metrics(str(run))[-1]
    return "saving or scoring" if last["step"] % 5 == 0 and "validation" not in last else "training"


def compare(name: str, kills: int, rng: random.Random, scratch: Path) -> bool:
    started, cpu, recipe = time.monotonic(), sum(os.times()[:4]), recipe_of(name, scratch, 3 * kills + 5)
    finish(start(placed(recipe, scratch / "unbroken"), scratch, 1, 0))
    import_ahead(scratch)
    unbroken, run = harness.read_run(scratch / "unbroken/run"), scratch / "broken/run"
    pace = (unbroken.lines()[-1]["time"] - unbroken.lines()[0]["time"]) / len(unbroken.lines())
    layouts = [(rng.choice([1, 1, 2, 2, 3]), rng.randrange(4)) for _ in range(kills + 1)]
    moments = [kill(start(placed(recipe, run.parent), scratch, *one), run, rng, pace) for one in layouts[:-1]]
    finish(start(placed(recipe, run.parent), scratch, *layouts[-1]))
    broken = harness.read_run(run)
    curves = {
        key: zip(broken.curve(key), unbroken.curve(key), strict=True) for key in ("step", "loss", "grad_norm", "reward")
    }
    errors = {key: max((abs(a - b) for a, b in pairs), default=0) for key, pairs in curves.items()}
    errors["weight"] = max(float((broken.weights()[key] - one).abs().max()) for key, one in unbroken.weights().items())
    errors["score"] = max(abs(broken.result["after"][key] - one) for key, one in unbroken.result["after"].items())
    resized = sum(before[0] != after[0] for before, after in itertools.pairwise(layouts))
    figures = {"objective": name, "steps": len(broken.curve()), "kills": Counter(moments), "resizes": resized}
    report(
        "resizes",
        figures
        | {"largest_errors": errors, "seconds": time.monotonic() - started, "cpu_seconds": sum(os.times()[:4]) - cpu},
    )
    return max(errors.values()) < TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments, agreed = parser.parse_args(), []
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    importlib.import_module("raytune_vlm.training.loop")
    gc.freeze()
    for at, name in enumerate(("sft", "dpo", "grpo")):
        with tempfile.TemporaryDirectory() as scratch:
            kills = len(range(at, arguments.kills, 3))
            agreed.append(compare(name, kills, random.Random(f"{arguments.seed} {name}"), Path(scratch)))
    sys.exit(0 if all(agreed) else f"a broken run differs by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
