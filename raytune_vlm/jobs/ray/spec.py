"""What a training worker is given, and what it does with it. Needs no Ray."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raytune_vlm.data.features import Unencoded
from raytune_vlm.data.plan import Plan
from raytune_vlm.data.shards import SampleSet
from raytune_vlm.events import Sink
from raytune_vlm.tasks.protocol import Placement, Task
from raytune_vlm.training.layout import Layout
from raytune_vlm.training.memory import Budget, Memory, longest_in, with_rollouts
from raytune_vlm.training.settings import EvalSettings, ScaleSettings, TrainSettings

if TYPE_CHECKING:
    import torch

    from raytune_vlm.tasks.model import TaskModel
    from raytune_vlm.training.loop import Loop


@dataclass(frozen=True)
class TrainingSpec:
    task: Task
    train: TrainSettings
    scoring: EvalSettings
    scale: ScaleSettings
    layout: Layout
    plan: Plan
    splits: Mapping[str, Sequence[SampleSet]]
    output: str
    untuned: str
    sweep_metric: str | None = None
    references: str = ""
    lease: str = ""
    unencoded: Unencoded | None = None  # the ranks encode these first

    def fit(self, device: "torch.device", sink: Sink, stopping: Callable[[], bool], **hooks: Any) -> dict[str, Any]:
        """What goes into result.json."""
        from raytune_vlm.training.encoding import encode_on_ranks

        spent = {}
        if self.unencoded:
            placement = Placement(device, self.layout.precision)
            if (seconds := encode_on_ranks(self.task, placement, self.unencoded, sink, stopping)) is None:
                return {"status": "interrupted"}
            spent["encoding_seconds"] = seconds
        result = (loop := self.loop(device, sink, stopping=stopping, **hooks)).fit()
        loop.engine.deepspeed.destroy()  # its hooks would keep the model alive
        return result | spent

    def loop(self, device: "torch.device", sink: Sink, **hooks: Any) -> "Loop":
        """Builds the model and the engine, in a process group that is already set up."""
        import torch

        from raytune_vlm.training.engine import Engine
        from raytune_vlm.training.loop import Loop

        engine = Engine(self.task, self.train, self.layout, device, self.scale.gradient_checkpointing)
        budget, hooks["scoring_budget"] = self.budgets(engine.model, torch.distributed.get_world_size())
        hooks |= {"sweep_metric": self.sweep_metric, "references": self.references, "lease": self.lease}
        return Loop(engine, self.plan, self.splits, self.scoring, self.output, budget, sink, self.untuned, **hooks)

    def budgets(self, model: "TaskModel", workers: int) -> tuple[int, Budget | None]:
        """For training and for scoring. On a GPU they are held to what `check` counts."""
        from raytune_vlm.models.gpu import card_bytes

        given, card = self.scale.micro_batch_tokens, card_bytes(model.placement.device)
        if not card or not (size := self.task.footprint()):
            return given or model.token_budget(), None
        scoring, rollouts, drawn = with_rollouts(self.scoring, self.task.objectives)
        memory = Memory(size, self.layout, self.scale, scoring, self.task.model.quantization, self.train, workers)
        scored = longest_in(*self.splits.values(), self.plan.sets if scoring.train_samples or rollouts else ())
        budget = given or memory.training_budget(card, longest_in(self.plan.sets) + drawn, model.token_budget())
        return budget, memory.scoring_budget(card, scored)
