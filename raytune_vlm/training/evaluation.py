"""Scores a split: every sample once, whatever the number of ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from raytune_vlm.errors import UserError
from raytune_vlm.lm.drafts import Draft, drafts_of
from raytune_vlm.lm.sampling import GREEDY, SamplingParams
from raytune_vlm.models.gpu import use_gpu
from raytune_vlm.models.settings import Precision
from raytune_vlm.objectives import preference
from raytune_vlm.objectives.settings import SFT, Grpo
from raytune_vlm.objectives.sides import ScoredRow
from raytune_vlm.tasks.model import Request, TaskModel
from raytune_vlm.tasks.protocol import Batch, Placement, Step, Task, TaskBuilder, TaskScorer
from raytune_vlm.tasks.rewards import Rewarder
from raytune_vlm.training.checkpoints import Kept
from raytune_vlm.training.memory import SCORED_AT_ONCE, Budget
from raytune_vlm.training.rewarded import add_rewards, rewarder_of
from raytune_vlm.training.settings import ScaleSettings

BATCH_SIZE = SCORED_AT_ONCE
Checkpoint = tuple[str, int] | tuple[str, int, bool]  # a run, a step, and whether to take any moving average


def usual_budget(scale: ScaleSettings, on_gpu: bool) -> Budget:
    """For scoring outside training, where no card's size decides it."""
    return Budget(2 * (scale.micro_batch_tokens or (4096 if on_gpu else 1024)))


@dataclass
class Tally:
    """What some of a split's samples add up to. It is made of JSON values."""

    sums: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    predictions: list[dict[str, Any]] = field(default_factory=list)
    rows: list[ScoredRow] = field(default_factory=list)  # for a preference objective
    episodes: list[dict[str, Any]] = field(default_factory=list)  # of the task's arena

    def add(self, other: "Tally") -> None:
        for mine, theirs in ((self.sums, other.sums), (self.weights, other.weights)):
            mine |= {name: mine.get(name, 0) + value for name, value in theirs.items()}
        self.predictions += other.predictions
        self.rows += other.rows
        self.episodes += other.episodes

    def metrics(self, task: TaskScorer) -> dict[str, float]:
        objective = task.objectives[-1]
        means = task.term_means({name: self.sums[name] / weight for name, weight in self.weights.items() if weight})
        parts = [factor * means[name] for name, factor in task.terms.items() if name in means]
        metrics: dict[str, float] = {"loss": sum(parts)} if parts else {}  # 0 would pass for a perfect score
        if isinstance(objective, Grpo):  # its prompts need have no answers
            metrics = metrics if "loss" in means else {}
            metrics |= {name: mean for name, mean in means.items() if name not in task.terms}
        elif self.rows:
            own = preference.metrics(cast(preference.Offline, objective), self.rows)
            metrics = own | {"loss": own["loss"] + sum(parts)}
        if self.episodes and (arena := task.arena()):
            metrics |= arena.score(self.episodes)
        if not self.predictions:
            return metrics
        supervised = all(one == SFT for one in task.objectives)
        answered = [one for one in self.predictions if supervised or one["target"] is not None]
        custom = {metric.name: metric(self.in_order()) for metric in task.custom_metrics}
        return {**metrics, **(task.score(answered) if answered else {}), **custom}

    def in_order(self) -> list[dict[str, Any]]:
        ordered = sorted(self.predictions, key=lambda one: (one["place"], one.get("turn", 0)))
        return [{key: value for key, value in one.items() if key != "place"} for one in ordered]

    def outcome(self, task: TaskScorer) -> dict[str, Any]:
        """What the cache keeps of an untuned model."""
        return {"metrics": self.metrics(task), "predictions": self.in_order()}

    def examples(self, count: int) -> str:
        """A line each for predictions spread evenly over the split."""
        ordered = self.in_order()
        chosen = ordered[:: max(len(ordered) // count, 1)][:count]
        return "\n".join(f"  {one['id']}: {one['prediction']!r:.200}; target {one['target']!r:.200}" for one in chosen)


def line_of(about: Mapping[str, Any], answer: Any, drafts: Sequence[Draft]) -> dict[str, Any]:
    """A line of predictions.jsonl, from a sample's id and reference and what the model made of it."""
    written = [draft.completion for draft in drafts if draft.completion]
    if not written and drafts[0].params != GREEDY:
        raise UserError("this model writes no text, so it takes no sampling settings")
    each = [{"prediction": one.text, **({"cut_off": True} if one.finish_reason == "length" else {})} for one in written]
    line = {"id": about["id"], **(each[0] if each else {}), "prediction": answer, **about}
    return line | ({"samples": each} if each[1:] else {})


def by_row(batch: Batch, log_probs: torch.Tensor) -> dict[str, torch.Tensor]:
    """A request's `loss` that keeps a preference batch's rows apart, for `rows_in`."""
    return {"rows": preference.row_log_probs(batch.info["rows"], log_probs)} if "rows" in batch.info else {}


def rows_in(batch: Batch, sums: Mapping[str, torch.Tensor]) -> list[ScoredRow]:
    return [row | {"log_prob": one} for row, one in zip(batch.info["rows"], sums["rows"].tolist(), strict=True)]


@torch.no_grad()
def tally_step(
    model: Callable[..., Any],
    step: Step,
    batches: Iterable[Batch],
    request: Request,
    sampling: SamplingParams = GREEDY,
    rewarder: Rewarder | None = None,
) -> Tally:
    """A step that was made for GRPO needs a `rewarder`."""
    tally = Tally()
    for batch in batches:
        samples = [step.samples[member] for member in batch.members]
        drafts = [drafts_of(sampling, one["id"]) for one in samples]
        sums, answers = model(batch, replace(request, drafts=drafts, loss=by_row if "rows" in batch.info else None))
        predictions = list(map(line_of, samples, answers, drafts))
        rows = rows_in(batch, sums) if "rows" in batch.info else []
        tally.add(Tally({name: float(sums[name]) for name in batch.weights}, dict(batch.weights), predictions, rows))
        for rewards in add_rewards(rewarder, predictions, drafts) if rewarder else ():
            tally.add(Tally(rewards, dict.fromkeys(rewards, 1.0)))
    return tally


def scoring_model(task: TaskBuilder, placement: Placement, checkpoint: Checkpoint | None = None) -> TaskModel:
    """A task's model without an engine: with its starting weights, or those of a run at a step."""
    use_gpu(placement.device)
    torch.manual_seed(task.seed)  # as the engine does, for frozen weights that start at random
    model = task.build(placement).to(placement.device).eval()
    weights = Kept(checkpoint[0]).weights(*checkpoint[1:]) if checkpoint else model.initial_weights()
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    if checkpoint and any(shapes.get(name) != weight.shape for name, weight in weights.items()):
        raise UserError("the checkpoint has weights that this model lacks; leave `model` and `lora` as they were")
    model.load_state_dict(weights, strict=False)
    return model


class Scorer:
    """Scores steps outside training."""

    def __init__(
        self,
        task: Task,
        device: torch.device,
        precision: Precision,
        generate: bool,
        max_new_tokens: int,
        checkpoint: Checkpoint | None = None,
        sampling: SamplingParams = GREEDY,
    ) -> None:
        self.model, self.sampling = scoring_model(task, Placement(device, precision), checkpoint), sampling
        self.request = Request(predict=generate, max_new_tokens=max_new_tokens)
        self.rewarder = rewarder_of(task)

    def __call__(self, step: Step) -> Tally:
        return tally_step(self.model, step, step.batches, self.request, self.sampling, self.rewarder)
