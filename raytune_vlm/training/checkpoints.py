"""Checkpoints: a folder of safetensors pieces, which counts only once its manifest is written."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load, save

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.settings import fingerprint
from raytune_vlm.training.peers import Peers

if TYPE_CHECKING:
    from raytune_vlm.training.state import State

VERSION = 1
PIECE_BYTES = 1 << 28  # rank 0 holds about three copies of a piece while it writes one


@dataclass
class Progress:
    """Where a run is. The step alone fixes the position in the data and the schedule."""

    step: int = 0
    scoring: bool = False  # this step's evaluation is due, and not yet done
    before: dict[str, float] | None = None
    scores: list[tuple[int, float]] = field(default_factory=list)  # step and `best_metric`, lower being better

    def ranked(self) -> list[int]:
        return [step for step, _ in sorted(self.scores, key=lambda entry: entry[1])]

    def evaluations_since_best(self) -> int:
        return sum(step > self.ranked()[0] for step, _ in self.scores)


class Kept:
    """A run's checkpoints, as any one process can read them."""

    def __init__(self, run: str) -> None:
        self.folder = storage.join(run, "checkpoints")

    def _path(self, step: int, *names: str) -> str:
        return storage.join(self.folder, f"step-{step:08d}", *names)

    def _steps(self) -> list[int]:
        return [int(found[1]) for name in storage.listing(self.folder) if (found := re.fullmatch(r"step-(\d+)", name))]

    def whole(self) -> list[int]:
        """The steps whose checkpoints were written to their end."""
        return [step for step in self._steps() if storage.exists(self._path(step, "manifest.json"))]

    def _verified(self, step: int) -> dict[str, Any] | None:
        """The manifest, if the checkpoint is complete and undamaged."""
        try:
            manifest = json.loads(storage.read(self._path(step, "manifest.json")))
            if manifest["version"] > VERSION:
                raise UserError(f"{self._path(step)} was written by a later release; upgrade raytune_vlm")
            body = {key: manifest[key] for key in ("files", "progress", "counters")}
            digests = {name: storage.digest(self._path(step, name)) for name in manifest["files"]}
            if fingerprint(body) == manifest["digest"] and digests == manifest["files"]:
                return manifest
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            pass
        return None

    def _tensors(self, step: int, manifest: dict[str, Any]) -> Iterator[tuple[str, str, torch.Tensor]]:
        for file in manifest["files"]:
            for label, tensor in sorted(load(storage.read(self._path(step, file))).items()):
                key, _, name = label.partition("/")
                yield name, key, tensor

    def weights(self, step: int, averaged: bool = True) -> dict[str, torch.Tensor]:
        """By default those that an evaluation at this step scored: the moving average, if there is one."""
        if (manifest := self._verified(step)) is None:
            raise UserError(f"the checkpoint of step {step} in {self.folder} is damaged or gone")
        found: dict[str, torch.Tensor] = {}
        for name, key, tensor in self._tensors(step, manifest):
            if (key == "ema" and averaged) or (key == "weight" and name not in found):
                found[name] = tensor
        return found


class Checkpoints(Kept):
    """Saves and restores a run's state on all ranks together."""

    def __init__(self, run: str, peers: Peers, warn: Callable[[str], None]) -> None:
        super().__init__(run)
        self.peers, self.warn = peers, warn
        self._latest: tuple[int, dict[str, str]] = 0, {}  # the step last saved or loaded, and its files' digests

    def save(self, state: "State", progress: Progress, keep: Collection[int]) -> None:
        """Afterwards only the latest two and those in `keep` remain. Saving a step again rewrites its manifest."""
        doing = f"saving the checkpoint of step {progress.step}"
        again = self._latest[0] == progress.step
        files = self._latest[1] if again else {}

        def write(piece: dict[str, torch.Tensor]) -> None:
            name, content = f"tensors-{len(files):03d}.safetensors", save(piece)
            storage.write(self._path(progress.step, name), content)
            files[name] = hashlib.sha256(content).hexdigest()

        def finish() -> None:
            body = {"files": files, "progress": asdict(progress), "counters": counters}
            manifest = {"version": VERSION, **body, "digest": fingerprint(body)}
            storage.write_json(self._path(progress.step, "manifest.json"), manifest)
            for step in set(self._steps()) - {*keep, *[step for step in self.whole() if step <= progress.step][-2:]}:
                storage.delete(self._path(step, "manifest.json"))
                storage.delete(self._path(step))

        for piece in () if again else _pieces(state.tensors()):
            self.peers.on_first(lambda piece=piece: write(piece), doing)  # type: ignore[misc]
        counters = state.counters()
        self.peers.on_first(finish, doing)
        self._latest = progress.step, files

    def _sound(self, step: int) -> dict[str, Any] | None:
        if (manifest := self._verified(step)) is None and step in self.whole():
            self.warn(f"The checkpoint of step {step} is damaged; falling back to the one before.")
        return manifest

    def restore(self, state: "State", steps: list[int] | None = None) -> Progress | None:
        """Load the first sound checkpoint among `steps`; by default, the latest."""

        def choose() -> dict[str, Any] | None:
            return next(filter(None, map(self._sound, self._steps()[::-1] if steps is None else steps)), None)

        if not (manifest := self.peers.on_first(choose, "reading the checkpoints")):
            return None
        progress = Progress(**manifest["progress"])
        for name, key, tensor in self._tensors(progress.step, manifest):
            state.set(name, key, tensor)
        state.set_counters(manifest["counters"])
        self._latest = progress.step, manifest["files"]
        return progress


def _pieces(tensors: Iterator[tuple[str, str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    piece, size = {}, 0
    for name, key, tensor in tensors:
        piece[f"{key}/{name}"] = tensor
        size += tensor.nbytes
        if size > PIECE_BYTES:
            yield piece
            piece, size = {}, 0
    if piece:
        yield piece
