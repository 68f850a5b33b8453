"""Turns screens and moves into stored rows, having checked that each can be worded within the length limit."""

import base64
import functools
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raytune_vlm.data.images import Picture, decode
from raytune_vlm.data.shards import Row
from raytune_vlm.errors import EmptyRecord, RecordError
from raytune_vlm.lm.pairs import judged
from raytune_vlm.lm.tokens import Tokeniser, TooLong
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.gui import uigraph
from raytune_vlm.tasks.gui.actions import fault
from raytune_vlm.tasks.gui.geometry import centre, inside, require_area
from raytune_vlm.tasks.gui.records import Context, Element, Move, Screen
from raytune_vlm.tasks.gui.settings import FINDING
from raytune_vlm.tasks.gui.views import Viewer

# `example` and `reference` are JSON. Where tokens are selected, `components` holds each image's UI graph.
SCHEMA = pa.schema([("example", pa.string()), ("reference", pa.string()), ("components", pa.list_(pa.string()))])


@functools.lru_cache(16)
def graph_of(tokeniser: Tokeniser, image: bytes, threshold: float) -> np.ndarray:
    pixels, settings = tokeniser.pixels(decode(image)), tokeniser.processor.image_processor
    if not tokeniser.family.grid_positions:
        return uigraph.of_tile(pixels["pixel_values"][0, 0], math.isqrt(tokeniser.processor.image_seq_len), threshold)
    rows, columns = pixels["image_grid_thw"][0, 1:] // settings.merge_size
    return uigraph.components(pixels["pixel_values"], rows, columns, threshold, settings.temporal_patch_size)


def stored_graphs(row: Any) -> list[np.ndarray]:
    return [np.frombuffer(base64.b64decode(text), "<i4") for text in row["components"]]


def _left_out(reason: str) -> str:
    """The note about an element. Without the element's own values, those of one kind are counted together."""
    kind = re.sub(r"\[.*\]", "[…]", re.sub(r", (not|only:) .*", "", reason, flags=re.DOTALL))
    return f"left out, as unusable elements: {kind}"


def _stored(element: Element) -> dict[str, Any]:
    return {key: value for key, value in asdict(element).items() if key != "rejected" or value}


def _label(read: Screen | Move) -> dict[str, bool]:
    return {} if read.desirable is None else {"desirable": read.desirable}


