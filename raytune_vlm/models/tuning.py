"""Decides which weights train, and how: frozen, through LoRA, or in full."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import peft.tuners.lora.model
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils.checkpoint import checkpoint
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
    routed: tuple[str, ...] = ()  # the weights of experts and routers that get LoRA, which are in no linear

    def config(self, lora: LoraSettings) -> LoraConfig:
        return LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=[name for names in self.lora.values() for name in names],
            target_parameters=list(self.routed) or None,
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
        if first := next(module.named_parameters(name, recurse=False), None):
            inside = ((part, root) for part in towers for root in roots(towers[part]) if _within(first[0], root))
            tower, root = next(inside, ("language", None))
            if not (lora.rank and root == first[0]):  # an adapter cannot hold a lone parameter of a larger module
                owners["embeddings" if module in embeddings else tower][name] = module
    layers = {name: int(found[1]) for name in owners["language"] if (found := re.search(r"\.(\d+)\.", name))}
    if settings.freeze_layers > max(layers.values(), default=0) + 1:
        raise UserError(f"model.freeze_layers: the language model has only {max(layers.values()) + 1} layers")
    for name, layer in layers.items():
        if layer < settings.freeze_layers:
            del owners["language"][name]
    routed = _routed_weights(owners["language"])
    adapted = {part: _lora_targets(part, owners[part], lora) for part, mode in modes.items() if mode == "lora"}
    names = [name for targets in adapted.values() for name in targets]
    chosen = Selection(
        lora={part: [name for name in targets if name not in routed] for part, targets in adapted.items()},
        full={part: list(owners[part]) for part, mode in modes.items() if mode == "full"},
        routed=tuple(name for name in names if name in routed),
    )
    for target in lora.targets or ():
        if not any((_names_routed if name in routed else _named)(name, target) for name in names):
            hint = "; this model's experts are fused, and `experts` names them" * bool(routed)
            raise UserError(f"lora.targets: '{target}' names none of the linears that may get LoRA{hint}")
    if chosen.routed and lora.dropout:
        raise UserError("lora.dropout must be 0 with LoRA on experts or routers: PEFT adds it to their weights")
    if lora.rank and not names:
        raise UserError("no part of the model gets LoRA; set lora.rank to 0 to train parts in full only")
    if not names and not chosen.full:
        raise UserError("model.parts: every part is frozen, so there is nothing to train")
    return chosen


def _named(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _within(name: str, root: str) -> bool:
    return f"{name}.".startswith(f"{root}.")


def _routed_weights(modules: Mapping[str, Any]) -> list[str]:
    """Those of routers, and of experts that are fused into one module."""
    return [
        weight
        for name, module in modules.items()
        if hasattr(module, "num_experts") and not isinstance(module, torch.nn.Linear)
        for weight, parameter in module.named_parameters(name, recurse=False)
        if len(getattr(parameter, "ds_shape", parameter.shape)) > 1 and not weight.endswith("bias")
    ]


def _names_routed(weight: str, target: str) -> bool:
    """As `experts` or `experts.down_proj`. A bare `down_proj` means linears."""
    return _named(weight.rpartition(".")[0], target) or ("." in target and _named(weight, target))


def _lora_targets(part: str, modules: Mapping[str, Any], lora: LoraSettings) -> list[str]:
    linears = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)]
    names = [
        name
        for name in linears
        if (lora.targets is None or any(_named(name, target) for target in lora.targets))
        and (lora.regex is None or re.fullmatch(lora.regex, name))
    ]
    routed = _routed_weights(modules) if part == "language" else []
    names += [name for name in routed if any(_names_routed(name, target) for target in lora.targets or ())]
    order = {name: at for at, name in enumerate(modules)}
    names.sort(key=lambda name: order[name if name in order else name.rpartition(".")[0]])
    if not (names := [name for name in names if not any(text in name for text in lora.exclude)]):
        offered = [name.split(".")[-1] for name in linears] + [name.split(".")[-2] for name in routed]
        kinds = ", ".join(dict.fromkeys(offered)) or "none"
        raise UserError(f"lora: no linear of the part '{part}' is chosen; those it has to train are: {kinds}")
    return names[-lora.last :] if lora.last and part == "language" else names


@contextmanager
def _without_bitsandbytes() -> Iterator[None]:
    """PEFT would import it, which takes a second, to see whether a linear is one of its own. Unimported, none is."""
    names = () if "bitsandbytes" in sys.modules else ("is_bnb_available", "is_bnb_4bit_available")
    usual = {name: getattr(peft.tuners.lora.model, name) for name in names}
    vars(peft.tuners.lora.model).update(dict.fromkeys(names, lambda: False))
    try:
        yield
    finally:
        vars(peft.tuners.lora.model).update(usual)


@_without_bitsandbytes()
def apply(model: Any, selection: Selection, lora: LoraSettings) -> dict[str, list[torch.nn.Parameter]]:
    """Add the adapters, freeze the rest, and return each part's trainable parameters."""
    model.requires_grad_(False)
    if selection.lora:
        inject_adapter_in_model(selection.config(lora), model)
    parts = {}
    for part, names in selection.lora.items():
        parts[part] = [p for name in names for p in model.get_submodule(name).parameters() if p.requires_grad]
    for name in dict.fromkeys(weight.rpartition(".")[0] for weight in selection.routed):
        wrapper = model.get_submodule(name)
        parts["language"] += [p for p in wrapper.parameters() if p.requires_grad]
        # PEFT adds the update to a copy of all the experts' weights, which must not be kept until the backward pass.
        wrapper.forward = functools.partial(checkpoint, wrapper.forward, use_reentrant=False)
        wrapper._z3_leaf = True  # and it reads weights without calling their modules, so ZeRO-3 gathers them here
    for part, names in selection.full.items():
        parts[part] = [p.requires_grad_() for name in names for p in model.get_submodule(name).parameters(False)]
    return parts
