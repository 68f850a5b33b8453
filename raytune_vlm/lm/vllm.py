"""Holds an export's files to what vLLM 0.36's loader requires. It reads their headers, and does not run vLLM."""

import os
from collections.abc import Iterator
from glob import escape, glob

from safetensors import safe_open

from raytune_vlm import storage
from raytune_vlm.lm.spec import ModelSpec
from raytune_vlm.models.adapters import largest_rank
from raytune_vlm.models.families import roots
from raytune_vlm.models.saving import stop_ids_in

_RANKS = (16, 32, 64, 128, 256, 320, 512)  # for --max-lora-rank, from its default up
_MERGE = "export it with --merge"


def _tensors(folder: str, stem: str) -> set[str]:
    files = glob(os.path.join(escape(folder), f"{stem}*.safetensors"))
    return {name for file in files for name in safe_open(file, "np").keys()}  # noqa: SIM118


def _of_adapter(spec: ModelSpec, folder: str) -> Iterator[str]:
    config, names = storage.read_json(os.path.join(folder, "adapter_config.json")), _tensors(folder, "adapter_model")
    if config.get("modules_to_save") or any(".lora_" not in name for name in names):
        yield f"vLLM refuses this adapter, which holds parts that were trained in full; {_MERGE}."
        return
    if config.get("target_parameters"):
        yield f"vLLM may refuse this adapter, whose LoRA is on fused experts or routers; {_MERGE}."
    if (rank := largest_rank(config)) > _RANKS[-1]:
        yield f"vLLM refuses an adapter of rank {rank}; {_MERGE}."
    elif rank > _RANKS[0]:
        yield f"vLLM needs --max-lora-rank {next(one for one in _RANKS if one >= rank)} for this adapter."
    towers = spec.family.towers_in(spec.skeleton()[0]) if spec.family.towers else {}
    inside = tuple(f"base_model.model.{root}." for modules in towers.values() for root in roots(modules))
    if any(name.startswith(inside) for name in names):
        yield f"vLLM ignores LoRA on the tower and projector; pass --enable-tower-connector-lora, or {_MERGE}."
    if spec.model.quantization:
        yield f"It was trained over {spec.model.quantization} weights; for the same answers in vLLM, {_MERGE}."
    if missing := sorted(set(spec.tokeniser.stop_ids) - _stops_of_base(spec)):
        yield f"vLLM stops at the base's end tokens; give each request stop_token_ids={missing}, or {_MERGE}."
    yield "vLLM takes the base's chat template unless given this folder's, with --chat-template chat_template.jinja."


def _stops_of_base(spec: ModelSpec) -> set[int]:
    return {*stop_ids_in(spec.files.folder(weights=False)), spec.tokeniser.tokenizer.eos_token_id}


def _of_model(spec: ModelSpec, folder: str) -> Iterator[str]:
    config, names = storage.read_json(os.path.join(folder, "config.json")), _tensors(folder, "model")
    if not config.get("architectures") or config["architectures"] != spec.files.config.get("architectures"):
        yield f"vLLM may not know this model: its `architectures`, {config.get('architectures')}, are not the base's."
    needed: list[tuple[str, ...]] = [("tokenizer_config.json",), ("chat_template.jinja",)]
    needed += [("processor_config.json", "preprocessor_config.json")] * bool(spec.family.towers)
    for files in needed:
        if not any(os.path.exists(os.path.join(folder, file)) for file in files):
            yield f"vLLM needs {files[0]}, which this model's processor does not write."
    base = _tensors(spec.files.folder(weights=True), "model")  # none, where the base has pytorch_model.bin
    tied = config.get("tie_word_embeddings") or config.get("text_config", {}).get("tie_word_embeddings")
    odd = names ^ base if base else {name for name in names if ".lora_" in name or ".base_layer." in name}
    if odd := {name for name in odd if not name.endswith(("inv_freq", *["lm_head.weight"] * bool(tied)))}:
        yield f"vLLM may refuse this model: {len(odd)} tensor(s) are in it or the base alone, such as {min(odd)}."


def notes(spec: ModelSpec, folder: str) -> list[str]:
    """What stands between the export in this local folder and vLLM."""
    is_adapter = os.path.exists(os.path.join(folder, "adapter_config.json"))
    return list((_of_adapter if is_adapter else _of_model)(spec, folder))
