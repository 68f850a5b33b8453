"""A run's folder: whose it is, who is working in it, and how it ended."""

import json
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.training.leases import LEASE_SECONDS as LEASE_SECONDS
from raytune_vlm.training.leases import leased

VERSION = 1
SCHEDULE = 2  # in the first, a decay to 0 got there at the last step, which therefore learned nothing
UNTUNED_PREDICTIONS = "untuned_predictions.jsonl"
EPISODES = "episodes.jsonl"
_OURS = ("recipe.yaml", "result.json", "metrics.jsonl", "checkpoints", "adapter", "model")
_RECORD = {"version": int, "id": str, "settings": dict, "inputs": dict}
_START_AGAIN = "restore it, or choose another output, where model.init_from can name this folder; or use --overwrite"
_WRITE_AGAIN = "delete it and run the training command again, which writes it anew from the checkpoints"


class RunFolder:
    def __init__(self, uri: str) -> None:
        self.uri = uri

    def path(self, *names: str) -> str:
        return storage.join(self.uri, *names)

    def _read(self, name: str, kind: type, advice: str) -> Any:
        try:
            value = json.loads(storage.read(self.path(name)))
        except FileNotFoundError:
            return None
        except ValueError:
            value = None
        if not isinstance(value, kind):
            raise UserError(f"{self.path(name)} is damaged; {advice}")
        return value

    def holds_a_run(self) -> bool:
        return storage.exists(self.path("run.json"))

    def record(self) -> dict[str, Any] | None:
        """run.json: the format's version, the run's id and its identity."""
        if storage.exists(self.uri) and not storage.is_folder(self.uri):
            raise UserError(f"{self.uri} is a file, not a run's folder")
        record = self._read("run.json", dict, _START_AGAIN)
        if record and isinstance(record.get("version"), int) and record["version"] > VERSION:
            raise UserError(f"{self.uri} was written by a later release; upgrade raytune_vlm")
        if record is not None and not all(isinstance(record.get(key), kind) for key, kind in _RECORD.items()):
            raise UserError(f"{self.path('run.json')} is damaged; {_START_AGAIN}")
        return record

    def schedule(self) -> int:
        """The version of the learning rates that its run began with."""
        return record.get("schedule", 1) if (record := self.record()) else SCHEDULE

    def decays_to_zero(self) -> bool:
        return self.schedule() == 1

    def reference_steps(self) -> list[int]:
        """Those whose checkpoints are the references of the phases after them."""
        return self._read("references.json", list, _WRITE_AGAIN) or []

    def write_reference_steps(self, steps: list[int]) -> None:
        storage.write_json(self.path("references.json"), steps)

    def result(self) -> dict[str, Any] | None:
        return self._read("result.json", dict, _WRITE_AGAIN)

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
        stored = record[section]
        keys = [key for key in {**stored, **chosen} if not f"{key}.".startswith(below)]
        if changes := {key: pair for key in keys if (pair := (stored.get(key), values.get(key)))[0] != pair[1]}:
            raise self.refusal("holds a different run", changes)

    def refusal(self, reason: str, changes: Mapping[str, tuple[Any, Any]]) -> UserError:
        lines = "".join(f"\n  {key}: was {then!r:.60}, now {now!r:.60}" for key, (then, now) in changes.items())
        return UserError(
            f"{self.uri} {reason}.{lines}\nUndo the change, or choose another output; there, model.init_from="
            f"{self.uri} starts from a finished run's weights. --overwrite deletes the run and starts anew."
        )

    def begin(
        self, settings: Mapping[str, Any], inputs: Mapping[str, Any], recipe: str, schedule: int = SCHEDULE
    ) -> None:
        """A run that is there keeps its id, inputs and schedule."""
        storage.delete(self.path("result.json"))
        if (record := self.record()) is None:
            self.replace_record(settings, inputs, schedule)
        elif (now := {key: settings.get(key, then) for key, then in record["settings"].items()}) != record["settings"]:
            storage.write_json(self.path("run.json"), record | {"settings": now})
        storage.write(self.path("recipe.yaml"), recipe.encode())

    def replace_record(self, settings: Mapping[str, Any], inputs: Mapping[str, Any], schedule: int = SCHEDULE) -> None:
        record = {"version": VERSION, "id": uuid.uuid4().hex, "schedule": schedule}
        storage.write_json(self.path("run.json"), record | {"settings": settings, "inputs": inputs})

    def lease(self) -> AbstractContextManager[None]:
        return leased(self.uri)
