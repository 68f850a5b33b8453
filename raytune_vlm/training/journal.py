"""A run's metrics.jsonl."""

import json
import math
import os
import time
from typing import Any

from raytune_vlm import storage

_UPLOAD_SECONDS = 10


def _parse(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text.rpartition(b"\0")[2])  # a power cut can leave zeros where earlier lines were
    except ValueError:
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) and "time" in line else None


def _whole_lines(run: str) -> list[bytes]:
    """A kill may have cut the last one short."""
    uri = storage.join(run, "metrics.jsonl")
    return storage.read(uri).split(b"\n")[:-1] if storage.exists(uri) else []


def read_metrics(run: str) -> list[dict[str, Any]]:
    """The lines that are complete and undamaged."""
    return list(filter(None, map(_parse, _whole_lines(run))))


def _is_tracked(line: dict[str, Any], every: int) -> bool:
    return "validation" in line or line["step"] % every == 0


def tracked_lines(run: str, every: int) -> list[dict[str, Any]]:
    """The lines that trackers get: all evaluations, and every so many steps."""
    return [line for line in read_metrics(run) if _is_tracked(line, every)]


class Tail:
    """Reads a run's tracked lines as they come."""

    def __init__(self, run: str, every: int) -> None:
        self._uri, self._every = storage.join(run, "metrics.jsonl"), every
        self._start, self._last = 0, b""  # the last line read, which holds a time and so is never written twice

    def read(self) -> tuple[list[dict[str, Any]], bool]:
        """The new lines, and whether they begin at the first, as they do once restarted workers have cut the file."""
        if not (text := self._from(self._start)).startswith(self._last):
            self._start, self._last, text = 0, b"", self._from(0)
        from_first, end = not self._last, text.rfind(b"\n") + 1
        lines = filter(None, map(_parse, text[len(self._last) : end].split(b"\n")[:-1]))
        last = text.rfind(b"\n", 0, max(end - 1, 0)) + 1
        self._start, self._last = self._start + last, text[last:end]
        return [line for line in lines if _is_tracked(line, self._every)], from_first

    def _from(self, start: int) -> bytes:
        if not storage.exists(self._uri):
            return b""
        with storage.open_file(self._uri) as file:
            return bytes(file.read_at(file.size() - start, start)) if start < file.size() else b""


def line_order(line: dict[str, Any]) -> int:
    """Grows with each line, and is the same when a resumed run writes the line again."""
    return 2 * line["step"] + ("validation" in line)


def curves(line: dict[str, Any]) -> dict[str, float]:
    """A line's values under the names that trackers show."""
    named = {f"validation/{name}": value for name, value in line.get("validation", {}).items()}
    named = named if "validation" in line else line
    named = named | {f"validation/plain_{name}": value for name, value in line.get("plain", {}).items()}
    named = named | {f"train/{name}": value for name, value in line.get("train", {}).items()}
    return {name: value for name, value in named.items() if value is not None and name not in ("step", "time")}


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class GrowingFile:
    """Appends on a local disk. Elsewhere it uploads the file whole: now and then, and when it is flushed."""

    def __init__(self, uri: str, content: bytes) -> None:
        self._uri, self._local = uri, storage.is_local(uri)
        self._content = bytearray(b"" if self._local else content)
        self._upload(content)

    def _upload(self, content: bytes) -> None:
        started = time.monotonic()
        storage.write(self._uri, content)
        self._uploaded, now = len(content), time.monotonic()
        self._due = now + max(_UPLOAD_SECONDS, 100 * (now - started))  # a long file may take a hundredth of the time

    def append(self, content: bytes) -> None:
        if self._local:
            with open(storage.locate(self._uri)[1], "ab") as file:
                file.write(content)
        else:
            self._content += content
            if time.monotonic() > self._due:
                self.flush()

    def flush(self) -> None:
        """What was added now survives a power cut."""
        if self._local:
            with open(storage.locate(self._uri)[1], "ab") as file:
                os.fsync(file.fileno())
        elif len(self._content) != self._uploaded:
            self._upload(bytes(self._content))


class Journal(GrowingFile):
    def __init__(self, run: str, step: int, scored: bool) -> None:
        """Lines after `step`, and its evaluation unless `scored`, are dropped: a resumed run writes them again."""
        kept, steps = [], 0
        for text in _whole_lines(run) if step else ():
            if (line := _parse(text)) and line_order(line) <= 2 * step + scored:
                kept.append(text.rpartition(b"\0")[2] + b"\n")
                steps += "validation" not in line
        self.lost = step - steps  # steps whose lines are damaged or gone
        super().__init__(storage.join(run, "metrics.jsonl"), b"".join(kept))

    def add(self, line: dict[str, Any]) -> None:
        self.append(json.dumps(finite({**line, "time": round(time.time(), 3)})).encode() + b"\n")
