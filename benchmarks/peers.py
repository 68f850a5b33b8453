"""Times TRL and ms-swift on a workload, each in a process of its own with our workers' allocator settings."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import report, run
from benchmarks.workloads import WORKLOADS
from raytune_vlm.jobs.ray.runtime import ALLOCATOR

TRIED = {"vqa-rad": ["micro-2", "micro-4"], "chartqa": ["micro-2", "micro-4"], "alpaca": ["micro-1", "by-length-4"]}


@dataclass(frozen=True)
class Peer:
    """Each figure is the best that any peer reached under any setting."""

    rate: float  # seconds a sample
    step_1: dict[str, float]  # seconds from TRL's command until it would "begin" and "finish" its first step


def time_peers(name: str, settings: list[str] | None, steps: int, swift: str | None = None) -> Peer:
    rates, moments = {}, []
    for setting in settings or TRIED[name]:
        measured = run([sys.executable, "-m", "benchmarks.peer_trl", name, setting, steps], ALLOCATOR)
        figures = json.loads(measured.output.splitlines()[-1])
        rates[f"TRL, {setting}"] = figures["seconds_per_sample"]
        moments.append([moment - measured.started for moment in figures["step_1"]])
    if swift and not WORKLOADS[name].images:  # it has no SmolVLM
        script = Path(__file__).with_name("peer_swift.py")
        output = run([sys.executable, script, swift, WORKLOADS[name].file], ALLOCATOR).output
        rates["ms-swift"] = json.loads(output)["seconds_per_sample"]
    report(f"{name}, the peers' seconds a sample", rates)
    begin, finish = map(min, zip(*moments, strict=True))
    return Peer(min(rates.values()), {"begin": begin, "finish": finish})
