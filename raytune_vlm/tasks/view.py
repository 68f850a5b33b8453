"""How a task shows a sample: plain values, which `reporting` draws."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

Kind = Literal["given", "trained", "image"]  # `image` stands for input that is not text, such as "64 image tokens"


@dataclass(frozen=True)
class Piece:
    """Consecutive tokens of one kind."""

    text: str
    kind: Kind = "given"


@dataclass(frozen=True)
class Mark:
    """A shape on a figure. `at` is x, y for a point or a node, and two such pairs otherwise, each from 0 to 1."""

    shape: Literal["point", "box", "node", "line", "arrow"]
    at: Sequence[float]
    role: Literal["context", "target", "prediction", "rejected", "untuned"] = "context"
    label: str = ""  # drawn, so keep it short
    hint: str = ""  # shown under the pointer


@dataclass(frozen=True)
class Cells:
    """A grid of tokens over an image."""

    groups: np.ndarray  # [rows, columns]; the cells of a group are outlined together
    kept: np.ndarray  # [rows, columns] of bool; the others are shaded


@dataclass(frozen=True)
class Seen:
    """How a model gets an image, or each frame of a clip. Padding does not count."""

    size: tuple[int, int]  # width and height in pixels, of all its tiles together
    box: tuple[float, float, float, float] = (0, 0, 1, 1)  # the part that a crop leaves, as a mark's `at`
    tiles: int = 1


@dataclass(frozen=True)
class Figure:
    image: bytes | None = None  # an encoded image; without one, the marks are drawn on a blank square
    marks: Sequence[Mark] = ()
    cells: Cells | None = None
    caption: str = ""
    seen: Seen | None = None  # with it, the image is drawn at that size
    original: tuple[int, int] | None = None  # the file's width and height, where `image` has others


@dataclass(frozen=True)
class View:
    figures: Sequence[Figure] = ()
    passages: dict[str, Sequence[Piece]] = field(default_factory=dict)  # by title
    facts: dict[str, str | int | float] = field(default_factory=dict)


def pieces_of(ids: Sequence[int], labelled: Sequence[bool], decode: Callable[[list[int]], str]) -> list[Piece]:
    """Tokens as text. Negative ids are an image's tokens."""
    kinds: list[Kind] = [
        "image" if one < 0 else "trained" if label else "given" for one, label in zip(ids, labelled, strict=True)
    ]
    pieces = []
    for kind, run in itertools.groupby(zip(kinds, ids, strict=True), key=lambda pair: pair[0]):
        tokens = [int(one) for _, one in run]
        pieces.append(Piece(f"{len(tokens):,} image tokens" if kind == "image" else decode(tokens), kind))
    return pieces