@dataclass(frozen=True)
class RowMaker:
    viewer: Viewer
    context: Context
    encoded_bytes: Callable[[Sequence[Sequence[int]]], list[int]]

    def of_screen(self, screen: Screen, labelled: bool = True) -> list[Row]:
        """A row for each usable element or, for conversations to learn from, one for them all."""
        rows, usable, errors = [], [], []
        for element in screen.elements:
            try:
                require_area(element.box)
                rows.append(self._finding(screen, [element]))
                usable.append(element)
            except RecordError as error:
                errors.append(error)
        if not usable:
            raise errors[0] if errors else EmptyRecord("it has no elements")
        first, *rest = [self._finding(screen, usable)] if labelled and self.context.source.turns > 1 else rows
        reasons = ["it is over gui.max_length" if isinstance(error, TooLong) else str(error) for error in errors]
        return [replace(first, notes=[*first.notes, *map(_left_out, screen.dropped + reasons)]), *rest]

    def _finding(self, screen: Screen, elements: list[Element]) -> Row:
        source = self.context.source
        example = {
            "elements": list(map(_stored, elements)),
            "turns": source.turns,
            "grounding": screen.task or source.task,
        }
        if source.feedback != "answers":
            example |= {"grounding": self._judged_task(screen.task or source.task, elements[0]), **_label(screen)}
        task = self.viewer.usual_task(example)
        if elements[0].box is None and not task.startswith("text"):
            raise RecordError(f"it has no box, and {task} asks about one")
        reference = {"task": task, "query": elements[0].instruction, "box": elements[0].box, **screen.about}
        row, (first, *_) = self._row(example, [screen.image], reference), elements
        hits = first.box and first.rejected and task == "text2point" and inside(centre(first.rejected), first.box)
        return replace(row, notes=["have a rejected click that is inside the right box too"] * bool(hits))

    def _judged_task(self, given: str | None, element: Element) -> str:
        """Feedback is on a place, so the task is one that finds it, and is not drawn."""
        is_point = len(element.rejected or ()) == 2
        task = given or ("text2point" if is_point else self.viewer.options.heaviest(FINDING))
        if task not in FINDING or (is_point and task == "text2bbox"):
            raise RecordError(f"its feedback is on a {'point' if is_point else 'place'}, which {task} does not ask for")
        return task

    def of_move(self, move: Move) -> list[Row]:
        options = self.viewer.options
        space, spaces = self.context.source.action_space or move.space, options.prompts.spaces()
        if space not in spaces:
            raise RecordError(f"there is no action space '{space}'; {suggest(space, spaces)}")
        names = [action.name for action in move.actions]
        if unknown := [name for name in names if name not in spaces[space]]:
            raise RecordError(f"'{unknown[0]}' is not in the action space '{space}'; see gui.prompts.action_spaces")
        notes = self._check(move, spaces[space])
        shown = [self.context.images.load(past.image) for past in move.history if "v" in options.history.mode]
        value = move.actions[0].value if move.actions else None
        reference = {"task": "navigation", "query": move.task, "actions": names, "value": value, **move.about}
        example: dict[str, Any] = {"task": move.task, "space": space, "actions": list(map(asdict, move.actions))}
        example |= ({"rejected": list(map(asdict, move.rejected))} if move.rejected else {}) | _label(move)
        dropped = 0
        while True:
            example["history"] = [list(map(asdict, past.actions)) for past in move.history[dropped:]]
            try:
                row = self._row(example, [*shown[dropped:], move.image], reference)
                return [replace(row, notes=notes + ["shortened"] * bool(dropped))]
            except TooLong:
                if options.overlong == "reject" or (dropped := dropped + 1) > len(move.history):
                    raise

    def _check(self, move: Move, uses: dict[str, str]) -> list[str]:
        """Rejects a faulty action that would be learned, and gives the notes about those that are only shown."""
        require_area(move.about.get("box"))
        for action in move.actions:
            if why := fault(action, uses[action.name]):
                raise RecordError(why)
        history, earlier = self.viewer.options.history, [action for past in move.history for action in past.actions]
        faults = {why for one in earlier if one.name in uses and (why := fault(one, uses[one.name]))}
        if faults and history.supervised:
            raise RecordError(f"an earlier {min(faults)}")
        strange = any(action.name not in uses for action in earlier)
        notes = [f"show a faulty earlier action: {why}" for why in sorted(faults) if "t" in history.mode]
        return notes + ["have an earlier action that is not in the action space"] * strange

    def _row(self, example: dict[str, Any], pictures: list[Picture], reference: dict[str, Any]) -> Row:
        viewer, selection = self.viewer, self.viewer.options.selection
        example = example | {"sizes": [(picture.width, picture.height) for picture in pictures]}
        tokens, size = viewer.fixed(example, training=True), example["sizes"][-1]
        frame = {"coordinates": viewer.units, "span": viewer.frame(size).span, "image_size": size}
        graphs = [graph_of(viewer.tokeniser, one.content, selection.threshold) for one in pictures if selection.ratio]
        return Row(
            columns={
                "example": json.dumps(example),
                "reference": json.dumps(
                    judged({"target": tokens.target or None}, tokens.feedback()) | reference | frame
                ),
                "components": [base64.b64encode(labels.astype("<i4").tobytes()).decode() for labels in graphs],
            },
            size=tokens.size(),
            group=pictures[-1].key,
            shared=tokens.shared(),
            images=pictures,
            encoded_bytes=self.encoded_bytes(tokens.grids),
        )
