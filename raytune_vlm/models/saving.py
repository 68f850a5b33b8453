"""Writes trained weights in PEFT's or transformers' format, and reads an adapter back.

The weights come by name, whole, so the files do not depend on how training sharded them.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load, save_file

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.files import ModelFiles
from raytune_vlm.models.settings import LoraSettings
from raytune_vlm.models.tuning import Selection

_PREFIX = "base_model.model."
_FILE = "adapter_model.safetensors"


def adapter_key(name: str) -> str:
    return _PREFIX + name.replace(".lora_A.default.", ".lora_A.").replace(".lora_B.default.", ".lora_B.")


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
    first_name = {id(parameter): name for name, parameter in model.named_parameters()}
    tensors = {
        adapter_key(name): weights[first_name[id(parameter)]].clone()  # tied weights are written under both names
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.requires_grad
    }
    config.save_pretrained(folder)
    save_file(tensors, os.path.join(folder, _FILE), {"format": "pt"})


def match_adapter(folder: str, model: Any, lora: LoraSettings) -> dict[str, torch.Tensor]:
    """A saved adapter's tensors under the model's own names. Each must be one that trains, or it would be lost."""
    config = storage.read_json(storage.join(folder, "adapter_config.json"))
    advice = "repeat its lora and model.parts settings, or `export --merge` it and give the result as model.name"
    if (config["r"], config["lora_alpha"]) != (lora.rank, lora.alpha) or config.get("use_rslora"):
        raise UserError(f"model.init_from: the adapter has rank {config['r']}, alpha {config['lora_alpha']}; {advice}")
    first_name = {id(parameter): name for name, parameter in model.named_parameters()}
    trainable = {adapter_key(n): p for n, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    matched = {}
    for key, tensor in load(storage.read(storage.join(folder, _FILE))).items():
        if key not in trainable or tensor.shape != getattr(trainable[key], "ds_shape", trainable[key].shape):
            raise UserError(f"model.init_from: this recipe does not train the adapter's {key}; {advice}")
        matched[first_name[id(trainable[key])]] = tensor
    return matched
