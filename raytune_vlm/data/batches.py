"""A sample as it is drawn, a batch as a model takes it, and a step as it travels to a worker."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from safetensors.numpy import load, save

Arrays = dict[str, np.ndarray]


def number(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:7], "big")


@dataclass(frozen=True)
class Sample:
    """A row on one of its visits."""

    row: Mapping[str, Any]
    seed: tuple[int, ...]  # seed every random choice with this, and a resumed run repeats it
    image: Callable[[str], bytes]  # the encoded image with a key from `row["images"]`
    features: Callable[[str], Arrays] | None = None  # its frozen features, where they are cached
    step: int = 0  # with `seed[:2]` and the row's group, seeds a choice that a group's samples in one step share
    partner: Callable[[], "Sample"] | None = None  # another of its shard, and always the same one
    bundle: int | None = None  # samples that have the same are collated into one batch


@dataclass
class Batch:
    """What one forward pass takes."""

    arrays: Arrays
    weights: dict[str, float]  # of each loss term; a filler has none
    members: list[int]  # which of the collated samples it holds, in the order of its predictions
    tokens: int = 0
    encodes: bool = False  # whether it runs the image encoder
    info: dict[str, Any] = field(default_factory=dict)  # JSON values that stay on the host
    pinned: dict[str, Any] = field(default_factory=dict, repr=False)

    def as_filler(self) -> "Batch":
        """The same pass, which counts for nothing and predicts for no sample."""
        return replace(self, weights={}, members=[], tokens=0)


@dataclass
class Step:
    """One rank's share of a global step."""

    number: int
    batches: list[Batch]
    samples: list[dict[str, Any]]  # each one's `id`, its `place` in the sources and, in evaluation, its reference

    def to_bytes(self) -> bytes:
        headers = [{**vars(batch), "arrays": list(batch.arrays), "pinned": {}} for batch in self.batches]
        header = json.dumps([self.number, headers, self.samples]).encode()
        arrays = {
            f"{at}.{k}": np.ascontiguousarray(v) for at, b in enumerate(self.batches) for k, v in b.arrays.items()
        }
        return save({"header": np.frombuffer(header, np.uint8), **arrays})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Step":
        arrays = load(content)
        number, headers, samples = json.loads(arrays["header"].tobytes())
        for at, header in enumerate(headers):
            header["arrays"] = {name: arrays[f"{at}.{name}"] for name in header["arrays"]}
        return cls(number, [Batch(**header) for header in headers], samples)
