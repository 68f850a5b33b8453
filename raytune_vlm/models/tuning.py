"""Decides which weights train, and how: frozen, through LoRA, or in full."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers.pytorch_utils import Conv1D

from raytune_vlm.errors import UserError
from raytune_vlm.models.families import Towers, roots

if TYPE_CHECKING:
    from raytune_vlm.models.settings import LoraSettings, Mode, ModelSettings


@dataclass(frozen=True)
class Selection:
    """Module names, by the part of the model they belong to."""

    lora: dict[str, list[str]]
    full: dict[str, list[str]]

    def config(self, lora: LoraSettings) -> LoraConfig:
        return LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=[name for names in self.lora.values() for name in names],
        )


def select(model: Any, towers: Towers, settings: ModelSettings, lora: LoraSettings) -> Selection:
    """`towers` names the module of each part other than `language` and `embeddings`; the first match wins."""
    modes: dict[str, Mode] = {"language": "lora" if lora.rank else "full"}
    modes |= {"embeddings": "frozen" if lora.rank else "full"} | dict.fromkeys(towers, "frozen")  # type: ignore[arg-type]
    for part, mode in settings.parts.items():
        if part not in modes:
            from raytune_vlm.settings import suggest

            raise UserError(f"model.parts: this model has no '{part}'; {suggest(part, modes)}")
        if mode == "lora" and (not lora.rank or part == "embeddings"):
            raise UserError(f"model.parts.{part}: LoRA needs lora.rank above 0, and never goes on the embeddings")
    modes |= settings.parts
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    owners: dict[str, dict[str, Any]] = {part: {} for part in modes}
    for name, module in model.named_modules():
        if next(module.parameters(recurse=False), None) is not None:
            inside = (part for part in towers for root in roots(towers[part]) if f"{name}.".startswith(f"{root}."))
            tower = next(inside, "language")
            owners["embeddings" if module in embeddings else tower][name] = module
    layers = {name: int(found[1]) for name in owners["language"] if (found := re.search(r"\.(\d+)\.", name))}
    if settings.freeze_layers > max(layers.values(), default=0) + 1:
        raise UserError(f"model.freeze_layers: the language model has only {max(layers.values()) + 1} layers")
    for name, layer in layers.items():
        if layer < settings.freeze_layers:
            del owners["language"][name]
    chosen = Selection(
        lora={part: _lora_targets(part, owners[part], lora) for part, mode in modes.items() if mode == "lora"},
        full={part: list(owners[part]) for part, mode in modes.items() if mode == "full"},
    )
    names = [name for targets in chosen.lora.values() for name in targets]
    for target in lora.targets or ():
        if not any(_named(name, target) for name in names):
            raise UserError(f"lora.targets: '{target}' names none of the linears that may get LoRA")
    if lora.rank and not names:
        raise UserError("no part of the model gets LoRA; set lora.rank to 0 to train parts in full only")
    if not names and not chosen.full:
        raise UserError("model.parts: every part is frozen, so there is nothing to train")
    return chosen


def _named(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _lora_targets(part: str, modules: Mapping[str, Any], lora: LoraSettings) -> list[str]:
    linears = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)]
    names = [
        name
        for name in linears
        if (lora.targets is None or any(_named(name, target) for target in lora.targets))
        and (lora.regex is None or re.fullmatch(lora.regex, name))
        and not any(text in name for text in lora.exclude)
    ]
    if not names:
        kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears)) or "none"
        raise UserError(f"lora: no linear of the part '{part}' is chosen; those it has to train are: {kinds}")
    return names[-lora.last :] if lora.last and part == "language" else names


def apply(model: Any, selection: Selection, lora: LoraSettings) -> dict[str, list[torch.nn.Parameter]]:
    """Add the adapters, freeze the rest, and return each part's trainable parameters."""
    model.requires_grad_(False)
    if selection.lora:
        inject_adapter_in_model(selection.config(lora), model)
    parts = {}
    for part, names in selection.lora.items():
        parts[part] = [p for name in names for p in model.get_submodule(name).parameters() if p.requires_grad]
    for part, names in selection.full.items():
        parts[part] = [p.requires_grad_() for name in names for p in model.get_submodule(name).parameters(False)]
    return parts
