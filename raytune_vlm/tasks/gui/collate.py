"""Turns a stored sample into the chat that it is on this visit, and marks the tokens that flagged layers keep."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from raytune_vlm.lm.pairs import judged
from raytune_vlm.lm.tokens import Tokens
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.gui import uigraph
from raytune_vlm.tasks.gui.geometry import Window
from raytune_vlm.tasks.gui.rows import graph_of, stored_graphs
from raytune_vlm.tasks.gui.views import Asked, Viewer, cropped
from raytune_vlm.tasks.protocol import Batch, Sample
from raytune_vlm.tasks.view import Cells


def _reference(viewer: Viewer, stored: str, tokens: Tokens, window: Window | None) -> str:
    """Of the last element that is asked about, on the screenshot as it is shown."""
    if not isinstance(tokens, Asked):
        return stored
    reference, element = json.loads(stored), tokens.elements[-1]
    size = (window.width, window.height) if window else reference["image_size"]
    asked = {"target": tokens.target or None, "task": tokens.task, "query": element.instruction, "box": element.box}
    frame = {"span": viewer.frame(size).span, "image_size": size}
    return json.dumps(judged(reference | asked | frame, tokens.feedback()))


def visit(viewer: Viewer, sample: Sample, training: bool, selects: bool) -> tuple[Sample, np.ndarray]:
    """What a screenshot's samples share is drawn from the step and the screenshot, so no layout changes it.

    Beside the chat's columns, its row has what `display` shows: `asked`, `cropped` and `cells`.
    """
    row, window, selection = sample.row, None, viewer.options.selection
    example, of_step = json.loads(row["example"]), [*sample.seed[:2], sample.step] if training else []
    if training:
        group = np.random.RandomState([*of_step, *divmod(row["group"], 1 << 32)])
        tokens, window = viewer.drawn(example, group, np.random.RandomState(sample.seed))
    else:
        tokens = viewer.fixed(example)
    # A key names what is shown, so that only equal views of a screenshot share a prefix.
    keys = [fingerprint(key, window and asdict(window)) for key in row["images"]]
    origin, cached = dict(zip(keys, row["images"], strict=True)), sample.features

    def image(key: str) -> bytes:
        return cropped(sample.image(origin[key]), window) if window else sample.image(origin[key])

    keep, cells = np.ones(len(tokens.ids), bool), []
    if selects:
        graphs = [graph_of(viewer.tokeniser, image(keys[0]), selection.threshold)] if window else stored_graphs(row)
        for at, (labels, key) in enumerate(zip(graphs, keys, strict=True)):
            rng = np.random.RandomState([*of_step, int(key[:8], 16)])
            if selection.components == "random":
                labels = rng.randint(labels.max() + 1, size=len(labels))
            picker = rng if training and selection.pick == "random" else None
            keep[tokens.ids == -at - 1] = kept = uigraph.kept(labels, selection.ratio, picker)
            grid = tokens.grids[at] if viewer.tokeniser.family.grid_positions else (math.isqrt(len(labels)), -1)
            cells.append(Cells(labels.reshape(grid), kept.reshape(grid)))
    columns = {**tokens.columns(), "images": keys, "group": row["group"]}
    columns |= {"kept": keep[tokens.ids < 0].tolist()} if selects else {}  # of the screenshots' tokens
    columns |= {"asked": tokens if isinstance(tokens, Asked) else None, "cropped": bool(window), "cells": cells}
    columns |= {"reference": _reference(viewer, row["reference"], tokens, window), **tokens.prompt_turns()}
    return Sample(columns, sample.seed, image, (lambda key: cached(origin[key])) if cached else None), keep


def mark_kept(batch: Batch, rows: Sequence[Sample]) -> None:
    """A branch has its sample's `kept`, though it may show only the first screenshots."""
    stays = []
    for member, length in zip(batch.members, batch.info["lengths"], strict=True):
        mask = np.array(rows[member].row["tokens"]) >= 0
        mask[~mask] = rows[member].row["kept"][: np.count_nonzero(~mask)]
        stays.append(mask[:length])
    batch.arrays["kept"] = np.unique(batch.arrays["paths"][np.concatenate(stays)])
