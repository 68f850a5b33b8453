"""Settles how the engine runs, from the recipe, a user's DeepSpeed JSON and the hardware. Imports no DeepSpeed."""

import json
from dataclasses import dataclass
from typing import Any

from raytune_vlm.errors import UserError
from raytune_vlm.models.settings import Device, FastSettings, ModelSettings, Precision
from raytune_vlm.settings import assign, flatten
from raytune_vlm.training.settings import ScaleSettings, TrainSettings

_BUCKET = 20_000_000  # DeepSpeed's own default takes 2 GB however little trains
_PLANNED = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@dataclass(frozen=True)
class Layout:
    device: Device
    precision: Precision
    zero: int
    config: dict[str, Any]  # DeepSpeed's


def _unquoted(value: Any) -> Any:
    """A number or a Boolean that was written as text. DeepSpeed would take "false" for true."""
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        return value


def _given(config: dict[str, Any] | None) -> dict[str, Any]:
    return {key: _unquoted(value) for key, value in flatten(config or {}) if str(value).strip().lower() != "auto"}


def implied_settings(config: dict[str, Any] | None) -> dict[str, Any]:
    """The recipe keys that a DeepSpeed file fixes. Batch sizes are not among them: the plan decides those."""
    given, implied = _given(config), {}
    for key, value in given.items():
        if key.startswith(("optimizer.params.", "scheduler.params.")):
            raise UserError(f'scale.deepspeed: make {key} "auto"; the recipe\'s `train` section sets it')
        if key == "optimizer.type" and str(value).lower() not in ("adam", "adamw"):
            raise UserError(f"scale.deepspeed: the optimizer '{value}' is not offered; see train.optimizer")
        if key.endswith(".device") and value not in ("cpu", "none"):
            raise UserError(f"scale.deepspeed: {key} must be cpu or none")
    for theirs, ours in (("zero_optimization.stage", "scale.zero"), ("gradient_clipping", "train.max_grad_norm")):
        if theirs in given:
            implied[ours] = given[theirs]
    for theirs, ours in (("offload_optimizer", "offload_optimizer"), ("offload_param", "offload_parameters")):
        if device := given.get(f"zero_optimization.{theirs}.device"):
            implied[f"scale.{ours}"] = device == "cpu"
    if given.get("zero_optimization.cpu_offload"):
        implied["scale.offload_optimizer"] = True
    if given.get("fp16.enabled") is False and given.get("bf16.enabled") is False:
        implied["train.precision"] = "fp32"
    for precision in ("fp16", "bf16"):
        if given.get(f"{precision}.enabled"):
            implied["train.precision"] = precision
    return implied


def settle(
    train: TrainSettings, scale: ScaleSettings, model: ModelSettings, fast: FastSettings, device: Device, has_bf16: bool
) -> Layout:
    automatic: Precision = "fp32" if device == "cpu" else "bf16" if has_bf16 else "fp16"
    precision = automatic if train.precision == "auto" else train.precision
    eight_bit = train.optimizer == "adamw_8bit"
    unsharded = eight_bit or (scale.most == 1 and device == "cpu" and not scale.offload_optimizer)
    zero = scale.zero if scale.zero is not None else 3 if scale.offload_parameters else 0 if unsharded else 2
    adam_on_gpu = train.optimizer == "cpu_adam" and device == "gpu" and not scale.offload_optimizer
    half_on_gpu = device != "cpu" and precision != "fp32"
    refusals = {
        "scale.offload_parameters needs scale.zero 3": scale.offload_parameters and zero != 3,
        "scale.offload_optimizer needs scale.zero 1, 2 or 3": scale.offload_optimizer and zero == 0,
        "model.quantization cannot go with ZeRO-3, which cannot shard quantised weights": model.quantization
        and zero == 3,
        "train.optimizer adamw_8bit needs scale.zero 0: quantised state cannot move between shards": eight_bit and zero,
        "train.optimizer cpu_adam on a GPU needs scale.offload_optimizer": adam_on_gpu,
        "train.precision fp16 needs a GPU; on a CPU use fp32 or bf16": precision == "fp16" and device == "cpu",
        "model.attention flash needs a GPU, and bf16 or fp16": model.attention == "flash" and not half_on_gpu,
        "fast.liger needs a GPU": fast.liger and device == "cpu",
        "fast.compile cannot go with ZeRO-3, which swaps weights under compiled code": fast.compile and zero == 3,
    }
    if reasons := [reason for reason, applies in refusals.items() if applies]:
        raise UserError("\n".join(reasons))
    return Layout(device, precision, zero, _config(train, scale, precision, zero, device))


def _config(train: TrainSettings, scale: ScaleSettings, precision: Precision, zero: int, device: Device) -> Any:
    defaults = {
        "zero_optimization.reduce_bucket_size": _BUCKET,
        "zero_optimization.allgather_bucket_size": _BUCKET,
        "fp16.initial_scale_power": 12,
    }
    ours: dict[str, Any] = {
        # Ranks run a varying number of micro-batches, so the loop says when a step ends.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0 if clips_itself(zero, precision) else train.max_grad_norm,
        "zero_optimization.stage": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "fp16.enabled": precision == "fp16",
        "bf16.enabled": precision == "bf16",
    }
    if zero < 2:
        ours["zero_optimization.overlap_comm"] = False
    for name, wanted in (("offload_optimizer", scale.offload_optimizer), ("offload_param", scale.offload_parameters)):
        if wanted:
            ours[f"zero_optimization.{name}.device"] = "cpu"
            defaults[f"zero_optimization.{name}.pin_memory"] = device == "gpu"
    theirs = {
        key: value
        for key, value in _given(scale.deepspeed).items()
        if not key.startswith(("optimizer.", "scheduler.", "zero_optimization.cpu_offload", *_PLANNED))
    }
    config: dict[str, Any] = {}
    for key, value in (defaults | theirs | ours).items():
        assign(config, key, value)
    return config


def clips_itself(zero: int, precision: Precision) -> bool:
    """In this one layout DeepSpeed would clip without reporting the norm, so the engine does both."""
    return zero == 0 and precision == "fp32"
