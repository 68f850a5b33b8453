"""A language model with layers that skip some of a screenshot's tokens."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from raytune_vlm.lm.packed import Layout, PackedModel, paths_of, prompts_of
from raytune_vlm.lm.spec import ModelSpec
from raytune_vlm.models.decoding import Decoding
from raytune_vlm.tasks.gui.settings import Selection
from raytune_vlm.tasks.protocol import Batch, Placement


@dataclass
class Thinned(Layout):
    """The layout of all of a pack's tokens, with that of those that flagged layers keep."""

    thin: Layout
    kept: torch.Tensor | None = None  # None for new tokens, which are all kept but see fewer keys


def _skipping(forward: Any, hidden: torch.Tensor, **options: Any) -> torch.Tensor:
    """The whole block on the kept tokens, at their own positions. The others pass unchanged, and give no keys."""
    if not isinstance(layout := options.get("paths"), Thinned):
        return forward(hidden, **options)
    options["paths"] = layout.thin
    if layout.kept is None:
        return forward(hidden, **options)
    options["position_embeddings"] = tuple(x.index_select(-2, layout.kept) for x in options["position_embeddings"])
    return hidden.index_copy(1, layout.kept, forward(hidden.index_select(1, layout.kept), **options))


class TokenSkippingModel(PackedModel):
    def __init__(self, spec: ModelSpec, placement: Placement, selection: Selection) -> None:
        super().__init__(spec, placement)
        layers = self.decoder.layers
        flagged = selection.flagged(len(layers))
        for at in flagged:
            layers[at].forward = functools.partial(_skipping, layers[at].forward)
        self._last_skips = len(layers) - 1 in flagged

    def lay_out(self, batch: Batch, inputs: dict[str, torch.Tensor], generating: bool) -> tuple[Layout, Any]:
        whole, needed = super().lay_out(batch, inputs, generating)
        if "kept" not in inputs:
            return whole, needed
        keep = np.zeros(inputs["ids"].shape[1], bool)
        keep[batch.arrays["kept"]] = True
        place, paths = np.cumsum(keep) - 1, paths_of(batch)
        reused = [int(keep[path[:count]].sum()) for path, count in zip(paths, batch.info["reused"], strict=True)]
        prompts = prompts_of(batch) if generating else []
        paths, prompts = ([place[path[keep[path]]] for path in some] for some in (paths, prompts))
        thin = self._layout(paths, reused, prompts, int(keep.sum()))
        needed = torch.searchsorted(inputs["kept"], needed) if self._last_skips else needed
        return Thinned(whole.attend, whole.recurrence, thin, inputs["kept"]), needed

    def continuing(self, layout: Any, step: Decoding, rows: list[int]) -> Layout:
        whole = super().continuing(layout, step, rows)
        if not isinstance(layout, Thinned):
            return whole
        thin = Decoding(step.visible[:, layout.kept], step.answers)
        return Thinned(step, whole.recurrence, super().continuing(layout.thin, thin, rows))
