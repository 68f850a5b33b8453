"""What a mixture of experts asks of a recipe, read from its configuration."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raytune_vlm.models.families import text_config

if TYPE_CHECKING:
    from raytune_vlm.models.settings import LoraSettings, ModelSettings

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def balance_coefficient(config: Mapping[str, Any]) -> float:
    """Of the routers' auxiliary loss, or 0. As in transformers, `output_router_logits` is what asks for it."""
    text = text_config(config)
    return text.get("router_aux_loss_coef", 0.001) if text.get("output_router_logits") else 0


def notes(config: Mapping[str, Any], model: ModelSettings, lora: LoraSettings, packed: bool) -> list[str]:
    """Where a recipe does less to the experts than its reader may think."""
    text, found = text_config(config), []
    fused = any(text.get(key) for key in _COUNTS) and not (model.trust_remote_code and "auto_map" in config)
    adapted = model.parts.get("language", "lora" if lora.rank else "full") == "lora"
    if fused and adapted and not any("experts" in target.split(".") for target in lora.targets or ()):
        found.append("The routed experts stay frozen; to give them LoRA, add `experts` to lora.targets.")
    if fused and model.quantization:
        found.append("model.quantization leaves the routed experts, which are most of the weights, unquantised.")
    if balance_coefficient(config) and not packed:
        found.append("The model's configuration asks for the routers' auxiliary loss, which the generic path omits.")
    return found
