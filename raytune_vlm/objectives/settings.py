"""The `objective` part of the recipe."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raytune_vlm.settings import NO_RESULT, Settings, module_source, suggest

# What a source's records say of a prompt: its answer, a better and a worse one, whether one is good, or nothing.
Feedback = Literal["answers", "pairs", "labels", "prompts"]


class BaseObjective(Settings):
    takes: ClassVar[tuple[Feedback, ...]]
    metrics: ClassVar[Mapping[str, Literal["min", "max"]]] = {}  # what it adds to an evaluation

    @property
    def needs_reference(self) -> bool:
        """Whether it compares with the model that its phase started from."""
        return False

    def untuned_key(self) -> list[Any]:
        """What the scores before training depend on, so that trials which differ in nothing else share them."""
        return [self.model_dump(mode="json")]

    def notes(self) -> list[str]:
        """What its user should know."""
        return []


class Sft(BaseObjective):
    takes = ("answers",)

    name: Literal["sft"]
    """Supervised fine-tuning."""

    def untuned_key(self) -> list[Any]:
        return []


class Paired(BaseObjective):
    takes = ("pairs",)
    metrics = {"reward_accuracy": "max", "reward_margin": "max", "nll": "min"}


class Dpo(Paired):
    name: Literal["dpo"]
    """Direct preference optimisation."""
    beta: float = Field(0.1, gt=0)
    """How closely the model is held to its reference."""
    loss_type: Literal["sigmoid", "robust", "ipo"] = "sigmoid"
    """`robust` allows for wrong preferences; `ipo` aims at a fixed margin for each token."""
    label_smoothing: float = Field(0, ge=0, lt=0.5)
    """For `robust`: the share of pairs that are the wrong way round."""
    sft_weight: float = Field(0, ge=0)
    """Adds this much of the chosen answers' supervised loss."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.label_smoothing and self.loss_type != "robust":
            raise ValueError("label_smoothing needs loss_type: robust")
        return self

    @property
    def needs_reference(self) -> bool:
        return True

    def untuned_key(self) -> list[Any]:
        return [self.name, self.sft_weight, self.loss_type == "ipo" and self.beta]


class Simpo(Paired):
    name: Literal["simpo"]
    """Simple preference optimisation, which needs no reference."""
    beta: float = Field(0.1, gt=0)
    """Scales the mean log-probabilities. The paper takes 2 to 2.5."""
    gamma: float = Field(0.5, ge=0)
    """The margin that the chosen answer should win by."""
    label_smoothing: float = Field(0, ge=0, lt=0.5)
    """The share of pairs that are the wrong way round."""
    sft_weight: float = Field(0, ge=0)
    """Adds this much of the chosen answers' supervised loss."""


class Orpo(Paired):
    sft_weight: ClassVar[float] = 1.0

    name: Literal["orpo"]
    """Odds ratio preference optimisation, which needs no reference."""
    beta: float = Field(0.1, gt=0)
    """The weight of the odds ratio, beside the chosen answers' supervised loss."""


class Kto(BaseObjective):
    takes = ("labels",)
    metrics = Paired.metrics

    name: Literal["kto"]
    """Kahneman-Tversky optimisation, from answers labelled good or bad."""
    beta: float = Field(0.1, gt=0)
    """How closely the model is held to its reference."""
    desirable_weight: float = Field(1, gt=0)
    """Of the good answers' loss. Raise it where they are few."""
    undesirable_weight: float = Field(1, gt=0)
    """Of the bad answers' loss."""

    @property
    def needs_reference(self) -> bool:
        return True


class Reward(Settings):
    function: str = Field(pattern=r"^([\w.]+:(\w+\.)*)?\w+$")
    """A built-in reward's name, or `package.module:name` of a function with TRL's signature."""
    weight: float = 1.0
    """Multiplies it in the sum."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"function": given} if isinstance(given, str) else given

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2].rpartition(".")[2].lower()

    @property
    def is_built_in(self) -> bool:
        return ":" not in self.function


class Grpo(BaseObjective):
    takes = ("answers", "prompts")
    metrics = {"reward": "max"}

    name: Literal["grpo"]
    """Group relative policy optimisation."""
    rewards: list[Reward] = Field(min_length=1)
    """What a rollout is paid for: each a name, or a `function` with its `weight`."""
    rollouts: int = Field(8, ge=2, le=1024)
    """Answers drawn for each prompt. `train.global_batch_size` counts prompts."""
    temperature: float = Field(1.0, gt=0)
    """Of the draws, and of their log-probabilities."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw only among the likeliest tokens that make up this share."""
    max_new_tokens: int = Field(128, ge=1)
    """Most tokens in a rollout."""
    mask_truncated: bool = False
    """Learn nothing from rollouts that reach `max_new_tokens`."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """Divides by the step's tokens, by each rollout's length, or by `max_new_tokens`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation the advantages are divided by."""
    beta: float = Field(0, ge=0)
    """The weight of the KL divergence from the reference."""
    updates: int = Field(1, ge=1)
    """Optimizer updates on each step's rollouts."""
    epsilon: float = Field(0.2, gt=0)
    """With several `updates`: how far below 1 the probability ratio is clipped."""
    epsilon_high: float | None = Field(None, gt=0)
    """How far above 1. Default: `epsilon`."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """With several `updates`: whether each token has its own ratio, or a rollout has one."""
    keep_every: Annotated[int, NO_RESULT] = Field(10, ge=1)
    """Steps between those of which a few groups are kept in `rollouts/`, for the report."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [one.name for one in self.rewards]
        for name in (name for name in names if names.count(name) > 1):
            raise ValueError(f"two rewards are named '{name}'")
        return self

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    def untuned_key(self) -> list[Any]:
        return [(one.function, one.weight, one.is_built_in or module_source(one.function)) for one in self.rewards]

    def notes(self) -> list[str]:
        keys = {"epsilon", "epsilon_high", "importance_sampling_level"} if self.updates == 1 else set()
        chosen = self.model_dump(include=keys, exclude_defaults=True)
        return [f"objective.{key} acts only from a step's second update on." for key in chosen]


OBJECTIVES: Mapping[str, type[BaseObjective]] = {
    "sft": Sft,
    "dpo": Dpo,
    "simpo": Simpo,
    "orpo": Orpo,
    "kto": Kto,
    "grpo": Grpo,
}
SFT = Sft(name="sft")


def _by_name(given: Any) -> Any:
    """So that a fault is reported for the objective that was named, not for every one."""
    if isinstance(given, BaseObjective):
        return given
    given = {"name": given} if isinstance(given, str) else given
    if not isinstance(given, dict) or not given.get("name"):
        raise ValueError(f"give its name: one of {', '.join(OBJECTIVES)}")
    if (name := str(given["name"]).lower()) not in OBJECTIVES:
        raise ValueError(f"there is no objective '{given['name']}'; {suggest(name, OBJECTIVES)}")
    return OBJECTIVES[name].model_validate(given | {"name": name})


Objective = Annotated[Sft | Dpo | Simpo | Orpo | Kto | Grpo, BeforeValidator(_by_name)]
