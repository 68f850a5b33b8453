"""Time and memory at one and ten times the size, for inputs whose cost could grow faster than they do.

Each is measured in a new process, without Ray or a model. Memory is how far its peak resident size rose.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import report
from raytune_vlm.data import tables
from raytune_vlm.tasks.graph.cache.large import LargeGraph, index_graph
from raytune_vlm.tasks.graph.graph import make_graph
from raytune_vlm.tasks.graph.readers import formats
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource
from raytune_vlm.training.journal import Journal, Tail

Case = tuple[str, Callable[[], Any]]  # the input's size, and the work, which may return more figures


def _megabytes(file: Path) -> str:
    return f"{file.stat().st_size / 1e6:.1f} MB"


def _read(file: Path) -> None:
    for unit in list(tables.units(str(file), [])):
        for _ in unit.read():
            pass


def parquet(folder: Path, times: int) -> Case:
    table = pa.table({"prompt": [f"question {at}" for at in range(2000 * times)], "response": ["ok"] * 2000 * times})
    pq.write_table(table, file := folder / "records.parquet", row_group_size=10)
    return f"{200 * times} row groups", lambda: _read(file)


def json_list(folder: Path, times: int) -> Case:
    with (file := folder / "records.json").open("w", encoding="utf-8") as out:
        out.write('[{"prompt": "🙂", "response": "ok"}')
        out.writelines(
            "," + json.dumps({"prompt": f"{at} " + "word " * 90, "response": "ok"}) for at in range(19_000 * times)
        )
        out.write("]")
    return _megabytes(file), lambda: _read(file)


def _edges(folder: Path, count: int, first: str) -> Case:
    with (file := folder / "edges.csv").open("w") as out:
        out.write(f"source,target\n{first},1\n")
        np.savetxt(out, np.random.RandomState(0).randint(count // 5, size=(count, 2)), "%d", ",")

    def parse() -> dict[str, float]:
        source = GraphSource(path=str(folder), format="edge_list")
        list(formats.units(source, GraphOptions(level="node"), str(folder / "cache"), False))
        return {"cache_mb": sum(one.stat().st_size for one in folder.rglob("*.npy")) / 1e6}

    return _megabytes(file), parse


def edge_list(folder: Path, times: int) -> Case:
    return _edges(folder, 50_000 * times, "0")


def long_id(folder: Path, times: int) -> Case:
    return f"{500 * times} characters", _edges(folder, 50_000, "x" * 500 * times)[1]


def hub(folder: Path, times: int) -> Case:
    """At one hop the hub is only a member of the subgraph. At two, a number is drawn for each of its neighbours."""
    degree = 2000 * times
    star = make_graph(degree + 1, np.column_stack([np.zeros(degree, int), np.arange(degree) + 1]), False, True)
    graph = LargeGraph(index_graph(star, GraphOptions(level="node")))

    def visit(hops: int) -> float:
        options, started = GraphOptions(level="node", neighbours=[(hops, 10)]), time.process_time()
        for node in range(1, 1001):
            graph.subgraph([node], options, np.random.default_rng(node))
        return time.process_time() - started

    return f"degree {degree}", lambda: {"ms_at_one_hop": visit(1), "ms_at_two_hops": visit(2)}


def metrics(folder: Path, times: int) -> Case:
    """A whole run's writing, with a checkpoint every 200 steps, and a tracker that reads as often."""
    names = "loss lr grad_norm samples tokens seconds samples_per_second tokens_per_second data_wait_seconds"
    line = dict.fromkeys(names.split(), 1 / 3)

    def run() -> None:
        journal, tail = Journal(str(folder), 0, True), Tail(str(folder), 1)
        for step in range(1, 20_000 * times + 1):
            journal.add({"step": step, **line})
            if step % 200 == 0:
                journal.flush()
                tail.read()

    return f"{20_000 * times} steps", run


CASES = {case.__name__: case for case in (parquet, edge_list, json_list, hub, long_id, metrics)}


def _memory(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(name: str, times: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        size, work = CASES[name](Path(folder), times)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        held, started = _memory("VmRSS"), time.process_time()
        more = work() or {}
        figures = {"cpu_seconds": time.process_time() - started, "memory_mb": _memory("VmHWM") - held}
    report("growth", {"input": name, "times": times, "size": size, **figures, **more})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", default=list(CASES), help=", ".join(CASES))
    for name in parser.parse_args().inputs:
        for times in (1, 10):
            (process := multiprocessing.get_context("fork").Process(target=measure, args=(name, times))).start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{name} failed")


if __name__ == "__main__":
    main()
