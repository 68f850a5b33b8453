"""Turns screens and moves into stored rows, having checked that each can be worded within the length limit."""

import base64
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raytune_vlm.data.images import Picture, decode
from raytune_vlm.data.shards import Row
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.tokens import Tokeniser, TooLong
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.gui import uigraph
from raytune_vlm.tasks.gui.records import Context, Move, Screen
from raytune_vlm.tasks.gui.views import Viewer

# `example` and `reference` are JSON. Where tokens are selected, `components` holds each image's UI graph.
SCHEMA = pa.schema([("example", pa.string()), ("reference", pa.string()), ("components", pa.list_(pa.string()))])


@functools.lru_cache(16)
def graph_of(tokeniser: Tokeniser, image: bytes, threshold: float) -> np.ndarray:
    pixels, settings = tokeniser.pixels(decode(image)), tokeniser.processor.image_processor
    rows, columns = pixels["image_grid_thw"][0, 1:] // settings.merge_size
    return uigraph.components(pixels["pixel_values"], rows, columns, threshold, settings.temporal_patch_size)


def stored_graphs(row: Any) -> list[np.ndarray]:
    return [np.frombuffer(base64.b64decode(text), "<i4") for text in row["components"]]


@dataclass(frozen=True)
class RowMaker:
    viewer: Viewer
    context: Context
    encoded_bytes: Callable[[Sequence[tuple[int, int]]], list[int]]

    def of_screen(self, screen: Screen) -> list[Row]:
        """A row for each element or, for conversations, one for them all."""
        rows, source = [], self.context.source
        for elements in [screen.elements] if source.turns > 1 else [[element] for element in screen.elements]:
            example = {
                "elements": list(map(asdict, elements)),
                "turns": source.turns,
                "grounding": screen.task or source.task,
            }
            task = self.viewer.usual_task(example)
            if elements[0].box is None and not task.startswith("text"):
                raise RecordError(f"it has no box, and {task} asks about one")
            reference = {"task": task, "query": elements[0].instruction, "box": elements[0].box, **screen.about}
            rows.append(self._row(example, [screen.image], reference))
        return rows

    def of_move(self, move: Move) -> list[Row]:
        options = self.viewer.options
        space, spaces = self.context.source.action_space or move.space, options.prompts.spaces()
        if space not in spaces:
            raise RecordError(f"there is no action space '{space}'; {suggest(space, spaces)}")
        names = [action.name for action in move.actions]
        if unknown := [name for name in names if name not in spaces[space]]:
            raise RecordError(f"'{unknown[0]}' is not in the action space '{space}'; see gui.prompts.action_spaces")
        shown = [self.context.images.load(past.image) for past in move.history if "v" in options.history.mode]
        value = move.actions[0].value if move.actions else None
        reference = {"task": "navigation", "query": move.task, "actions": names, "value": value, **move.about}
        example: dict[str, Any] = {"task": move.task, "space": space, "actions": list(map(asdict, move.actions))}
        strange = any(action.name not in spaces[space] for past in move.history for action in past.actions)
        dropped, notes = 0, ["have an earlier action that is not in the action space"] * strange
        while True:
            example["history"] = [list(map(asdict, past.actions)) for past in move.history[dropped:]]
            try:
                row = self._row(example, [*shown[dropped:], move.image], reference)
                return [replace(row, notes=notes + ["shortened"] * bool(dropped))]
            except TooLong:
                if options.overlong == "reject" or (dropped := dropped + 1) > len(move.history):
                    raise

    def _row(self, example: dict[str, Any], pictures: list[Picture], reference: dict[str, Any]) -> Row:
        viewer, selection = self.viewer, self.viewer.options.selection
        example = example | {"sizes": [(picture.width, picture.height) for picture in pictures]}
        tokens, size = viewer.fixed(example, training=True), example["sizes"][-1]
        frame = {"coordinates": viewer.units, "span": viewer.frame(size).span, "image_size": size}
        graphs = [graph_of(viewer.tokeniser, one.content, selection.threshold) for one in pictures if selection.ratio]
        return Row(
            columns={
                "example": json.dumps(example),
                "reference": json.dumps({"target": tokens.target or None, **reference, **frame}),
                "components": [base64.b64encode(labels.astype("<i4").tobytes()).decode() for labels in graphs],
            },
            size=len(tokens.ids),
            group=pictures[-1].key,
            shared=tokens.shared(),
            images=pictures,
            encoded_bytes=self.encoded_bytes(tokens.grids),
        )
