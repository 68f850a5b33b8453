"""Shows a graph: with its walk and tokens for `preview`, and beside a prediction for the report."""

import itertools
import json
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from raytune_vlm.tasks.graph.cache.store import open_stored
from raytune_vlm.tasks.graph.collate import FIRST_VECTOR, HIDDEN_VECTOR, Collator, Drawn
from raytune_vlm.tasks.graph.graph import words_by_code
from raytune_vlm.tasks.graph.pages.drawing import Drawing
from raytune_vlm.tasks.graph.readers.molecules import element
from raytune_vlm.tasks.graph.tokenising.vocabulary import EOS, PAD
from raytune_vlm.tasks.protocol import Sample
from raytune_vlm.tasks.view import Figure, Kind, Piece, View

MAX_TOKENS = 2000  # that a passage spells out, from its two ends


def _drawing(collator: Collator, sample: Sample, drawn: Drawn) -> Drawing:
    row, visit = sample.row, drawn.visits[0]
    words = open_stored(collator.cache, row["large"]).words if row["large"] else words_by_code(row["words"])
    return Drawing(visit.graph, visit.written.walk, visit.targets, words)


def view(collator: Collator, sample: Sample) -> View:
    """Training's own draw, so that the subgraph, the walk, the numbering and the mask are those of this visit."""
    drawn = collator.draw(0, sample, training=True)
    visit, drawing = drawn.visits[0], _drawing(collator, sample, drawn)
    written, arrays, names = visit.written, visit.arrays, collator.fitted.vocabulary.tokens
    numbers = list(map(str, written.indices.tolist()))
    marks = [*drawing.edges(arrows=False), *drawing.arrows(names), *drawing.nodes(numbers, visit.targets)]
    jumps = int((written.walk.edges[1:] < 0).sum())
    caption = f"{drawing.caption} The walk starts at {numbers[written.walk.nodes[0]]}."
    passages = {"Tokens": _passage(collator, list(_inputs(collator, drawn)))}
    if collator.options.objective == "masked":
        passages["To be restored"] = _passage(collator, [(row, "trained", "") for row in arrays["label_ids"]])
    if collator.labels:
        targets = collator.labels.targets(drawn.labels, drawing.words)
        if collator.options.level == "all_nodes":
            text = "  ".join(f"{numbers[node]}: {_text(targets[node])}" for node in written.walk.ranks.argsort())
        else:
            text = _text(targets[0])
        passages["Label"] = [Piece(text, "trained")]
    facts: dict[str, str | int | float] = {"positions": len(written.tokens)}
    facts["steps of the walk"] = len(written.walk.nodes) - 1
    facts |= {"jumps": jumps} if jumps else {}
    facts |= {"trained tokens": int((arrays["label_ids"] != PAD).sum())} if "label_ids" in arrays else {}
    facts |= {"weight": drawn.weight} if drawn.weight != 1 else {}
    facts |= {"pair": "a negative, drawn anew at each visit"} if sample.row["draw"] else {}
    return View([Figure(marks=marks, caption=caption)], dict(passages), facts)


def _text(label: Any) -> str:
    return label if isinstance(label, str) else "blank" if label is None else json.dumps(label)


def _inputs(collator: Collator, drawn: Drawn) -> Iterator[tuple[np.ndarray, Kind, str]]:
    """Each position's tokens, whether the loss asks for them, and what it has of a raw vector."""
    written, arrays = drawn.visits[0].written, drawn.visits[0].arrays
    follows = collator.options.predicts_next  # a position is then asked for the one after it
    trained = np.isin(np.arange(len(written.tokens)), arrays.get("label_at", np.zeros(0)) + follows)
    ends_unseen = follows and collator.options.tokens == "flat"  # there, `<eos>` is predicted but is no input
    for at, row in enumerate(written.tokens):
        vector = arrays["vector_at"][at] if "vector_at" in arrays else 0
        floats = f"{len(collator.scales):,} float(s)" if vector >= FIRST_VECTOR else ""
        kind: Kind = "trained" if trained[at] and not (ends_unseen and at == written.walked) else "given"
        yield row, kind, "masked floats" if vector == HIDDEN_VECTOR else floats
        if ends_unseen and at + 1 == written.walked:
            yield np.array([EOS]), "trained", ""


def _passage(collator: Collator, positions: list[tuple[np.ndarray, Kind, str]]) -> list[Piece]:
    """A row of tokens takes a line."""
    names, end = collator.fitted.vocabulary.tokens, " " if collator.options.tokens == "flat" else "\n"
    most = max(MAX_TOKENS // collator.tokeniser.slots, 1)
    half, left_out = most // 2, max(len(positions) - most, 0)
    parts: list[tuple[str, Kind]] = []
    for at, (row, kind, floats) in enumerate(positions[:half] + positions[half + left_out :]):
        if left_out and at == half:
            parts += [(f"{left_out:,} more positions", "image"), (end, "given")]
        text = " ".join(names[token] for token in row.tolist() if token != PAD)
        parts += [(f"{text} ", kind), (floats, "image"), (end, "given")] if floats else [(text + end, kind)]
    return [Piece("".join(text for text, _ in run), kind) for kind, run in itertools.groupby(parts, itemgetter(1))]


def illustrate(collator: Collator, sample: Sample, prediction: Mapping[str, Any]) -> View:
    """The graph that evaluation saw first. A node shows its element or its first category, or what it was given."""
    drawn = collator.draw(0, sample, training=False)
    visit, drawing = drawn.visits[0], _drawing(collator, sample, drawn)
    firsts = visit.graph.node_values[:, :1].ravel().tolist()
    labels = [element(v) if sample.row["molecule"] else drawing.word(v)[:3] for v in firsts] or [""] * len(visit.graph)
    wrong, caption = [], drawing.caption
    if collator.labels and collator.options.level == "all_nodes" and collator.labels.kind in ("single", "clustering"):
        guesses = list(map(collator.labels.chosen, prediction["prediction"]))
        labels, caption = [str(guess)[:3] for guess in guesses], f"{caption} Each node shows its prediction."
        if collator.labels.kind == "single" and prediction["target"]:
            wrong = [at for at, target in enumerate(prediction["target"]) if target not in (None, guesses[at])]
            caption += f" {len(wrong)} wrong, marked."
    elif collator.labels and collator.labels.binary:
        caption += f" The prediction is the probability of {collator.labels.classes[1]!r}."
    marks = [*drawing.edges(arrows=True), *drawing.nodes(labels, visit.targets, wrong)]
    return View([Figure(marks=marks, caption=caption)])
