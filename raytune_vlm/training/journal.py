"""A run's metrics.jsonl."""

import json
import math
import time
from typing import Any

from raytune_vlm import storage

_UPLOAD_SECONDS = 10


def read_metrics(run: str) -> list[dict[str, Any]]:
    """The complete lines; a kill may have cut the last one short."""
    uri = storage.join(run, "metrics.jsonl")
    return [json.loads(line) for line in storage.read(uri).split(b"\n")[:-1]] if storage.exists(uri) else []


def tracked_lines(run: str, every: int) -> list[dict[str, Any]]:
    """The lines that trackers get: all evaluations, and every so many steps."""
    return [line for line in read_metrics(run) if "validation" in line or line["step"] % every == 0]


def line_order(line: dict[str, Any]) -> int:
    """Grows with each line, and is the same when a resumed run writes the line again."""
    return 2 * line["step"] + ("validation" in line)


def curves(line: dict[str, Any]) -> dict[str, float]:
    """A line's values under the names that trackers show."""
    named = {f"validation/{name}": value for name, value in line.get("validation", {}).items()} or line
    named = named | {f"validation/plain_{name}": value for name, value in line.get("plain", {}).items()}
    named = named | {f"train/{name}": value for name, value in line.get("train", {}).items()}
    return {name: value for name, value in named.items() if value is not None and name not in ("step", "time")}


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Journal:
    """Appends on a local disk. Elsewhere it uploads the file whole, now and then and before each checkpoint."""

    def __init__(self, run: str, step: int, scored: bool) -> None:
        """Lines after `step`, and its evaluation unless `scored`, are dropped: a resumed run writes them again."""
        self._uri = storage.join(run, "metrics.jsonl")
        self._lines = [line for line in read_metrics(run) if step and line_order(line) <= 2 * step + scored]
        self.flush()

    def add(self, line: dict[str, Any]) -> None:
        self._lines.append(line := finite({**line, "time": round(time.time(), 3)}))
        if storage.is_local(self._uri):
            with open(storage.locate(self._uri)[1], "a") as file:
                file.write(json.dumps(line) + "\n")
        elif time.monotonic() - self._flushed > _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        storage.write_lines(self._uri, self._lines)
        self._flushed = time.monotonic()
