"""Runs a model's vision tower and projector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raytune_vlm.models.families import Family, roots
from raytune_vlm.models.kernels import pack_frozen_tower
from raytune_vlm.tasks.chat.collate import join_pixels
from raytune_vlm.tasks.model import cached_form
from raytune_vlm.tasks.protocol import Arrays, Placement


def encode(model: Any, family: Family, inputs: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """[tokens, width] for each image, from one call of the tower. Tiles that were joined are not told apart."""
    features = model.model.get_image_features(**{name: inputs[name] for name in family.pixel_inputs}, return_dict=True)
    inner = getattr(features, "deepstack_features", None)
    if not inner:
        return list(features.pooler_output)
    return [torch.cat(layers, -1) for layers in zip(features.pooler_output, *inner, strict=True)]


def speed_up_tower(model: Any, family: Family, placement: Placement) -> None:
    """The tower must be frozen."""
    if placement.device.type == "cpu" and placement.precision == "fp32" and not placement.sharded:
        for root in roots(family.towers.get("vision", ())):
            pack_frozen_tower(model.get_submodule(root))


class FrozenEncoder:
    """Only the tower and projector of a model, for filling the feature cache."""

    def __init__(self, model: Any, family: Family, device: torch.device) -> None:
        decoder = model.get_submodule(family.decoder)
        decoder.layers = decoder.embed_tokens = model.lm_head = None
        self.model, self.family, self.device = model.to(device).eval(), family, device

    @torch.inference_mode()
    def __call__(self, images: Sequence[Arrays]) -> list[Arrays]:
        inputs = {k: torch.from_numpy(v).to(self.device) for k, v in join_pixels(self.family, images).items()}
        pieces = encode(self.model, self.family, inputs)
        features, sizes = torch.cat(pieces).cpu(), [len(piece) for piece in pieces]
        if axis := self.family.pixel_axis:
            tiles = [image["pixel_values"].shape[axis] for image in images]
            sizes = [len(features) * count // sum(tiles) for count in tiles]
        return [{"features": cached_form(part)} for part in features.split(sizes)]
