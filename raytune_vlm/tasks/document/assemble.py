"""Puts a Cream together: its tokenizers, its modules, and the choice of what trains."""

import math
from typing import Any

import torch

from raytune_vlm.errors import UserError
from raytune_vlm.models import loading, saving, tuning
from raytune_vlm.models.settings import LoraSettings, ModelSettings
from raytune_vlm.tasks.document.blueprint import MODULES, Blueprint
from raytune_vlm.tasks.document.modeling_cream import CreamConfig, CreamModel
from raytune_vlm.tasks.document.weights import starting_state


def select_lora(llm: Any, plan: Blueprint, lora: LoraSettings) -> tuning.Selection:
    return tuning.select(llm, {}, plan.llm_settings, lora) if lora.rank else tuning.Selection({}, {})


def check_llm(plan: Blueprint, lora: LoraSettings) -> None:
    assert plan.llm
    skeleton = loading.load_skeleton(plan.llm, plan.llm_settings)
    if plan.text_limit > (limit := getattr(skeleton.config, "max_position_embeddings", math.inf)):
        raise UserError(f"model.queries and model.max_text_tokens add up to more than model.llm's {limit} positions")
    if plan.config.get("llm_width") not in (None, 0, skeleton.get_input_embeddings().embedding_dim):
        raise UserError(f"model.llm: the saved Cream projects into a model of width {plan.config['llm_width']}")
    selection = select_lora(skeleton, plan, lora)
    if plan.adapter:
        tuning.apply(skeleton, selection, lora)
        saving.match_adapter(plan.adapter, skeleton, lora)


def skeleton(plan: Blueprint, eager: bool = False) -> CreamModel:
    config = CreamConfig(**plan.config, attn_implementation="eager" if eager else "sdpa")
    if plan.llm:
        config.llm_width = loading.load_skeleton(plan.llm, plan.llm_settings).get_input_embeddings().embedding_dim
    with torch.device("meta"):
        return CreamModel(config)


def choose_parts(cream: CreamModel, plan: Blueprint) -> dict[str, list[torch.nn.Parameter]]:
    """Freeze what does not train, and return the parameters of each part that does."""
    cream.requires_grad_(False)
    if "full" not in plan.parts.values():
        return {}
    settings = ModelSettings.model_construct(name="", parts=plan.parts | {"language": "frozen"})
    whole = LoraSettings(rank=0)
    return tuning.apply(cream, tuning.select(cream, MODULES, settings, whole), whole)


@torch.no_grad()
def assemble(plan: Blueprint, dtype: torch.dtype, eager: bool = False) -> CreamModel:
    model = skeleton(plan, eager)
    state = starting_state(plan, model, dtype)
    model.load_state_dict(state | {"head.weight": state["embeddings.weight"]}, assign=True)
    model.head.weight = model.embeddings.weight
    return model.eval()
