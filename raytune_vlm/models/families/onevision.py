"""LLaVA-OneVision: a sample's only image is a thumbnail and a grid of crops, and one of several is a padded square.

Each line of the grid, and each square, ends with a learned newline feature.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raytune_vlm.models.families.base import Family, Towers, roots
from raytune_vlm.models.families.llava import LLAVA


class OneVision(Family):
    lone_images_differ = True
    host_inputs = ("image_sizes", "crops")

    def towers_in(self, model: Any) -> Towers:
        return {**self.towers, "projector": (*roots(self.towers["projector"]), "model.image_newline")}

    def join(self, pixels: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Without the processor's padding to one number of crops."""
        return {
            "pixel_values": np.concatenate([one["pixel_values"][0] for one in pixels]),
            "image_sizes": np.concatenate([one["image_sizes"] for one in pixels]),
            "crops": np.array([one["pixel_values"].shape[1] for one in pixels]),
        }

    def encode(self, model: Any, inputs: Mapping[str, Any]) -> list[Any]:
        """As a call of the module that holds the newline, since only then does ZeRO-3 gather it."""
        model.model.forward = functools.partial(_encode, model.model)
        try:
            crops = inputs["crops"].tolist() if "crops" in inputs else [inputs["pixel_values"].shape[1]]
            features, lengths = model.model(
                inputs["pixel_values"].flatten(0, -4), inputs["image_sizes"].tolist(), crops
            )
            return list(features.split(lengths))
        finally:
            del model.model.forward


def _encode(model: Any, pixels: Any, sizes: list[list[int]], crops: list[int]) -> tuple[Any, list[int]]:
    """Both forms in one pass of the tower: every crop is encoded as one image of a pair, and then laid out."""
    import torch

    squares = model.get_image_features(pixels, [None] * len(pixels), batch_num_images=[2] * len(pixels)).pooler_output
    without_newlines = torch.stack(squares)[:, :-1].split(crops)
    images, _ = model.pack_image_features(
        without_newlines, sizes, model.image_newline, model.config.vision_aspect_ratio
    )
    return torch.cat(images), [len(one) for one in images]  # under ZeRO-3, every rank must return as many tensors


ONEVISION = OneVision(LLAVA.decoder, LLAVA.towers, ("pixel_values", "image_sizes"), bare_template=True)
