"""Lays Cream's samples out: a row for each page, holding the texts of all its samples end to end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from raytune_vlm.tasks.document.inputs import Items, Text, cells
from raytune_vlm.tasks.protocol import Arrays, Batch


@dataclass(frozen=True)
class View:
    """A page as the encoders get it on one visit."""

    key: str  # equal where two views are
    shape: tuple[int, int]
    patches: Callable[[], Arrays] | None  # its `patches`, or the cached `vision` features; None if not shown
    items: Items | None
    read: Callable[[], Arrays] | None = None  # the cached `aux` features

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] * bool(self.patches) + (len(self.items.tokens) if self.items else 0)


@dataclass(frozen=True)
class Visit:
    view: View
    text: Text
    spoken: Text | None  # the language model's

    @property
    def size(self) -> int:
        return len(self.text.inputs) + (len(self.spoken.inputs) if self.spoken else 0)


@dataclass
class _Row:
    view: View
    members: list[int] = field(default_factory=list)
    texts: int = 0


def collate(
    visits: Sequence[Visit], budget: int, share: bool, contrast: bool, frozen: Sequence[str], taught: int = 0
) -> list[Batch]:
    """A page that is over the budget by itself is still encoded only once for a budget's worth of its texts."""
    rows: list[_Row] = []
    latest: dict[str, _Row] = {}
    for member, visit in enumerate(visits):
        row = latest.get(visit.view.key)
        if not (share and row and row.texts + visit.size <= budget):
            rows.append(row := _Row(visit.view))
            latest[visit.view.key] = row
        row.members.append(member)
        row.texts += visit.size
    batches: list[list[_Row]] = []
    room = 0
    for row in sorted(rows, key=lambda row: -row.view.size - row.texts):
        if room < 1:
            batches.append([])
            room = budget // (row.view.size + row.texts)
        batches[-1].append(row)
        room -= 1
    return [_batch(some, visits, contrast, frozen, taught) for some in batches]


def padded(arrays: Sequence[np.ndarray], length: int = 0, fill: int = 0) -> np.ndarray:
    shape = (len(arrays), max(length, *map(len, arrays)), *arrays[0].shape[1:])
    whole = np.full(shape, fill, arrays[0].dtype)
    for row, array in zip(whole, arrays, strict=True):
        row[: len(array)] = array
    return whole


def _batch(rows: list[_Row], visits: Sequence[Visit], contrast: bool, frozen: Sequence[str], taught: int) -> Batch:
    members, views = [member for row in rows for member in row.members], [row.view for row in rows]
    arrays = lay_out([[visits[member].text for member in row.members] for row in rows])
    weights = {"text": float(len(arrays["label_ids"]))}
    if spoken := [[text] for member in members if (text := visits[member].spoken)]:
        arrays |= {f"llm_{name}": array for name, array in lay_out(spoken).items()}
        weights["text"] = float(len(arrays["llm_label_ids"]))
    if taught:  # [labels, (sample, query, token)]
        labels = [(at, *one) for at, (text,) in enumerate(spoken) for one in enumerate(text.answer[:taught])]
        arrays["query_labels"], weights["queries"] = np.array(labels, np.int64).reshape(-1, 3), float(len(labels))
    if seen := [view.patches() for view in views if view.patches]:
        arrays["cells"] = padded([cells(*view.shape) for view in views])
        arrays |= _split(seen, "patches", "vision", arrays["cells"].shape[1])
    if tokens := [view.items.tokens for view in views if view.items]:
        arrays["items"] = padded(tokens)
        read = [view.read() if view.read else {} for view in views]
        arrays |= _split(read, "", "aux", arrays["items"].shape[1])
    if contrast:
        arrays["pairs"] = _pairs(views)
        weights["contrastive"] = 2.0 * len(arrays["pairs"])
    size = sum(visits[member].view.size + visits[member].size for member in members)
    return Batch(arrays, weights, members, size, encodes=any(f"{name}_fresh" in arrays for name in frozen))


def _split(inputs: Sequence[Arrays], raw: str, encoder: str, length: int) -> Arrays:
    """Which rows the encoder must run on and which are cached, with what each kind needs."""
    arrays: Arrays = {}
    if cached := [at for at, one in enumerate(inputs) if encoder in one]:
        arrays |= {f"{encoder}_cached": np.array(cached), encoder: padded([inputs[n][encoder] for n in cached], length)}
    if fresh := [at for at, one in enumerate(inputs) if encoder not in one]:
        arrays[f"{encoder}_fresh"] = np.array(fresh)
        if raw:
            arrays[raw] = padded([inputs[at][raw] for at in fresh], length)
    return arrays


def _pairs(views: Sequence[View]) -> np.ndarray:
    """[pairs, (row, token, patch)]. A page counts once, however many rows show it."""
    pairs = []
    for row in {view.key: row for row, view in enumerate(views)}.values():
        if items := views[row].items:
            down, across = (items.tokens[items.firsts, 2:] - 1).T
            pairs.append(np.stack([np.full_like(down, row), items.firsts, down * views[row].shape[1] + across], 1))
    return np.concatenate(pairs)


def lay_out(rows: Sequence[Sequence[Text]]) -> Arrays:
    """Each token's `owners` entry is its text's number within the row, and -1 where it pads."""
    lengths = [[len(text.inputs) for text in texts] for texts in rows]
    width = max(map(sum, lengths))
    ids, positions = np.zeros((2, len(rows), width), np.int64)
    owners, prompt_owners = np.full((2, len(rows), width), -1)
    prompt_ends = np.full((len(rows), max(map(len, rows))), -1)
    label_at: list[int] = []
    for row, texts in enumerate(rows):
        start = 0
        for owner, (text, length) in enumerate(zip(texts, lengths[row], strict=True)):
            own, end = np.s_[row, start : start + length], start + len(text.prompt)
            ids[own], positions[own], owners[own] = text.inputs, np.arange(length), owner
            prompt_owners[row, start:end] = owner
            prompt_ends[row, owner] = last = row * width + end - 1
            label_at += range(last, last + len(text.answer))  # a token is predicted at the place before it
            start += length
    label_ids = [token for texts in rows for text in texts for token in text.answer]
    prompts = {"prompt_owners": prompt_owners, "prompt_ends": prompt_ends}
    labels = {"label_at": np.array(label_at, np.int64), "label_ids": np.array(label_ids, np.int64)}
    return {"ids": ids, "positions": positions, "owners": owners, **prompts, **labels}
