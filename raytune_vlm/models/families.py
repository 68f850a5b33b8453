"""What differs between model families. The processor and chat template know the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytune_vlm.errors import UserError

# Decoders whose only mixing of tokens is plain causal attention, and whose logits are a linear map of their output.
_PACKABLE = ("llama", "mistral", "qwen2", "qwen3", "qwen2_vl", "qwen2_vl_text")


@dataclass(frozen=True)
class Family:
    decoder: str = "model"
    towers: Mapping[str, str] = field(default_factory=dict)  # the modules that are `vision` and `projector`
    pixel_axis: int = 0  # along which the processor's outputs for several images are joined
    pixel_inputs: tuple[str, ...] = ()
    grid_positions: bool = False  # three-axis rotary positions

    def grid(self, pixels: Mapping[str, Any], tokens: int) -> tuple[int, int]:
        """Rows and columns of an image's tokens."""
        if not self.grid_positions:
            return 1, tokens
        _, height, width = (int(side) for side in pixels["image_grid_thw"][0])
        merge = round((height * width / tokens) ** 0.5)
        return height // merge, width // merge

    def positions(self, tokens: np.ndarray, grids: Sequence[Sequence[int]]) -> np.ndarray:
        """[axes, tokens] rotary positions of one sample, in which image k's tokens are -(k + 1)."""
        flat = np.arange(len(tokens))[None]
        if not self.grid_positions:
            return flat
        positions = np.repeat(flat, 3, 0)
        for image, (rows, columns) in enumerate(grids):
            start = int(np.argmax(tokens == -image - 1))
            stop = start + rows * columns
            positions[:, start:stop] = positions[0, start] + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, stop:] -= rows * columns - max(rows, columns)
        return positions


_IDEFICS = Family(
    decoder="model.text_model",
    towers={"projector": "model.connector", "vision": "model.vision_model"},
    pixel_axis=1,
    pixel_inputs=("pixel_values", "pixel_attention_mask"),
)
_FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "qwen2_vl": Family(
        decoder="model.language_model",
        towers={"projector": "model.visual.merger", "vision": "model.visual"},
        pixel_inputs=("pixel_values", "image_grid_thw"),
        grid_positions=True,
    ),
}


def family_of(config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type", "")
    if kind not in _FAMILIES and ("vision_config" in config or "img_processor" in config):
        raise UserError(f"model.name: '{kind}' image-text models are not supported; {', '.join(_FAMILIES)} are")
    return _FAMILIES.get(kind, Family())


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**config, **(config.get("text_config") or {})}


def why_not_packable(config: Mapping[str, Any], longest: int) -> str | None:
    """Why laying samples end to end could change this model's results, if it could."""
    text = text_config(config)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    kind = (config.get("text_config") or {}).get("model_type", "llama") if "text_config" in config else None
    if (kind := kind or config.get("model_type")) not in _PACKABLE or "auto_map" in config:
        return f"they are not verified for '{kind}' decoders"
    if text.get("use_sliding_window", True) and (text.get("sliding_window") or longest) < longest:
        return "the model's sliding window is shorter than a sample may be"
    if rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"):
        return "the model's rotary scaling depends on the longest sample in a batch"
    return None
