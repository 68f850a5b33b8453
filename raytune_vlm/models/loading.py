"""Loads a transformers model and its processor."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.core_model_loading import Transpose
from transformers.pytorch_utils import Conv1D

from raytune_vlm.errors import UserError
from raytune_vlm.models.families import Family, Towers, family_of, roots
from raytune_vlm.models.processors import why_not_applied

if TYPE_CHECKING:
    from raytune_vlm.models.files import ModelFiles
    from raytune_vlm.models.settings import ModelSettings, Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _assembled(files: ModelFiles) -> Any:
    """Our own classes, for the one model whose published code no longer runs."""
    wanted = files.config.get("model_type") == "phi3_v"
    return importlib.import_module("raytune_vlm.models.phi3_vision") if wanted else None


def load_processor(files: ModelFiles, settings: ModelSettings) -> Any:
    """The processor of an image-text model, or the tokenizer of a text one."""
    has_images = bool(family_of(files.config).towers)
    loader = transformers.AutoProcessor if has_images else transformers.AutoTokenizer
    given = copy.deepcopy(settings.processor)  # transformers writes into `size`
    try:
        if ours := _assembled(files):
            return ours.Phi3VProcessor.from_pretrained(files.folder(weights=False), **given)
        processor = loader.from_pretrained(
            files.folder(weights=False), trust_remote_code=settings.trust_remote_code, **given
        )
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"model: cannot load the processor of {files.name}: {error}") from None
    if has_images and not getattr(processor, "image_token", None):
        raise UserError(f"model.name: the processor of {files.name} has no token that marks an image's place")
    if reason := why_not_applied(processor, settings.processor):
        raise UserError(f"model.processor: the processor of {files.name} {reason}")
    return processor


def _auto_class(files: ModelFiles) -> Any:
    has_images = family_of(files.config).towers
    return transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM


def load_skeleton(files: ModelFiles, settings: ModelSettings) -> Any:
    """The model's modules without weights, to check a recipe against."""
    trust = {"trust_remote_code": not _assembled(files) and settings.trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(files.folder(weights=False), **trust)
        with torch.device("meta"):
            return _auto_class(files).from_config(config, **trust)
    except ValueError as error:
        raise UserError(f"model: cannot build {files.name}: {str(error).splitlines()[0]}") from None


def _never_quantised(towers: Towers) -> list[str]:
    return ["lm_head", *(root for modules in towers.values() for root in roots(modules))]


def count_quantisable(skeleton: Any, family: Family) -> int:
    """The weights that `model.quantization` would quantise, in a model that has no adapters yet."""
    kept = tuple(f"{root}." for root in _never_quantised(family.towers_in(skeleton)))
    return sum(
        module.weight.numel()
        for name, module in skeleton.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and not f"{name}.".startswith(kept)
    )


def _import_parts(files: ModelFiles) -> None:
    """DeepSpeed undoes what decorators do to the `__init__` of a class that is first imported while it shards."""
    for part in files.config.values():
        kind = part.get("model_type") if isinstance(part, dict) else None
        if kind in transformers.CONFIG_MAPPING:
            transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[kind], None)


@contextmanager
def _by_whole_shapes() -> Iterator[None]:
    """transformers transposes stored experts unless they have the parameter's shape, which under ZeRO-3 is empty."""
    convert = Transpose.convert

    def by_whole_shape(*given: Any, model: Any, **options: Any) -> Any:
        def whole(name: str) -> Any:
            parameter = model.get_parameter(name)
            return SimpleNamespace(shape=getattr(parameter, "ds_shape", parameter.shape))

        return convert(*given, model=SimpleNamespace(get_parameter=whole), **options)

    Transpose.convert = by_whole_shape  # type: ignore[method-assign]
    try:
        yield
    finally:
        Transpose.convert = convert  # type: ignore[method-assign]


@_by_whole_shapes()
def load_model(files: ModelFiles, settings: ModelSettings, precision: Precision, device: torch.device) -> Any:
    """Quantised weights go straight to `device`. Others stay on the CPU, or are sharded as they load under ZeRO-3."""
    options: dict[str, Any] = {}
    _import_parts(files)
    if settings.quantization:
        family = family_of(files.config)
        towers = family.towers_in(load_skeleton(files, settings)) if family.generic else family.towers
        options["device_map"] = {"": device}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=settings.quantization == "nf4",
            load_in_8bit=settings.quantization == "int8",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=settings.double_quantization,
            bnb_4bit_compute_dtype=DTYPES[precision],
            llm_int8_skip_modules=_never_quantised(towers),
        )
    try:
        model = _auto_class(files).from_pretrained(
            files.folder(weights=True),
            dtype=DTYPES[precision],
            attn_implementation={"auto": None, "flash": "sdpa"}.get(settings.attention, settings.attention),
            weights_only=True,
            use_kernels=False,  # or it fetches code from the hub, and runs it
            trust_remote_code=not _assembled(files) and settings.trust_remote_code,
            **options,
        )
    except UnpicklingError:
        raise UserError(f"model.name: the weights of {files.name} hold more than tensors, and are not loaded") from None
    for module in model.modules():
        # Evaluating would otherwise repack 4-bit weights for good, into a rounded layout that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model
