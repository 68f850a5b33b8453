"""The `model`, `lora` and `fast` parts of the recipe."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from raytune_vlm import storage
from raytune_vlm.settings import NO_RESULT, PATH, Location, Settings, resolve_path

Mode = Literal["frozen", "lora", "full"]
Precision = Literal["fp32", "bf16", "fp16"]
Device = Literal["cpu", "gpu"]


def _folder_or_hub_name(value: Any, info: ValidationInfo) -> Any:
    path = resolve_path(value, info)
    is_name = isinstance(value, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value) and not storage.is_folder(path)
    return str(value) if is_name else path


class ModelSettings(Settings):
    name: Annotated[str, BeforeValidator(_folder_or_hub_name), PATH]
    """A hub name, a folder or the URI of one."""
    revision: Annotated[str | None, NO_RESULT] = None
    """The hub branch, tag or commit. Default: the newest, or the one that `init_from` was trained on."""
    processor: dict[str, Any] = {}
    """Handed to the model's processor, such as `{do_image_splitting: false}`."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    attention: Annotated[Literal["auto", "flash", "sdpa", "eager"], NO_RESULT] = "auto"
    """`flash` is PyTorch's variable-length FlashAttention; `auto` takes it where it runs, and `sdpa` elsewhere."""
    quantization: Literal["nf4", "int8"] | None = None
    """Quantise the language model's frozen linears. `nf4` is QLoRA."""
    double_quantization: bool = True
    """With `nf4`, quantise the scales too."""
    parts: dict[str, Mode] = {}
    """Whether `language`, `embeddings`, `vision` and `projector` are `frozen`, get `lora` or train in `full`."""
    freeze_layers: int = Field(0, ge=0)
    """Leave the language model's first k layers as they are."""
    init_from: Annotated[Location | None, PATH] = None
    """Start from the weights of an earlier run, or of an adapter folder."""


class LoraSettings(Settings):
    rank: int = Field(8, ge=0)
    """0 trains the language model and its embeddings in full."""
    alpha: float = Field(16, gt=0)
    """The update is scaled by alpha / rank."""
    dropout: float = Field(0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    targets: list[str] | None = None
    """Names of linears, such as `[q_proj, v_proj]`. Default: all linears of the parts that get LoRA.

    In a mixture of experts, `experts` names the routed experts and `gate` their router; neither is a default.
    """
    regex: str | None = None
    """Instead of `targets`: a pattern that a linear's whole name must match."""
    exclude: list[str] = []
    """Skip linears whose name contains one of these."""
    last: int | None = Field(None, ge=1)
    """Keep only the last N of the language model's chosen linears."""

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.targets is not None and self.regex is not None:
            raise ValueError("give targets or regex, not both")
        if not self.rank and (self.targets or self.regex or self.exclude or self.last):
            raise ValueError("rank 0 trains in full, so targets, regex, exclude and last have nothing to choose")
        return self


class FastSettings(Settings):
    features: bool | Literal["auto"] = "auto"
    """Encode each distinct image once and keep the result. `auto` skips it where images are seen only once."""
    lower_layers: bool | Literal["auto"] = "auto"
    """Keep what frozen lower layers make of a sample. `auto`: if samples repeat, in fp32 on a CPU, on a disk."""
    shared_prefix: bool = True
    """Compute once what the samples of a step begin with in common."""
    packing: bool = True
    """Lay samples end to end instead of padding them."""
    label_logits: bool = True
    """Run the last MLP and the output head only where there are labels."""
    fused_layers: bool = True
    """Compute LoRA's update, RMSNorm, rotary positions, SwiGLU and a frozen tower's linears in fewer passes."""
    liger: bool = False
    """Use Liger's RMSNorm and SwiGLU kernels. Needs a GPU and the `liger` extra."""
    compile: bool = False
    """Compile the language model's MLPs and norms with `torch.compile`."""


@dataclass(frozen=True)
class Placement:
    """Where and how a model is to run."""

    device: Any  # a torch.device
    precision: Precision
    sharded: bool = False  # ZeRO-3: a weight is whole only while its own module is being called
    checkpointing: bool = False
