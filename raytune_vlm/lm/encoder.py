"""Runs a model's frozen vision tower and projector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raytune_vlm.data.batches import Arrays
from raytune_vlm.lm.image_forms import AMONG_OTHERS, form
from raytune_vlm.models.families import Family, roots
from raytune_vlm.models.kernels import pack_frozen_tower
from raytune_vlm.models.resident import RESIDENT
from raytune_vlm.models.tensors import cached_form

if TYPE_CHECKING:
    from raytune_vlm.lm.spec import ModelSpec
    from raytune_vlm.models.settings import Placement


def speed_up_tower(model: Any, family: Family, placement: Placement) -> None:
    """The tower must be frozen."""
    if placement.device.type == "cpu" and placement.precision == "fp32" and not placement.sharded:
        for root in roots(family.towers.get("vision", ())):
            pack_frozen_tower(model.get_submodule(root))


class FrozenEncoder:
    """Only the tower and projector of a model, for filling the feature cache."""

    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        settings = spec.model.model_copy(update={"quantization": None})  # towers are never quantised
        model = RESIDENT.load(spec.files, settings, placement).requires_grad_(False)
        if spec.fast.fused_layers:
            speed_up_tower(model, spec.family, placement)
        decoder = model.get_submodule(spec.family.decoder)
        decoder.layers = decoder.embed_tokens = model.lm_head = None
        self.model, self.family, self.device = model.to(placement.device).eval(), spec.family, placement.device

    def __call__(self, images: Sequence[Arrays]) -> list[Arrays]:
        encoded = [{"features": one} for one in self._encode([form(image, False) for image in images])]
        if AMONG_OTHERS + "pixel_values" in images[0]:
            for arrays, other in zip(encoded, self._encode([form(image, True) for image in images]), strict=True):
                arrays[AMONG_OTHERS + "features"] = other
        return encoded

    @torch.inference_mode()
    def _encode(self, images: Sequence[Arrays]) -> list[np.ndarray]:
        inputs = {name: torch.from_numpy(array).to(self.device) for name, array in self.family.join(images).items()}
        pieces = self.family.encode(self.model, inputs)
        counts = self.family.token_counts(pieces, images)
        return [cached_form(part) for part in torch.cat(pieces).cpu().split(counts)]
