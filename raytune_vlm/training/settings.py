"""The `train`, `eval` and `scale` parts of the recipe."""

import json
import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from raytune_vlm import storage
from raytune_vlm.data.settings import Share
from raytune_vlm.data.tables import read_text
from raytune_vlm.models.settings import Device, Precision
from raytune_vlm.objectives.settings import Objective
from raytune_vlm.settings import NO_RESULT, Settings, resolve_path
from raytune_vlm.tasks.custom_metrics import CustomMetric

ScheduleName = Literal["linear", "cosine", "constant", "one_cycle"]


class Phase(Settings):
    """A stretch of training. Each of its numbers means what it does under `train`, and defaults to its value."""

    sources: list[str] | dict[str, Share] | None = None
    """Names of the training sources it uses, or a `repeat` or `weight` for each name. Default: all."""
    objective: Objective | None = None
    """What it trains for. Default: the recipe's `objective`."""
    epochs: int | None = Field(None, ge=1)
    max_steps: int | None = Field(None, ge=1)
    epoch_samples: int | None = Field(None, ge=1)
    global_batch_size: int | None = Field(None, ge=1)
    lr: float | None = Field(None, gt=0)
    min_lr: float | None = Field(None, ge=0)
    schedule: ScheduleName | None = None
    warmup_steps: int | None = Field(None, ge=0)
    warmup_ratio: float | None = Field(None, ge=0, le=1)
    weight_decay: float | None = Field(None, ge=0)
    eps: float | None = Field(None, gt=0)


class TrainSettings(Settings):
    epochs: int = Field(1, ge=1)
    """Passes over the data. Raise it, or `max_steps`, to let a run go on."""
    max_steps: int | None = Field(None, ge=1)
    """Train for this many steps instead, however many epochs that is."""
    epoch_samples: int | None = Field(None, ge=1)
    """Samples in an epoch. Default: all sources, with their repeats. The next epoch goes on where one stopped."""
    replacement: bool = False
    """Draw samples with replacement. Otherwise none comes again until its source is used up."""
    global_batch_size: int = Field(16, ge=1)
    """Samples in an optimizer step, over all workers."""
    group_size: int = Field(8, ge=1)
    """Most samples of one image (or one prompt) that are put into the same step, to share a prefix."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the order of samples, LoRA's start and dropout."""
    lr: float = Field(2e-4, gt=0)
    """The peak learning rate."""
    min_lr: float = Field(0, ge=0)
    """The floor that warm-up starts from and decay ends at. At 0, the last step stays just above it."""
    schedule: ScheduleName = "linear"
    """What follows warm-up. `one_cycle` rises along a cosine from lr / 25, then falls along one."""
    warmup_steps: int | None = Field(None, ge=0)
    """Steps to reach the peak. Takes the place of `warmup_ratio`."""
    warmup_ratio: float = Field(0.03, ge=0, le=1)
    """Share of the steps spent reaching the peak."""
    warmup_shape: Literal["linear", "log"] = "linear"
    """`log` rises with the logarithm of the step: fast at first, then slowly."""
    optimizer: Literal["adamw", "adamw_8bit", "cpu_adam"] = "adamw"
    """`cpu_adam` is DeepSpeed's AdamW for offloading; it is compiled on first use."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: float = Field(1e-8, gt=0)
    """Adam's epsilon."""
    weight_decay: float = Field(0, ge=0)
    """Decoupled decay, on matrices only."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Clip the gradient to this norm; 0 does not clip."""
    part_norms: Annotated[bool, NO_RESULT] = False
    """Also record the gradient's norm in each part of the model, as `grad_norm_language` and so on."""
    precision: Precision | Literal["auto"] = "auto"
    """`auto` is fp32 on a CPU, and bf16 on a GPU (on one without bf16: fp16, or fp32 for Gemma)."""
    ema: float | None = Field(None, gt=0, lt=1)
    """Decay of a moving average of the weights, which is then what is scored and saved."""
    phases: list[Phase] = []
    """Run one after another, each with its own data, batch size and schedule."""
    checkpoint_every: Annotated[int, NO_RESULT] = Field(200, ge=1)
    """Steps between checkpoints. One is also saved before each evaluation."""
    best_metric: str | None = None
    """The validation metric that chooses the final weights. Default: the last step's."""
    keep_best: Annotated[int, NO_RESULT] = Field(1, ge=1)
    """Checkpoints kept for their `best_metric`, beside the latest two."""
    early_stopping: int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row without a better `best_metric`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be at least 0 and below 1")
        if not self.best_metric and (self.early_stopping or self.keep_best > 1):
            raise ValueError("early_stopping and keep_best need best_metric")
        if any(phase.min_lr > phase.lr for phase in self.by_phase()):
            raise ValueError("min_lr is above lr")
        if self.warmup_shape == "log" and all(phase.schedule == "one_cycle" for phase in self.by_phase()):
            raise ValueError("warmup_shape cannot go with one_cycle, which has a rise of its own")
        return self

    def by_phase(self) -> list["TrainSettings"]:
        """These settings as each phase changes them."""
        changed = []
        for phase in self.phases or [Phase()]:
            given = phase.model_dump(exclude={"sources", "objective"}, exclude_none=True)
            for key, rival in (("epochs", "max_steps"), ("warmup_ratio", "warmup_steps")):
                if key in given:
                    given.setdefault(rival, None)
            changed.append(self.model_copy(update=given))
        return changed


