"""Writes trained weights in PEFT's or transformers' format, and reads an adapter back.

The weights come by name, whole, so the files do not depend on how training sharded them.
"""

import io
import os
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pickle import UnpicklingError
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load, save_file

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models import adapters
from raytune_vlm.models.files import ADAPTER_FILES, ModelFiles, record_base
from raytune_vlm.models.settings import LoraSettings
from raytune_vlm.models.tuning import Selection

_FILE = ADAPTER_FILES[0]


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


def _read_adapter(folder: str) -> dict[str, torch.Tensor]:
    safe, older = (storage.join(folder, file) for file in ADAPTER_FILES)
    if storage.exists(safe):
        return load(storage.read(safe))
    if not storage.exists(older):
        raise UserError(f"model.init_from: {folder} has no {_FILE}")
    try:
        return dict(torch.load(io.BytesIO(storage.read(older)), "cpu", weights_only=True))
    except UnpicklingError:
        raise UserError(f"model.init_from: {older} holds more than tensors, and is not loaded") from None


def _bare(key: str) -> str:
    """A name without the wrappers that transformers has moved between its releases."""
    return ".".join(part for part in key.split(".") if part not in ("model", "language_model", "vision_model"))


def _widened(key: str, tensor: torch.Tensor, rank: int) -> torch.Tensor:
    """The same update at a larger rank. As in a new adapter, the added rows of A are random and B's columns zero."""
    if ".lora_B." in key:
        return torch.nn.functional.pad(tensor, (0, rank - tensor.shape[1]))
    bound, random = tensor.shape[1] ** -0.5, torch.Generator().manual_seed(zlib.crc32(key.encode()))
    return torch.cat(
        [tensor, torch.empty(rank - len(tensor), tensor.shape[1]).uniform_(-bound, bound, generator=random)]
    )


def match_adapter(folder: str, model: Any, lora: LoraSettings) -> dict[str, torch.Tensor]:
    """A saved adapter's tensors under the model's own names, at the rank and scale of `lora`, with the same effect.

    Each must be one that trains, or it would be lost.
    """
    config, merge = adapters.read_config(folder), "or `export --merge` it and give the result as model.name"
    most = adapters.largest_rank(config)
    fused = config.get("target_parameters")  # these stack each expert's matrices, and so cannot be widened
    if most > lora.rank or (fused and config["r"] != lora.rank):
        raise UserError(f"model.init_from: the adapter has rank {most}; set lora.rank to that, {merge}")
    names, matched = _saved_names(model), {}
    bare = Counter(map(_bare, names))
    moved = {_bare(key): name for key, name in names.items() if bare[_bare(key)] == 1}
    for key, tensor in _read_adapter(folder).items():
        if not (name := names.get(key) or moved.get(_bare(key))):
            raise UserError(
                f"model.init_from: this recipe does not train the adapter's {key}; "
                f"choose it by lora.targets and model.parts, {merge}"
            )
        if found := re.fullmatch(r"base_model\.model\.(.+)\.lora_([AB])\.weight", key):
            rank, tensor = config["r"] if fused else tensor.shape[found[2] == "B"], tensor.float()
            if found[2] == "B":
                tensor = tensor * (adapters.scale(config, found[1], rank) / (lora.alpha / lora.rank))
            tensor = _widened(key, tensor, lora.rank) if rank < lora.rank else tensor
        parameter = model.get_parameter(name)
        if tensor.shape != getattr(parameter, "ds_shape", parameter.shape):
            raise UserError(
                f"model.init_from: the adapter's {key} has another shape than this model's; is it its base?"
            )
        matched[name] = tensor
    return matched


def stop_ids_in(folder: str) -> list[int]:
    """Those at which `generate` stops for the model in this folder."""
    files = (storage.read_json(os.path.join(folder, name)) for name in ("generation_config.json", "config.json"))
    config: dict[str, Any] = next((one for one in files if one is not None), {})
    own = config.get("eos_token_id", config.get("text_config", {}).get("eos_token_id"))
    return own if isinstance(own, list) else [] if own is None else [own]


def add_stop_ids(folder: str, ids: Sequence[int], base: str | None = None) -> None:
    """So that a saved model's `generate` stops at the end token that it was trained to write.

    An adapter has no such settings of its own, and gets those of its `base`.
    """
    config = storage.read_json(os.path.join(base or folder, "generation_config.json")) or {}
    config |= {"eos_token_id": list(dict.fromkeys([*stop_ids_in(base or folder), *ids]))}
    config.pop("_from_model_config", None)  # or transformers may take them from config.json again
    storage.write_json(os.path.join(folder, "generation_config.json"), config)
