"""Qwen2-VL and its successors: an image's tokens form a grid, numbered along three rotary axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raytune_vlm.models.families.base import Family


class Qwen2VL(Family):
    grid_positions = True
    video_inputs = ("pixel_values_videos", "video_grid_thw")
    host_inputs = ("image_grid_thw",)

    def _features(self, model: Any, inputs: Mapping[str, Any]) -> Any:
        """With what follows from the grids made on the host, or each block would wait to read their sizes back."""
        from transformers import vision_utils

        from raytune_vlm.models.tensors import upload

        tower, pixels, grids = model.model.visual, inputs["pixel_values"], inputs["image_grid_thw"].cpu()
        merge, on_host = tower.spatial_merge_size, {}
        made = {"position_ids": vision_utils.get_vision_position_ids(grids, merge)}
        if hasattr(tower, "window_size"):  # Qwen2.5-VL
            windows = vision_utils.get_vision_window_index(grids, merge, tower.window_size, tower.patch_size)
            made["window_index"], on_host["cu_window_seqlens"] = windows
        if hasattr(tower, "num_grid_per_side"):  # Qwen3-VL and later
            how = tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
            taps = vision_utils.get_vision_interpolation_indices_and_weights(grids, *how)
            made["interp_indices"], made["interp_weights"] = taps
        given = {name: upload(tensor.numpy(), pixels.device) for name, tensor in made.items()} | on_host
        return model.model.get_image_features(pixels, grids, return_dict=True, **given)

    def grid(self, pixels: Mapping[str, Any], tokens: int) -> tuple[int, int]:
        _, height, width = (int(side) for side in pixels["image_grid_thw"][0])
        merge = round((height * width / tokens) ** 0.5)
        return height // merge, width // merge

    def video_mark(self, processor: Any) -> str:
        return f"<|vision_start|>{processor.video_token}<|vision_end|>"

    def frame_token(self, processor: Any) -> str:
        return processor.video_token

    def video_grid(self, made: Mapping[str, Any], tokens: int, config: Mapping[str, Any]) -> tuple[int, ...]:
        """Qwen2.5-VL spaces its grids by their time, and the others number them."""
        steps, gap = int(made["video_grid_thw"][0, 0]), 1.0
        if "second_per_grid_ts" in made:
            gap = config["vision_config"].get("tokens_per_second", 4) * made["second_per_grid_ts"][0].float().numpy()
        times = (np.arange(steps, dtype=np.float32) * gap).astype(int).tolist()
        return *self.grid({"image_grid_thw": made["video_grid_thw"]}, tokens // steps), *times

    def positions(self, tokens: np.ndarray, grids: Sequence[Sequence[int]]) -> np.ndarray:
        """An image's or a clip's tokens are one run, but Qwen3-VL writes the time before each of a clip's grids."""
        positions = np.repeat(super().positions(tokens, grids), 3, 0)
        for image, (rows, columns, *times) in enumerate(grids):
            for start, stop in np.flatnonzero(np.diff(tokens == -image - 1, prepend=False, append=False)).reshape(
                -1, 2
            ):
                own = np.indices(((stop - start) // (rows * columns), rows, columns)).reshape(3, -1)
                own[0] = np.array(times or [0])[own[0]]
                positions[:, start:stop] = positions[0, start] + own
                positions[:, stop:] -= stop - start - own.max() - 1
        return positions


class Qwen3VL(Qwen2VL):
    """It also feeds features of inner tower layers to its first layers. They are kept beside the final ones."""

    def encode(self, model: Any, inputs: Mapping[str, Any]) -> list[Any]:
        import torch

        features = self._features(model, inputs)
        return [torch.cat(one, -1) for one in zip(features.pooler_output, *features.deepstack_features, strict=True)]

    def feature_width(self, config: Mapping[str, Any]) -> int:
        return super().feature_width(config) * (1 + len(config["vision_config"].get("deepstack_visual_indexes", ())))

    def adapt(self, decoder: Any) -> None:
        """Let it take places as well as a mask, by which it could index only after waiting for the device."""
        by_mask = decoder._deepstack_process

        def add(hidden: Any, at: Any, rows: Any) -> Any:
            if at.ndim > 1:
                return by_mask(hidden, at, rows)
            return hidden.flatten(0, 1).index_add(0, at, rows).view_as(hidden)

        decoder._deepstack_process = add

    def decoder_inputs(self, ids: Any, image_at: Any, inner: Sequence[Any]) -> dict[str, Any]:
        return {"visual_pos_masks": image_at, "deepstack_visual_embeds": inner}


_MERGER, _INPUTS = "model.visual.merger", ("pixel_values", "image_grid_thw")
_MERGERS = (_MERGER, "model.visual.deepstack_merger_list")
QWEN2_VL = Qwen2VL("model.language_model", {"projector": _MERGER, "vision": "model.visual"}, _INPUTS)
QWEN3_VL = Qwen3VL("model.language_model", {"projector": _MERGERS, "vision": "model.visual"}, _INPUTS)
