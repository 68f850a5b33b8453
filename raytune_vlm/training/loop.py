"""The one training loop. Every rank runs it; rank 0 writes."""

import enum
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from raytune_vlm import storage
from raytune_vlm.data.plan import Plan
from raytune_vlm.data.shards import SampleSet
from raytune_vlm.errors import RunError
from raytune_vlm.events import EvaluationEvent, Event, NoteEvent, ProgressEvent, Sink, WarningEvent
from raytune_vlm.objectives.settings import Grpo, Objective, Sft
from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Step
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.training.checkpoints import Checkpoints, Progress
from raytune_vlm.training.engine import WIDER_PRECISION, Engine
from raytune_vlm.training.evaluation import BATCH_SIZE, Tally, tally_step
from raytune_vlm.training.feed import Stream, ahead, stream_here
from raytune_vlm.training.journal import Journal, finite
from raytune_vlm.training.memory import Budget
from raytune_vlm.training.peers import Peers
from raytune_vlm.training.reference import Reference
from raytune_vlm.training.rewarded import rewarder_of
from raytune_vlm.training.schedule import is_scored, learning_rate
from raytune_vlm.training.settings import EvalSettings
from raytune_vlm.training.target_metrics import require_metrics
from raytune_vlm.training.updates.grpo import GroupRelative
from raytune_vlm.training.updates.preference import Preference
from raytune_vlm.training.updates.supervised import Supervised


class Signal(enum.IntEnum):
    NONE = 0
    SAVE = 1  # a preemption is coming: checkpoint and go on
    STOP = 2  # checkpoint and return


class _Stopped(Exception):
    """Raised on every rank at the same place, with the run's state saved."""


