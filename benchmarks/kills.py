"""Kills one run at random moments, a worker or the whole job, and compares it with an unbroken run."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.measure import COMMAND, report, steps_of
from tests import harness, tiny


def worker_of(job: subprocess.Popen) -> psutil.Process | None:
    with suppress(psutil.Error):
        children = psutil.Process(job.pid).children(recursive=True)
        return next((child for child in children if child.name().startswith("ray::RayTrainW")), None)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills, rng = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder, source = Path(scratch), {"path": tiny.write_chats(Path(scratch), "train", 40), "format": "messages"}
        recipe = {
            "model": {"name": tiny.save_model("smolvlm", folder / "model")},
            "lora": {"dropout": 0.1},
            "data": {"train": [source], "cache": str(folder / "cache")},
            "train": {"max_steps": 20 * kills, "global_batch_size": 8, "checkpoint_every": 2, "ema": 0.9},
            "scale": {"max_restarts": kills},
            "output": str(folder / "run"),
        }
        command = [*COMMAND, "train", harness.write_recipe(recipe, folder / "r.yaml")]
        job, log = subprocess.Popen(command, stdout=subprocess.DEVNULL), []
        for _ in range(kills):
            since, whole = time.time(), rng.random() < 0.5
            if whole and rng.random() < 0.4:  # somewhere in the start-up
                time.sleep(rng.uniform(0, 15))
            else:
                while not (worker_of(job) and any(step["time"] > since for step in steps_of(folder / "run"))):
                    if job.poll() is not None:
                        sys.exit("the run ended before every kill was made")
                    time.sleep(0.1)
                time.sleep(rng.uniform(0, 0.5))
            log.append(f"{'job' if whole else 'worker'}@{len(steps_of(folder / 'run'))}")
            if not (victim := job if whole else worker_of(job)):
                sys.exit("there is no worker to kill")
            victim.kill()
            print(log[-1], file=sys.stderr, flush=True)
            if whole:
                job.wait()
                job = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            time.sleep(4)  # a killed job's worker may take a few more steps before it notices
        status = job.wait()
        harness.join_group(scratch)
        broken, unbroken = harness.read_run(folder / "run"), harness.fit(recipe)
        losses = [abs(a - b) for a, b in zip(broken.curve(), unbroken.curve(), strict=True)]
        weights = [float((broken.weights()[name] - value).abs().max()) for name, value in unbroken.weights().items()]
        report("kills", {"kills": log, "exit_status": status, "loss_error": max(losses), "weight_error": max(weights)})


if __name__ == "__main__":
    main()
