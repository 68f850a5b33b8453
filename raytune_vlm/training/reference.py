"""The model that a phase started from, and the cache of its log-probabilities."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch

from raytune_vlm import storage
from raytune_vlm.objectives.sides import ScoredRow
from raytune_vlm.settings import fingerprint
from raytune_vlm.training.checkpoints import Kept
from raytune_vlm.training.peers import Peers

if TYPE_CHECKING:
    from raytune_vlm.training.engine import Engine


class LogProbs(dict[str, float]):
    """By a row's key. Each file is named by its content, so that jobs can add to a folder at once, and damage shows."""

    def __init__(self, folder: str, peers: Peers) -> None:
        self._folder, self._new = folder, dict[str, float]()
        super().__init__(peers.on_first(self._read, "reading the cache"))

    def _read(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for name in storage.listing(self._folder):
            if name == self._name(content := storage.read(storage.join(self._folder, name))):
                found |= json.loads(content)
        return found

    @staticmethod
    def _name(content: bytes) -> str:
        return f"{hashlib.sha256(content).hexdigest()[:32]}.json"

    def add(self, rows: Sequence[ScoredRow], peers: Peers) -> None:
        """Those of all ranks, since a sample's next visit may be on another. A value that is known stays."""
        for some in peers.gather({row["key"]: row["log_prob"] for row in rows}):
            self._new |= (new := {key: value for key, value in some.items() if key not in self})
            self.update(new)

    def flush(self, peers: Peers) -> None:
        if self._new:
            content, self._new = json.dumps(self._new).encode(), {}
            uri = storage.join(self._folder, self._name(content))
            peers.on_first(lambda: storage.write(uri, content), "writing the cache")


def _digest(weights: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Reference:
    """Only its trainable weights are held, in the host's memory. They take the model's place for a pass."""

    def __init__(self, engine: "Engine", peers: Peers, checkpoints: Kept, cache: str) -> None:
        """Made before a checkpoint is restored. `cache` is a folder for this starting model and this data."""
        self._engine, self._peers, self._checkpoints, self._cache = engine, peers, checkpoints, cache
        self._step, self._weights = 0, engine.state.weights()
        self._log_probs: LogProbs | None = None

    def move_to(self, step: int) -> None:
        """The weights after this step, whose checkpoint is kept. It never moves back."""
        if step != self._step:
            self.flush()
            self._step, self._log_probs = step, None
            self._weights = self._checkpoints.weights(step, averaged=False)

    @property
    def log_probs(self) -> LogProbs:
        if self._log_probs is None:
            lora = self._engine.task.lora.model_dump(mode="json")
            name = fingerprint(_digest(self._weights), lora) if self._step else "untuned"
            self._log_probs = LogProbs(storage.join(self._cache, name), self._peers)
        return self._log_probs

    def in_place(self) -> AbstractContextManager[None]:
        return self._engine.state.borrowing(self._weights)

    def flush(self) -> None:
        if self._log_probs is not None:
            self._log_probs.flush(self._peers)
