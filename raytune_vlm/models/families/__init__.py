"""What differs between model families, a module for each. The processor and chat template know the rest."""

from collections.abc import Mapping
from typing import Any

from raytune_vlm.errors import UserError
from raytune_vlm.models.families import gemma3, generic, idefics, internvl, llava, onevision, phi3_v, qwen_vl
from raytune_vlm.models.families.base import Family, Towers, roots, text_config, token_count

__all__ = ["Family", "Towers", "family_of", "roots", "text_config", "token_count"]

_FAMILIES = {
    "idefics3": idefics.IDEFICS,
    "smolvlm": idefics.IDEFICS,
    "qwen2_vl": qwen_vl.QWEN2_VL,
    "qwen2_5_vl": qwen_vl.QWEN2_VL,
    "qwen3_vl": qwen_vl.QWEN3_VL,
    "qwen3_vl_moe": qwen_vl.QWEN3_VL,
    "qwen3_5": qwen_vl.QWEN2_VL,
    "qwen3_5_moe": qwen_vl.QWEN2_VL,
    "gemma3": gemma3.GEMMA3,
    "internvl": internvl.INTERNVL,
    "llava": llava.LLAVA,
    "llava_onevision": onevision.ONEVISION,
    "phi3_v": phi3_v.PHI3_V,
}


def family_of(config: Mapping[str, Any]) -> Family:
    kind, tower = config.get("model_type", ""), config.get("vision_config") or {}
    if kind in _FAMILIES and tower.get("model_type") != "pixtral":  # published as LLaVA, with images of any size
        return _FAMILIES[kind]
    if kind == "internvl_chat":
        raise UserError(
            "model.name: this InternVL is in its makers' own format, which has no processor. "
            "Name the one converted for transformers, which ends in -hf, such as OpenGVLab/InternVL3-2B-hf"
        )
    if "vision_config" not in config:
        return Family()
    if config.get("is_encoder_decoder"):
        raise UserError(f"model.name: '{kind}' is an encoder-decoder model, and a chat needs a causal one")
    return generic.GENERIC
