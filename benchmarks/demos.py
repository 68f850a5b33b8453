"""Runs each demo from a cold cache: its scores, its time, and a worker's memory beside what `check` estimates."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import COMMAND, describe_machine, report, run, worker_memory
from raytune_vlm.tasks.registry import TASKS

DEMOS = {name: ["--task", name] for name in TASKS} | {"sweep": ["--sweep"]}
DEMOS |= {name: ["--objective", name] for name in ("dpo", "grpo")}


def measure(name: str, folder: Path) -> dict[str, Any]:
    choice, cache = DEMOS[name], f"data.cache={folder / 'cache'}"
    measured = run([*COMMAND, "demo", *choice, "--output", folder, cache])
    print(measured.output, file=sys.stderr)
    result = json.loads((folder / "run/result.json").read_text())
    figures = {key: result[key] for key in ("records", "steps", "before", "after", "trials") if key in result}
    cost = {"seconds": measured.seconds, "peak_gb": measured.peak_gb}
    return figures | cost | worker_memory(folder / "demo.yaml", measured, cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demos", nargs="+", choices=DEMOS, default=list(DEMOS))
    parser.add_argument("--keep", type=Path, help="a new folder that keeps the runs; default: a temporary one")
    arguments = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.demos:
            report(name, measure(name, (arguments.keep or Path(scratch)).absolute() / name))


if __name__ == "__main__":
    main()
