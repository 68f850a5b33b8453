"""Runs a model's vision tower and projector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from raytune_vlm.models.families import Family
from raytune_vlm.models.kernels import pack_frozen_tower
from raytune_vlm.tasks.chat.collate import join_pixels
from raytune_vlm.tasks.protocol import Arrays, Placement


def encode(model: Any, family: Family, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """[tokens, width] for all the images, in one call of the tower."""
    features = model.model.get_image_features(**{name: inputs[name] for name in family.pixel_inputs}, return_dict=True)
    return torch.cat(list(features.pooler_output))


def speed_up_tower(model: Any, family: Family, placement: Placement) -> None:
    """The tower must be frozen."""
    if family.towers and placement.device.type == "cpu" and placement.precision == "fp32" and not placement.sharded:
        pack_frozen_tower(model.get_submodule(family.towers["vision"]))


class FrozenEncoder:
    """Only the tower and projector of a model, for filling the feature cache."""

    def __init__(self, model: Any, family: Family, device: torch.device) -> None:
        model.set_submodule(family.decoder, torch.nn.Identity())
        model.lm_head = None
        self.model, self.family, self.device = model.to(device).eval(), family, device

    @torch.inference_mode()
    def __call__(self, images: Sequence[Arrays]) -> list[Arrays]:
        inputs = {k: torch.from_numpy(v).to(self.device) for k, v in join_pixels(self.family, images).items()}
        features = encode(self.model, self.family, inputs).cpu()
        if features.dtype == torch.bfloat16:  # which NumPy lacks: keep the bits
            features = features.view(torch.int16)
        sizes = [image["pixel_values"].size for image in images]  # an image's tokens are in proportion to its pixels
        return [{"features": part.numpy()} for part in features.split([len(features) * n // sum(sizes) for n in sizes])]
