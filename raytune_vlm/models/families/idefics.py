"""Idefics3 and SmolVLM: an image is a row of tiles, and the tower encodes each tile apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from raytune_vlm.models.families.base import Family


class Idefics(Family):
    pixel_axis = 1
    video_inputs = ("pixel_values", "pixel_attention_mask")  # a frame is a tile

    def token_counts(self, pieces: Sequence[Any], pixels: Sequence[Mapping[str, Any]]) -> list[int]:
        tiles = [image["pixel_values"].shape[1] for image in pixels]
        return [sum(map(len, pieces)) * count // sum(tiles) for count in tiles]


_TOWERS = {"projector": "model.connector", "vision": "model.vision_model"}
IDEFICS = Idefics("model.text_model", _TOWERS, ("pixel_values", "pixel_attention_mask"))
