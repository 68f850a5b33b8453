"""A run's folder: whose it is, who is working in it, and how it ended."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.training.lease import LEASE_SECONDS, hold

__all__ = ["LEASE_SECONDS", "VERSION", "RunFolder"]

VERSION = 1
_OURS = ("recipe.yaml", "result.json", "metrics.jsonl", "checkpoints", "adapter", "model")


class RunFolder:
    def __init__(self, uri: str) -> None:
        self.uri = uri

    def path(self, *names: str) -> str:
        return storage.join(self.uri, *names)

    def record(self) -> dict[str, Any] | None:
        """run.json: the format's version, the run's id and its identity."""
        if storage.exists(self.uri) and not storage.is_folder(self.uri):
            raise UserError(f"{self.uri} is a file, not a run's folder")
        record = storage.read_json(self.path("run.json"))
        if record and record["version"] > VERSION:
            raise UserError(f"{self.uri} was written by a later release; upgrade raytune_vlm")
        return record

    def result(self) -> dict[str, Any] | None:
        return storage.read_json(self.path("result.json"))

    def write_result(self, result: Mapping[str, Any]) -> None:
        storage.write_json(self.path("result.json"), result)

    def refuse_another(
        self, section: str, values: Mapping[str, Any], chosen: Mapping[str, Any], free: Sequence[str] = ()
    ) -> None:
        """Raise if the folder holds another run. A key it does not know counts only if it is among `chosen`.

        So a setting that a later release adds, left at its default, does not make an old run a stranger. Keys at
        or below those in `free` never count.
        """
        if (record := self.record()) is None:
            if taken := [name for name in _OURS if storage.exists(self.path(name))]:
                raise UserError(f"output: {self.uri} is not a run's folder, yet has {taken[0]}; choose another")
            return
        below = tuple(f"{key}." for key in free)
        stored = {key: value for key, value in record[section].items() if not f"{key}.".startswith(below)}
        keys = [key for key in {**stored, **chosen} if stored.get(key) != values.get(key)]
        if keys:
            lines = [f"  {key}: was {stored.get(key)!r:.60}, now {values.get(key)!r:.60}" for key in keys]
            raise UserError(
                "\n".join([f"{self.uri} holds a different run. Choose another output, or undo these changes:", *lines])
            )

    def begin(self, settings: Mapping[str, Any], inputs: Mapping[str, Any], recipe: str) -> None:
        if self.record() is None:
            record = {"version": VERSION, "id": uuid.uuid4().hex, "settings": settings, "inputs": inputs}
            storage.write_json(self.path("run.json"), record)
        storage.write(self.path("recipe.yaml"), recipe.encode())
        storage.delete(self.path("result.json"))

    def lease(self) -> AbstractContextManager[None]:
        return hold(self.uri)
