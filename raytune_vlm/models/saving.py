"""Writes trained weights in PEFT's or transformers' format, and reads an adapter back.

The weights come by name, whole, so the files do not depend on how training sharded them.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load, save_file

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.files import ModelFiles, record_base
from raytune_vlm.models.settings import LoraSettings
from raytune_vlm.models.tuning import Selection

_FILE = "adapter_model.safetensors"


def _saved_names(model: Any) -> dict[str, str]:
    """Each key that the active adapter is saved under, and its parameter's name. Tied weights have a key each."""
    first_name = {id(parameter): name for name, parameter in model.named_parameters()}
    trainable = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    (active,) = next(layer for layer in model.modules() if isinstance(layer, LoraLayer)).active_adapters
    own = get_peft_model_state_dict(model, trainable, active, save_embedding_layers=False)
    in_full = {name: parameter for name, parameter in trainable.items() if ".lora_" not in name}
    return {f"base_model.model.{key}": first_name[id(parameter)] for key, parameter in (own | in_full).items()}


def write_adapter(
    folder: str,
    model: Any,
    weights: Mapping[str, torch.Tensor],
    selection: Selection,
    lora: LoraSettings,
    files: ModelFiles,
) -> None:
    config = selection.config(lora)
    config.base_model_name_or_path, config.revision, config.inference_mode = files.name, files.commit, True
    whole = [name for names in selection.full.values() for name in names]
    config.modules_to_save = [n for n in whole if not n.startswith(tuple(f"{outer}." for outer in whole))] or None
    tensors = {key: weights[name].clone() for key, name in _saved_names(model).items()}
    config.save_pretrained(folder)
    save_file(tensors, os.path.join(folder, _FILE), {"format": "pt"})
    record_base(folder, files)


def match_adapter(folder: str, model: Any, lora: LoraSettings) -> dict[str, torch.Tensor]:
    """A saved adapter's tensors under the model's own names. Each must be one that trains, or it would be lost."""
    config = storage.read_json(storage.join(folder, "adapter_config.json"))
    advice = "repeat its lora and model.parts settings, or `export --merge` it and give the result as model.name"
    if (config["r"], config["lora_alpha"]) != (lora.rank, lora.alpha) or config.get("use_rslora"):
        raise UserError(f"model.init_from: the adapter has rank {config['r']}, alpha {config['lora_alpha']}; {advice}")
    names, matched = _saved_names(model), {}
    for key, tensor in load(storage.read(storage.join(folder, _FILE))).items():
        parameter: Any = model.get_parameter(names[key]) if key in names else None
        if parameter is None or tensor.shape != getattr(parameter, "ds_shape", parameter.shape):
            raise UserError(f"model.init_from: this recipe does not train the adapter's {key}; {advice}")
        matched[names[key]] = tensor
    return matched


def add_stop_ids(folder: str, ids: Sequence[int]) -> None:
    """So that a saved model's `generate` stops at the end token that it was trained to write."""
    if (config := storage.read_json(file := os.path.join(folder, "generation_config.json"))) is not None:
        own = config.get("eos_token_id")
        own = own if isinstance(own, list) else [] if own is None else [own]
        storage.write_json(file, config | {"eos_token_id": list(dict.fromkeys([*own, *ids]))})
