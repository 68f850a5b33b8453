"""What a PEFT adapter's configuration means for a run that starts from it. Imports no torch."""

import math
import re
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.settings import LoraSettings

_OTHER_METHODS = (  # each computes something else than a scaled product of two matrices
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, change the base


def read_config(adapter: str) -> dict[str, Any]:
    """Raises UserError unless it is plain LoRA."""
    config: dict[str, Any] = storage.read_json(storage.join(adapter, "adapter_config.json"))
    odd = [key for key in _OTHER_METHODS if config.get(key)]
    odd += ["peft_type"] * (config.get("peft_type", "LORA") != "LORA")
    odd += ["init_lora_weights"] * (config.get("init_lora_weights") not in _PLAIN_STARTS)
    if odd:
        raise UserError(
            f"model.init_from: the adapter has {odd[0]}: {config[odd[0]]}, so it is not plain LoRA; "
            "merge it with PEFT's merge_and_unload, and give the result as model.name"
        )
    return config


def scale(config: dict[str, Any], module: str, rank: int) -> float:
    """What PEFT multiplies this module's update by."""
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(own, config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank))


def largest_rank(config: dict[str, Any]) -> int:
    return int(max([config["r"], *(config.get("rank_pattern") or {}).values()]))


def with_room_for(adapter: str | None, lora: LoraSettings) -> LoraSettings:
    """With the adapter's rank where that is larger, since a smaller one cannot hold it; alpha / rank stays."""
    if not (adapter and lora.rank) or (rank := largest_rank(read_config(adapter))) <= lora.rank:
        return lora
    return lora.model_copy(update={"rank": rank, "alpha": lora.alpha * rank / lora.rank})
