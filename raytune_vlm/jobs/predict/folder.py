"""The folder beside a prediction's output, which holds its parts until they are joined.

A part exists once its manifest does, which is written last. Parts are named by their records and by everything else
that decides their answers, so one that is written twice is the same, and one of another job is never found.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data import compression, outputs
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.jobs.predict.parts import Manifest
from raytune_vlm.settings import fingerprint
from raytune_vlm.training.folder import RunFolder

VERSION = 1
_ADVICE = "Choose another --output, or add --overwrite to replace it."


class JobFolder:
    def __init__(self, output: str) -> None:
        self.output, self.uri = output, storage.join(storage.parent(output), f"{storage.name(output)}.job")
        self.cache, self.rejects, self._parts, self._files, self._record = (
            storage.join(self.uri, name) for name in ("cache", "rejects.jsonl", "parts", "files.jsonl", "job.json")
        )

    @contextmanager
    def held(self) -> Iterator[None]:
        """By one process at a time. A job that is refused before it begins leaves no folder."""
        is_new = not storage.exists(self.uri)
        try:
            with RunFolder(self.uri).lease():
                yield
        finally:
            if is_new and set(storage.listing(self.uri)) <= {"cache"}:
                storage.delete(self.uri)

    def record(self) -> dict[str, Any] | None:
        """job.json: the format's version, the settings and, once all is done, `finished`."""
        if (record := storage.read_json(self._record)) and record["version"] > VERSION:
            raise UserError(f"{self.uri} was written by a later release; upgrade raytune_vlm")
        return record

    def result(self, settings: Mapping[str, Any], keys: Iterable[str], overwrite: bool) -> dict[str, Any] | None:
        """That of this very job, if it has finished. Raises where going on would replace another one's work."""
        record, size = self.record(), storage.stamps([self.output])[0][0]
        finished = record and record.get("finished")
        if record is None or (finished and size is None):
            fault = size and f"{self.output} exists already."
        elif names := [
            key for key in {**record["settings"], **settings} if record["settings"].get(key) != settings.get(key)
        ]:
            lines = (
                f"  {key}: was {record['settings'].get(key)!r:.60}, now {settings.get(key)!r:.60}\n" for key in names
            )
            fault = f"{self.output} was begun with other settings:\n{''.join(lines)}Undo these changes to go on."
        elif not finished:
            fault = None
        elif size != finished["size"]:
            fault = f"{self.output} has changed since it was written."
        elif _digest(keys) != finished["input"] or not all(map(_unchanged, self._named_files())):
            fault = f"{self.output} was made from an input that has changed since."
        else:
            return finished["result"]
        if fault and not overwrite:
            raise UserError(f"{fault} {_ADVICE}")
        return None

    def _named_files(self) -> Iterator[dict[str, Any]]:
        with compression.opened(self._files) as lines:
            yield from map(json.loads, lines)

    def begin(self, settings: Mapping[str, Any]) -> None:
        """The output goes first, so that one which exists beside an unfinished job is never another's."""
        storage.delete(self.output)
        if self.record() != (record := {"version": VERSION, "settings": settings}):
            storage.delete(self.rejects)
            storage.write_json(self._record, record)

    def _manifest(self, unit: str, start: int) -> str:
        return storage.join(self._parts, unit, f"{start:07d}.json")

    def _lines(self, part: Manifest) -> str:
        name = f"{part.start:07d}-{part.end:07d}{compression.suffix(self.output)}"
        return storage.join(self._parts, part.unit, name)

    def write(self, part: Manifest, lines: Sequence[Mapping[str, Any]]) -> None:
        if lines:
            outputs.write(self._lines(part), lines)
        storage.write_json(self._manifest(part.unit, part.start), vars(part))

    def current(self, unit: str) -> dict[int, Manifest]:
        """By their starts, a unit's parts whose images and other files are as they were."""
        names = set(storage.listing(folder := storage.join(self._parts, unit)))
        files = [storage.join(folder, name) for name in sorted(names) if name.endswith(".json")]
        found = (Manifest(**one) for one in storage.for_each(storage.read_json, files))
        whole = (one for one in found if not one.predictions or storage.name(self._lines(one)) in names)
        return {one.start: one for one in whole if _unchanged(one.files)}

    def in_order(self, units: Iterable[str]) -> Iterator[Manifest]:
        """Each part begins where the one before it ends, so every record is in exactly one."""
        for unit in units:
            part = Manifest(unit, 0, 0)
            while not part.last:
                if (found := storage.read_json(self._manifest(unit, part.end))) is None:
                    raise RunError(f"a part is missing from {self.uri}; run the command again")
                yield (part := Manifest(**found))

    def join(self, units: Sequence[str]) -> None:
        storage.write_lines(self.rejects, (one for part in self.in_order(units) for one in part.rejects))
        outputs.join(lambda: (self._lines(part) for part in self.in_order(units) if part.predictions), self.output)

    def finish(self, units: Sequence[str], result: Mapping[str, Any]) -> None:
        storage.write_lines(self._files, (part.files for part in self.in_order(units) if part.files))
        finished = {"input": _digest(units), "size": storage.info(self.output).size, "result": result}
        storage.write_json(self._record, (self.record() or {}) | {"finished": finished})

    def tidy(self) -> None:
        storage.delete(self._parts)
        storage.delete(self.cache)


def _digest(keys: Iterable[str]) -> str:
    return fingerprint(list(keys))


def _unchanged(files: Mapping[str, Any]) -> bool:
    return storage.stamps(list(files)) == list(files.values())
