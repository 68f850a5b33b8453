"""What differs between model families. The processor and chat template know the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raytune_vlm.errors import UserError

Towers = Mapping[str, str | tuple[str, ...]]  # the module, or modules, of `vision` and of `projector`

# Decoders whose only mixing of tokens is plain causal attention, and whose logits are a linear map of their output.
_QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
_PACKABLE = ("llama", "mistral", "qwen2", "qwen3", "phi3", "phi3_v", *_QWEN_VL, *(f"{k}_text" for k in _QWEN_VL))


@dataclass(frozen=True)
class Family:
    decoder: str = "model"
    towers: Towers = field(default_factory=dict)
    pixel_axis: int = 0  # along which the processor's outputs for several images are joined
    pixel_inputs: tuple[str, ...] = ()
    grid_positions: bool = False  # three-axis rotary positions
    bare_template: bool = False  # its template may leave out the start token, and the end of each answer

    @property
    def opaque(self) -> bool:
        """Whether only the model's own forward pass knows how images go in."""
        return bool(self.towers) and not self.pixel_inputs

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

    def towers_in(self, model: Any) -> Towers:
        """Where a family does not name them, the projector is whatever stands beside the tower and the decoder."""
        if all(self.towers.values()):
            return self.towers
        names = {module: name for name, module in model.named_modules()}
        vision, decoder = names[model.get_encoder("image")], names[model.get_decoder()]
        if not vision or not decoder or f"{vision}.".startswith(f"{decoder}."):
            raise UserError("model.name: transformers cannot tell this model's vision tower from its language model")
        beside = [names[child] for child in model.base_model.children() if child is not model.get_output_embeddings()]
        taken = tuple(f"{root}." for root in (vision, decoder))
        others = tuple(name for name in beside if not any(root.startswith(f"{name}.") for root in taken))
        return {"vision": vision, **({"projector": others} if others else {})}


def roots(modules: str | tuple[str, ...]) -> tuple[str, ...]:
    return (modules,) if isinstance(modules, str) else modules


OPAQUE = Family(towers={"projector": (), "vision": ()}, bare_template=True)
_IDEFICS = Family(
    decoder="model.text_model",
    towers={"projector": "model.connector", "vision": "model.vision_model"},
    pixel_axis=1,
    pixel_inputs=("pixel_values", "pixel_attention_mask"),
)
_QWEN = Family(
    decoder="model.language_model",
    towers={"projector": "model.visual.merger", "vision": "model.visual"},
    pixel_inputs=("pixel_values", "image_grid_thw"),
    grid_positions=True,
)
_FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": replace(
        _QWEN,
        towers={"projector": ("model.visual.merger", "model.visual.deepstack_merger_list"), "vision": "model.visual"},
    ),
    "llava": Family(
        decoder="model.language_model",
        towers={"projector": "model.multi_modal_projector", "vision": "model.vision_tower"},
        pixel_inputs=("pixel_values",),
        bare_template=True,
    ),
    "phi3_v": Family(
        towers={
            "projector": "model.vision_embed_tokens.img_projection",
            "vision": "model.vision_embed_tokens.img_processor",
        },
        pixel_inputs=("pixel_values", "image_sizes"),
        bare_template=True,
    ),
}


def family_of(config: Mapping[str, Any]) -> Family:
    kind, tower = config.get("model_type", ""), config.get("vision_config") or {}
    if kind in _FAMILIES and tower.get("model_type") != "pixtral":  # published as LLaVA, with images of any size
        return _FAMILIES[kind]
    if "vision_config" not in config:
        return Family()
    if config.get("is_encoder_decoder"):
        raise UserError(f"model.name: '{kind}' is an encoder-decoder model, and a chat needs a causal one")
    return OPAQUE


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**config, **(config.get("text_config") or {})}


def feature_width(config: Mapping[str, Any]) -> int:
    """Numbers kept for each image token. Qwen3-VL also feeds features of inner tower layers to its first layers."""
    inner = (config.get("vision_config") or {}).get("deepstack_visual_indexes", ())
    return text_config(config).get("hidden_size", 4096) * (1 + len(inner))


def why_not_packable(config: Mapping[str, Any], longest: int, remote_code: bool = True) -> str | None:
    """Why laying samples end to end could change this model's results, if it could."""
    text = text_config(config)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    kind = config.get("model_type")
    if "text_config" in config:  # LLaVA's leaves out its default
        kind = (config["text_config"] or {}).get("model_type", "llama")
    if family_of(config).opaque:
        return f"they are not verified for '{config.get('model_type')}' models"
    if kind not in _PACKABLE:
        return f"they are not verified for '{kind}' decoders"
    if remote_code and "auto_map" in config and kind != "phi3_v":
        return "the model brings its own code"
    if text.get("use_sliding_window", True) and (text.get("sliding_window") or longest) < longest:
        return "the model's sliding window is shorter than a sample may be"
    scaling, switch = rope.get("rope_type", rope.get("type")), text.get("original_max_position_embeddings", 0)
    if scaling in ("longrope", "su") and longest > switch:
        return f"the model's rotary scaling changes at {switch} tokens, and a sample may be longer"
    if scaling == "dynamic":
        return "the model's rotary scaling depends on the longest sample in a batch"
    return None