class EvalSettings(Settings):
    every: int | None = Field(None, ge=1)
    """Steps between evaluations. Default: at the end of each epoch."""
    every_epochs: int = Field(1, ge=1)
    """Instead of `every`: epochs between evaluations. The end of a phase is always scored."""
    before: bool = True
    """Score the model before it trains."""
    plain: Annotated[bool | None, NO_RESULT] = None
    """With `train.ema`, also score the non-EMA weights on validation. Default: for graphs only."""
    generate: bool = True
    """Predict and score answers. Without it there is only the loss, which is much faster for long answers."""
    max_new_tokens: int = Field(128, ge=1)
    """Most tokens in a generated answer."""
    metrics: list[CustomMetric] = []
    """Your own scores: each an import path, or a `function` with its `direction`. See scores.md#your-own-metric."""
    max_samples: PositiveInt | Annotated[float, Field(gt=0, le=1)] | None = None
    """Score only this many validation samples, or a share such as 0.25; the same each time. `predict` takes all."""
    train_samples: Annotated[int | None, NO_RESULT] = Field(None, ge=1)
    """Each evaluation also scores this many training samples, the same ones each time, under `train`."""
    show: Annotated[int, NO_RESULT] = Field(0, ge=0)
    """Print this many predictions beside their targets at each evaluation."""
    keep_predictions: Annotated[bool, NO_RESULT] = False
    """Keep every evaluation's predictions, in the run's `predictions/` folder."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.every and self.every_epochs > 1:
            raise ValueError("give every or every_epochs, not both")
        if not self.generate and (self.show or self.keep_predictions):
            raise ValueError("show and keep_predictions need generate")
        if self.metrics and not self.generate:
            raise ValueError("metrics need generate")
        return self


class ScaleSettings(Settings):
    workers: PositiveInt | tuple[PositiveInt, PositiveInt] = 1
    """Training processes, one a GPU; or `[min, max]`, to follow what the cluster has."""
    device: Device | Literal["auto"] = "auto"
    """`auto` takes GPUs if Ray has any. Say `gpu` where they are yet to be scaled up."""
    cpus_per_worker: int | None = Field(None, ge=1)
    """Default: an even share of this machine's cores; on a cluster, 1."""
    zero: Literal[0, 1, 2, 3] | None = None
    """The ZeRO stage. Default: 2; 0 on one CPU worker or with 8-bit AdamW; 3 with offloaded parameters."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in CPU memory."""
    offload_parameters: bool = False
    """Keep the weights in CPU memory too."""
    deepspeed: dict[str, Any] | None = None
    """Your own DeepSpeed JSON file. Its `auto` values come from the recipe."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Tokens in one forward pass. Default: 1,024 on a CPU; on a GPU, from its memory. Scoring may double it."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    loaders: int | None = Field(None, ge=1)
    """Ray Data tasks that make each worker's batches. Default: 2 on a GPU, else 1; on a laptop, only if needed."""
    max_restarts: int = Field(3, ge=0)
    """Times that failed workers are restarted. Preemptions do not count."""

    @field_validator("deepspeed", mode="before")
    @classmethod
    def _read_file(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str | os.PathLike):
            return value
        if not storage.exists(path := resolve_path(value, info)):
            raise ValueError(f"there is no file {path}")
        try:
            return json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None

    @field_validator("zero", mode="before")
    @classmethod
    def _quoted_or_not(cls, value: Any) -> Any:
        return int(value) if value in ("0", "1", "2", "3") else value

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.fewest > self.most:
            raise ValueError("workers must be [min, max], with min no larger than max")
        return self

    @property
    def fewest(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[0]

    @property
    def most(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[1]
