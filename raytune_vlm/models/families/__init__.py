"""What differs between model families, a module for each. The processor and chat template know the rest."""

from collections.abc import Mapping
from typing import Any

from raytune_vlm.errors import UserError
from raytune_vlm.models.families import generic, idefics, llava, phi3_v, qwen_vl
from raytune_vlm.models.families.base import Family, Towers, roots, text_config, token_count

__all__ = ["Family", "Towers", "family_of", "roots", "text_config", "token_count", "why_not_packable"]

_FAMILIES = {
    "idefics3": idefics.IDEFICS,
    "smolvlm": idefics.IDEFICS,
    "qwen2_vl": qwen_vl.QWEN2_VL,
    "qwen2_5_vl": qwen_vl.QWEN2_VL,
    "qwen3_vl": qwen_vl.QWEN3_VL,
    "llava": llava.LLAVA,
    "phi3_v": phi3_v.PHI3_V,
}
# Decoders whose only mixing of tokens is causal attention, and whose logits are a linear map of their output.
_QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
_PACKABLE = ("llama", "mistral", "qwen2", "qwen3", "phi3", "phi3_v", *_QWEN_VL, *(f"{k}_text" for k in _QWEN_VL))


def family_of(config: Mapping[str, Any]) -> Family:
    kind, tower = config.get("model_type", ""), config.get("vision_config") or {}
    if kind in _FAMILIES and tower.get("model_type") != "pixtral":  # published as LLaVA, with images of any size
        return _FAMILIES[kind]
    if "vision_config" not in config:
        return Family()
    if config.get("is_encoder_decoder"):
        raise UserError(f"model.name: '{kind}' is an encoder-decoder model, and a chat needs a causal one")
    return generic.GENERIC


def why_not_packable(config: Mapping[str, Any], longest: int, remote_code: bool = True) -> str | None:
    """Why laying samples end to end could change this model's results, if it could."""
    text = text_config(config)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    kind = config.get("model_type")
    if "text_config" in config:  # LLaVA's leaves out its default
        kind = (config["text_config"] or {}).get("model_type", "llama")
    if family_of(config).generic:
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