@dataclass
class Loop:
    engine: Engine
    plan: Plan
    splits: Mapping[str, Sequence[SampleSet]]  # validation and test
    scoring: EvalSettings
    run: str
    budget: int
    sink: Sink
    untuned: str  # a file in which runs that start from the same model share its scores
    stream: Stream = stream_here
    signal: Callable[[], Signal] = lambda: Signal.NONE
    stopping: Callable[[], bool] = lambda: False  # asked during an evaluation, which `signal` is not
    peers: Peers = field(default_factory=Peers)
    sweep_metric: str | None = None  # in a trial, what each evaluation must give
    scoring_budget: Budget | None = None  # default: twice the training budget
    references: str = ""  # a folder in which such runs share the log-probabilities of their references

    def __post_init__(self) -> None:
        self.task, self.train = self.engine.task, self.engine.train
        self.phases = self.train.by_phase()
        self.checkpoints = Checkpoints(self.run, self.peers, lambda text: self._tell(WarningEvent(text)))
        self.objectives, self.supervised = self.task.objectives, Supervised(self.engine, self.peers)
        compares = any(one.needs_reference for one in self.objectives)
        self.reference = Reference(self.engine, self.peers, self.checkpoints, self.references) if compares else None
        self._phase_ends = [self.plan.phase_steps(at)[-1] for at in range(len(self.phases) - 1) if compares]
        alike = not compares and all(one == self.objectives[0] for one in self.objectives)
        self._first_ranked = 1 if alike else self.plan.phase_steps(len(self.phases) - 1)[0]
        self._rewarder = rewarder_of(self.task)
        self._phase, self._update = -1, self.supervised
        self._latest: tuple[int, Tally] | None = None
        self._non_ema: dict[str, Any] = {}  # what `_score_non_ema` gave at the same step
        self._spent = dict.fromkeys(("training", "waiting", "scoring", "saving"), 0.0)  # waiting is part of training
        self.journal: Journal  # on rank 0 only

    def fit(self) -> dict[str, Any]:
        """Train from the latest checkpoint, and return what goes into result.json. Its times are this call's."""
        progress = self.checkpoints.restore(self.engine.state) or Progress()
        self._saved = progress.step
        self.peers.on_first(lambda: self._open_journal(progress), "writing metrics.jsonl")
        if progress.step:
            self._tell(NoteEvent(f"Resuming from step {progress.step}."))
        try:
            self._advance(progress)
            result = self._finish(progress)
        except _Stopped:
            self.peers.on_first(lambda: self.journal.flush(), "writing metrics.jsonl")
            result = {"status": "interrupted", "steps": progress.step, "before": progress.before}
        return result | {f"{stage}_seconds": seconds for stage, seconds in self._spent.items()}

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._spent[stage] += time.perf_counter() - started

    def _open_journal(self, progress: Progress) -> None:
        self.journal = Journal(self.run, progress.step, scored=not progress.scoring)

    def _advance(self, progress: Progress) -> None:
        self._arrive(progress.step)
        with closing(self._training_steps(progress.step + 1)) as steps:
            next(steps)
            if not progress.step and self.splits["validation"] and self.scoring.before:
                progress.before = self._score_untuned()
            if progress.scoring:
                self._validate(progress)
            while progress.step < self.plan.steps and not self._out_of_patience(progress):
                signal = self.peers.table([self.signal()]).max()
                if signal and progress.step != self._saved:
                    self._save(progress)
                if signal == Signal.STOP:
                    raise _Stopped
                self._arrive(progress.step + 1)
                self._train(steps)
                progress.step += 1
                self._after_step(progress)

    def _arrive(self, step: int) -> None:
        """Take up the objective and the reference of this step's phase."""
        phase = self.plan.locate(max(step, 1))[0]
        if self.reference:
            self.reference.move_to(self.plan.phase_steps(phase)[0] - 1)
        if phase != self._phase:
            self._phase, self._update = phase, self._updater(self.objectives[phase])

    def _updater(self, objective: Objective) -> Supervised:
        if isinstance(objective, Sft):
            return self.supervised
        if isinstance(objective, Grpo):
            return GroupRelative(self.engine, self.peers, objective, self.reference, self.plan, self.budget, self.run)
        return Preference(self.engine, self.peers, objective, self.reference)

    def _train(self, steps: Iterator[Any]) -> None:
        started = time.perf_counter()
        step = next(steps)
        waited = time.perf_counter() - started
        phase, done = self.plan.locate(step.number)
        lr = learning_rate(self.phases[phase], done + 1, self.plan.phases[phase].steps)
        seeds = np.random.SeedSequence([self.train.seed, step.number, self.peers.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        if not (update := self._update(step, lr, self.phases[phase])).finite:
            names = [sample["id"] for samples in self.peers.gather(step.samples) for sample in samples]
            kept = f"The checkpoint of step {self._saved} is kept" if self._saved else "There is no checkpoint yet"
            raise RunError(
                f"the loss or its gradient is not finite (NaN) at step {step.number}, on the records "
                f"{', '.join(names[:32])}{' and more' * (len(names) > 32)}. {kept}; "
                f"{self._advice(step.number)}, with another output."
            )
        waited, seconds = float(self.peers.table([waited]).max()), time.perf_counter() - started
        self._spent["training"] += seconds
        self._spent["waiting"] += min(waited, seconds)  # the slowest rank's wait, which may have begun before our step
        line = {"step": step.number, "loss": update.loss, "lr": lr, "grad_norm": update.norm, **update.figures}
        line |= {"samples": update.samples, "tokens": update.tokens, "seconds": seconds}
        line |= {"samples_per_second": update.samples / seconds, "tokens_per_second": update.tokens / seconds}
        self._record(line | {"data_wait_seconds": waited})
        self._tell(ProgressEvent("Training", step.number, self.plan.steps, update.loss, update.figures.get("reward")))

    def _advice(self, step: int) -> str:
        """For a loss that is not finite. No update comes before the first, so the learning rate cannot be its cause."""
        if self.engine.layout.precision != "fp16":
            return "try a lower train.lr"
        return f"fp16 may have overflowed, so {WIDER_PRECISION}{', or try a lower train.lr' * (step > 1)}"

    def _after_step(self, progress: Progress) -> None:
        step = progress.step
        progress.scoring = bool(self.splits["validation"]) and is_scored(step, self.plan, self.scoring)
        # Before an evaluation too, since that can be long, and can run out of memory.
        if progress.scoring or step % self.train.checkpoint_every == 0 or step in (*self._phase_ends, self.plan.steps):
            self._save(progress)
        if progress.scoring:
            self._validate(progress)

    def _validate(self, progress: Progress) -> None:
        earlier = self._spent["scoring"]
        splits = ["validation", "train"] if self.scoring.train_samples else ["validation"]
        with self.engine.state.averaged():
            tallies = {split: self._evaluate(split) for split in splits}
        scores = {split: tally.metrics(self.task) for split, tally in tallies.items()}
        metrics = scores["validation"]
        require_metrics(metrics, self.train.best_metric, self.sweep_metric)
        self._latest, self._non_ema = (progress.step, tallies["validation"]), self._score_non_ema()
        seconds = self._spent["scoring"] - earlier
        self._record({"step": progress.step, **scores, **self._non_ema, "seconds": seconds})
        if self.scoring.show and tallies["validation"].predictions:
            self._tell(NoteEvent(tallies["validation"].examples(self.scoring.show)))
        for split, tally in tallies.items() if self.scoring.keep_predictions else ():
            self._write_predictions(f"predictions/step-{progress.step:08d}-{split}.jsonl", tally)
        if (metric := self.train.best_metric) and progress.step >= self._first_ranked:
            value = -metrics[metric] if self.task.directions.get(metric) == "max" else metrics[metric]
            progress.scores.append((progress.step, value if math.isfinite(value) else 1e300))
        progress.scoring = False
        self._save(progress)

    def _score_non_ema(self) -> dict[str, Any]:
        """The scores of the weights themselves, where `validation` has those of their moving average."""
        chosen = self.task.scores_non_ema if self.scoring.plain is None else self.scoring.plain
        wanted = chosen and self.train.ema and self.splits["validation"]
        return {"plain": self._evaluate("validation").metrics(self.task)} if wanted else {}

    def _out_of_patience(self, progress: Progress) -> bool:
        return progress.evaluations_since_best() >= (self.train.early_stopping or math.inf)

    def _save(self, progress: Progress) -> None:
        with self._timed("saving"):
            self.peers.on_first(lambda: self.journal.flush(), "writing metrics.jsonl")
            if self.reference:
                self.reference.flush()
            keep = progress.ranked()[: self.train.keep_best] + self._phase_ends
            self.checkpoints.save(self.engine.state, progress, keep)
        self._saved = progress.step

    def _steps(self, plan: Plan, numbers: range, training: bool, objective: Objective) -> Generator[Step, None, None]:
        tokens, samples = self.scoring_budget or Budget(2 * self.budget)
        most, stream = None if training else samples, self.stream
        if training and isinstance(objective, Grpo):
            most, stream = max(samples // objective.rollouts, 1), stream_here
        elif training:
            tokens = self.budget
        place = self.peers.rank, self.peers.world
        maker = StepMaker(self.task, plan, *place, tokens, training, most_samples=most, objective=objective)
        return ahead(stream(maker, numbers), numbers, self.engine.model.placement.device)

    def _training_steps(self, first: int) -> Generator[Step | None, None, None]:
        """None once the loaders have begun, and then the steps. Phases of one objective share a stream."""
        runs = itertools.groupby(range(len(self.phases)), self.objectives.__getitem__)
        begun = False
        for objective, phases in runs:
            if numbers := range(first, self.plan.phase_steps(max(phases)).stop):
                with closing(self._steps(self.plan, numbers, True, objective)) as steps:
                    yield from itertools.chain([None] * (not begun), steps)
                first, begun = numbers.stop, True
        yield None

    def _evaluate(self, split: str, untrained: bool = False) -> Tally:
        with self._timed("scoring"):
            limit = {"validation": self.scoring.max_samples, "train": self.scoring.train_samples}.get(split)
            sets = self.plan.sets if split == "train" else self.splits[split]
            plan, objective = Plan.once(sets, BATCH_SIZE * self.peers.world, limit), self.objectives[-1]
            judge = self._updater(objective) if objective.needs_reference and not self._rewarder else None
            self.engine.deepspeed.eval()
            own, whole, progress = Tally(), Tally(), ProgressEvent(f"Scoring {split}", 0, sum(plan.phases[0].quotas))
            self._tell(progress)
            asked = Request(predict=self.scoring.generate, max_new_tokens=self.scoring.max_new_tokens)
            for step in self._steps(plan, range(1, plan.steps + 1), False, objective):
                if self.peers.any(self.stopping()):
                    raise _Stopped
                agreed = self.supervised.agree(step)
                request = self.supervised.request(agreed, asked)
                tally = tally_step(self.engine.deepspeed, step, agreed.batches, request, rewarder=self._rewarder)
                own.add(tally)
                if isinstance(judge, Preference):
                    judge.add_references(step, tally.rows, untrained)
                self._tell(progress := replace(progress, done=progress.done + agreed.samples))
            if self.reference:
                self.reference.flush()
            for part in self.peers.gather(own):
                whole.add(part)
            return whole

    def _score_untuned(self) -> dict[str, float]:
        metrics = self.peers.on_first(lambda: storage.read_json(self.untuned), "reading the cache")
        if not metrics:
            metrics = self._evaluate("validation", untrained=True).metrics(self.task)
            self.peers.on_first(lambda: storage.write_json(self.untuned, metrics), "writing the cache")
        require_metrics(metrics, self.train.best_metric, self.sweep_metric)
        self._record({"step": 0, "validation": metrics, "seconds": self._spent["scoring"]})
        return metrics

    def _finish(self, progress: Progress) -> dict[str, Any]:
        result: dict[str, Any] = {"status": "finished", "steps": progress.step, "before": progress.before}
        chosen = progress.step
        if progress.scores and progress.ranked()[0] != chosen:
            if not (best := self.checkpoints.restore(self.engine.state, progress.ranked())):
                raise RunError("every scored checkpoint is damaged or gone")
            chosen = best.step
        result["best_step"] = chosen if progress.scores else None
        known = self._latest and self._latest[0] == chosen
        result |= self._non_ema if known else self._score_non_ema()
        with self.engine.state.averaged():
            if self.splits["validation"]:
                tally = self._latest[1] if self._latest and known else self._evaluate("validation")
                result["after"] = tally.metrics(self.task)
                self._write_predictions("predictions.jsonl", tally)
            if self.splits["test"]:
                tally = self._evaluate("test")
                result["test"] = tally.metrics(self.task)
                self._write_predictions("test_predictions.jsonl", tally)
            with self._timed("saving"):
                weights = self.engine.state.weights()
                self.peers.on_first(lambda: self._write_weights(weights), "saving the weights")
        return finite(result | {"weights": self.engine.model.output_name})

    def _write_predictions(self, name: str, tally: Tally) -> None:
        if tally.predictions:
            uri = storage.join(self.run, name)
            self.peers.on_first(lambda: storage.write_lines(uri, tally.in_order()), f"writing {name}")

    def _write_weights(self, weights: dict[str, torch.Tensor]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.engine.model.save(folder, weights)
            storage.copy_folder(folder, storage.join(self.run, self.engine.model.output_name))

    def _record(self, line: dict[str, Any]) -> None:
        self.peers.on_first(lambda: self.journal.add(line), "writing metrics.jsonl")
        if "validation" in line:
            self._tell(EvaluationEvent(line["step"], self.plan.steps, finite(line["validation"])))

    def _tell(self, event: Event) -> None:
        if self.peers.rank == 0:
            self.sink(event)
