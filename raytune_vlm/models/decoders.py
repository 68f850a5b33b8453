"""Which decoders give the same results when samples are laid end to end."""

from collections.abc import Mapping
from typing import Any

from raytune_vlm.models.families import family_of, text_config

# Decoders that mix tokens only by causal attention, within a window or not, or by the layers of recurrence.py.
_QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
_FIRST_DECODERS = ("llama", "mistral", "qwen2", "qwen3", "phi3", "phi3_v", *_QWEN_VL)
_PACKABLE = (*_FIRST_DECODERS, "qwen3_moe", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3")
_FIRST_FAMILIES = ("idefics3", "smolvlm", "llava", "phi3_v", *_QWEN_VL)


def _decoder_type(config: Mapping[str, Any]) -> str:
    kind = config.get("model_type", "")
    if "text_config" in config:  # which may leave out its family's default
        usual = {"llava_onevision": "qwen2", "internvl": "qwen2"}.get(kind, kind if kind in _PACKABLE else "llama")
        kind = (config["text_config"] or {}).get("model_type", usual)
    return kind.removesuffix("_text")


def why_not_packable(config: Mapping[str, Any], longest: int, remote_code: bool = True) -> str | None:
    """Why laying samples end to end could change this model's results, if it could."""
    text, kind = text_config(config), _decoder_type(config)
    if family_of(config).generic:
        return f"they are not verified for '{config.get('model_type')}' models"
    if kind not in _PACKABLE:
        return f"they are not verified for '{kind}' decoders"
    if remote_code and "auto_map" in config and kind != "phi3_v":
        return "the model brings its own code"
    if text.get("use_bidirectional_attention"):
        return "the model's attention is not causal"
    return why_alone(config, longest)


def _rotary_scalings(text: Mapping[str, Any]) -> set[str | None]:
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    ropes = [rope, *(one for one in rope.values() if isinstance(one, dict))]  # Gemma 3 has one for each type of layer
    return {one.get("rope_type", one.get("type")) for one in ropes}


def why_alone(config: Mapping[str, Any], longest: int) -> str | None:
    """Why even a padded batch could change a sample's result: it would get the rotary factors of the longest one."""
    text = text_config(config)
    first = text.get("original_max_position_embeddings", 0)
    switches = {"longrope": first, "su": first, "dynamic": text.get("max_position_embeddings", 0)}
    switch = min(switches.get(scaling or "", longest) for scaling in _rotary_scalings(text))
    return (
        f"the model's rotary scaling changes at {switch} tokens, and a sample may be longer"
        if switch < longest
        else None
    )


def first_release_knew(config: Mapping[str, Any]) -> bool:
    """Whether this image-text model's type was one of its families."""
    return config["model_type"] in _FIRST_FAMILIES


def left_generic_path(config: Mapping[str, Any], longest: int) -> bool:
    """Of a packable image-text model: whether the first release's runs of it took the generic path."""
    text = text_config(config)
    windowed = text.get("use_sliding_window", True) and (text.get("sliding_window") or longest) < longest
    known = first_release_knew(config) and _decoder_type(config) in _FIRST_DECODERS
    return not known or windowed or "dynamic" in _rotary_scalings(text)
