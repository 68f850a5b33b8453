"""Qwen2-VL and its successors: an image's tokens form a grid, numbered along three rotary axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raytune_vlm.models.families.base import Family


class Qwen2VL(Family):
    grid_positions = True

    def grid(self, pixels: Mapping[str, Any], tokens: int) -> tuple[int, int]:
        _, height, width = (int(side) for side in pixels["image_grid_thw"][0])
        merge = round((height * width / tokens) ** 0.5)
        return height // merge, width // merge

    def positions(self, tokens: np.ndarray, grids: Sequence[Sequence[int]]) -> np.ndarray:
        positions = np.repeat(super().positions(tokens, grids), 3, 0)
        for image, (rows, columns) in enumerate(grids):
            start = int(np.argmax(tokens == -image - 1))
            stop = start + rows * columns
            positions[:, start:stop] = positions[0, start] + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, stop:] -= rows * columns - max(rows, columns)
        return positions


class Qwen3VL(Qwen2VL):
    """It also feeds features of inner tower layers to its first layers. They are kept beside the final ones."""

    def encode(self, model: Any, inputs: Mapping[str, Any]) -> list[Any]:
        import torch

        features = self._features(model, inputs)
        return [torch.cat(one, -1) for one in zip(features.pooler_output, *features.deepstack_features, strict=True)]

    def feature_width(self, config: Mapping[str, Any]) -> int:
        return super().feature_width(config) * (1 + len(config["vision_config"].get("deepstack_visual_indexes", ())))

    def decoder_inputs(self, ids: Any, image_at: Any, inner: Sequence[Any]) -> dict[str, Any]:
        places = ids.new_zeros(ids.numel()).bool().index_fill_(0, image_at, True)
        return {"visual_pos_masks": places.view_as(ids), "deepstack_visual_embeds": inner}


_MERGER, _INPUTS = "model.visual.merger", ("pixel_values", "image_grid_thw")
_MERGERS = (_MERGER, "model.visual.deepstack_merger_list")
QWEN2_VL = Qwen2VL("model.language_model", {"projector": _MERGER, "vision": "model.visual"}, _INPUTS)
QWEN3_VL = Qwen3VL("model.language_model", {"projector": _MERGERS, "vision": "model.visual"}, _INPUTS)
