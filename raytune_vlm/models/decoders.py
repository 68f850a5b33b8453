"""Which decoders give the same results when samples are laid end to end."""

from collections.abc import Mapping
from typing import Any

from raytune_vlm.models.families import family_of, text_config

# Decoders whose only mixing of tokens is causal attention, and whose logits are a linear map of their output.
_QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
_PACKABLE = ("llama", "mistral", "qwen2", "qwen3", "phi3", "phi3_v", *_QWEN_VL, *(f"{k}_text" for k in _QWEN_VL))
_PACKABLE += ("qwen3_moe",)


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
