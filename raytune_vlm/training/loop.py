"""The one training loop. Every rank runs it; rank 0 writes."""

import enum
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from raytune_vlm import storage
from raytune_vlm.data.plan import Plan
from raytune_vlm.data.shards import SampleSet
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.events import EvaluationEvent, Event, NoteEvent, ProgressEvent, Sink, WarningEvent
from raytune_vlm.storage import checksums
from raytune_vlm.tasks.episodes import Arena, Line, Player, in_order
from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Step
from raytune_vlm.training.checkpoints import Checkpoints, Progress
from raytune_vlm.training.engine import WIDER_PRECISION, Engine
from raytune_vlm.training.evaluation import BATCH_SIZE, Tally
from raytune_vlm.training.feed import Stream, stream_here
from raytune_vlm.training.folder import EPISODES, UNTUNED_PREDICTIONS, RunFolder
from raytune_vlm.training.journal import Journal, finite
from raytune_vlm.training.leases import require_lease
from raytune_vlm.training.memory import Budget
from raytune_vlm.training.peers import Peers
from raytune_vlm.training.phases import Phases
from raytune_vlm.training.playing import play_on_ranks
from raytune_vlm.training.schedule import is_scored, learning_rate
from raytune_vlm.training.settings import EvalSettings
from raytune_vlm.training.target_metrics import require_metrics
from raytune_vlm.training.updates.supervised import Supervised

_LEASE_CHECK_SECONDS = 2  # less than the workers of a process that takes the folder over need to start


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
    untuned: str  # a file in which runs that start from the same model share its scores and predictions
    stream: Stream = stream_here
    signal: Callable[[], Signal] = lambda: Signal.NONE
    stopping: Callable[[], bool] = lambda: False  # asked during an evaluation, which `signal` is not
    peers: Peers = field(default_factory=Peers)
    sweep_metric: str | None = None  # in a trial, what each evaluation must give
    scoring_budget: Budget | None = None  # default: twice the training budget
    references: str = ""  # a folder in which such runs share the log-probabilities of their references
    lease: str = ""  # the driver's. Workers go on while it is paused, so they see for themselves that it holds.

    def __post_init__(self) -> None:
        self.task, self.train = self.engine.task, self.engine.train
        self.settings = self.train.by_phase()
        self.checkpoints = Checkpoints(self.run, self.peers, lambda text: self._tell(WarningEvent(text)))
        budgets = self.budget, self.scoring_budget or Budget(2 * self.budget)
        self.phases = Phases(self.engine, self.peers, self.plan, self.run, self.references, *budgets, self.stream)
        self._latest: tuple[int, Tally] | None = None
        self._non_ema: dict[str, Any] = {}  # what `_score_non_ema` gave at the same step
        self._spent = dict.fromkeys(("training", "waiting", "scoring", "saving"), 0.0)  # waiting is part of training
        self._to_zero = self.peers.on_first(RunFolder(self.run).decays_to_zero, "reading run.json")
        self._lease_checked = 0.0
        self.journal: Journal  # on rank 0 only

    def fit(self) -> dict[str, Any]:
        """Train from the latest checkpoint, and return what goes into result.json. Its times are this call's."""
        progress = self.checkpoints.restore(self.engine.state) or Progress()
        self._saved = progress.step
        self._write(lambda: self._open_journal(progress), "writing metrics.jsonl")
        if progress.step:
            self._tell(NoteEvent(f"Resuming from step {progress.step}."))
        try:
            self._advance(progress)
            result = self._finish(progress)
        except _Stopped:
            self._write(lambda: self.journal.flush(), "writing metrics.jsonl")
            result = {"status": "interrupted", "steps": progress.step, "before": progress.before}
        return result | {f"{stage}_seconds": seconds for stage, seconds in self._spent.items()}

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._spent[stage] += time.perf_counter() - started

    def _write(self, action: Callable[[], None], doing: str, often: bool = False) -> None:
        """Have rank 0 change the run's folder, if it is still ours."""

        def write() -> None:
            if not often or time.time() > self._lease_checked + _LEASE_CHECK_SECONDS:
                require_lease(self.lease)
                self._lease_checked = time.time()
            action()

        self.peers.on_first(write, doing)

    def _open_journal(self, progress: Progress) -> None:
        self.journal = Journal(self.run, progress.step, scored=not progress.scoring)
        if (lost := self.journal.lost) > 0:
            self._tell(WarningEvent(f"metrics.jsonl is damaged, and lacks {lost} step(s). Training is not affected."))
        if steps := self.phases.reference_steps:
            RunFolder(self.run).write_reference_steps(steps)

    def _advance(self, progress: Progress) -> None:
        self.phases.arrive(progress.step)
        with closing(self.phases.training_steps(progress.step + 1)) as steps:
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
                self.phases.arrive(progress.step + 1)
                self._train(steps)
                progress.step += 1
                self._after_step(progress)

    def _train(self, steps: Iterator[Step]) -> None:
        started = time.perf_counter()
        step = next(steps)
        waited = time.perf_counter() - started
        phase, done = self.plan.locate(step.number)
        lr = learning_rate(self.settings[phase], done + 1, self.plan.phases[phase].steps, self._to_zero)
        seeds = np.random.SeedSequence([self.train.seed, step.number, self.peers.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        if not (update := self.phases.updaters[phase](step, lr, self.settings[phase])).finite:
            names = [sample["id"] for samples in self.peers.gather(step.samples) for sample in samples]
            records = f"on the records {', '.join(names[:32])}{' and more' * (len(names) > 32)}"
            raise self._diverged(
                f"the loss or its gradient is not finite (NaN) at step {step.number}, {records}", step.number
            )
        if step.number == self.plan.steps and not self.splits["validation"] and not self.phases.is_finite(step):
            raise self._diverged(f"the loss is not finite (NaN) after step {step.number}", step.number + 1)
        waited, seconds = float(self.peers.table([waited]).max()), time.perf_counter() - started
        self._spent["training"] += seconds
        self._spent["waiting"] += min(waited, seconds)  # the slowest rank's wait, which may have begun before our step
        line = {"step": step.number, "loss": update.loss, "lr": lr, "grad_norm": update.norm, **update.figures}
        line |= {"samples": update.samples, "tokens": update.tokens, "seconds": seconds}
        line |= {"samples_per_second": update.samples / seconds, "tokens_per_second": update.tokens / seconds}
        self._record(line | {"data_wait_seconds": waited})
        self._tell(ProgressEvent("Training", step.number, self.plan.steps, update.loss, update.figures.get("reward")))

    def _diverged(self, what: str, step: int) -> RunError:
        kept = f"The checkpoint of step {self._saved} is kept" if self._saved else "There is no checkpoint yet"
        return RunError(f"{what}. {kept}; {self._advice(step)}, with another output or --overwrite.")

    def _advice(self, step: int) -> str:
        """For a loss that is not finite. No update comes before the first, so the learning rate cannot be its cause."""
        if self.engine.layout.precision != "fp16":
            return "try a lower train.lr"
        return f"fp16 may have overflowed, so {WIDER_PRECISION}{', or try a lower train.lr' * (step > 1)}"

    def _after_step(self, progress: Progress) -> None:
        step = progress.step
        progress.scoring = bool(self.splits["validation"]) and is_scored(step, self.plan, self.scoring)
        # Before an evaluation too, since that can be long, and can run out of memory.
        is_kept = step in self.phases.reference_steps or step == self.plan.steps
        if progress.scoring or is_kept or step % self.train.checkpoint_every == 0:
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
        if (metric := self.train.best_metric) and progress.step > self.phases.unranked_steps:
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
            self._write(lambda: self.journal.flush(), "writing metrics.jsonl")
            self.phases.flush()
            keep = progress.ranked()[: self.train.keep_best] + self.phases.reference_steps
            self.checkpoints.save(self.engine.state, progress, keep)
        self._saved = progress.step

    def _evaluate(self, split: str, untrained: bool = False) -> Tally:
        with self._timed("scoring"):
            limit = {"validation": self.scoring.max_samples, "train": self.scoring.train_samples}.get(split)
            sets = self.plan.sets if split == "train" else self.splits[split]
            plan = Plan.once(sets, BATCH_SIZE * self.peers.world, limit)
            own, whole, progress = Tally(), Tally(), ProgressEvent(f"Scoring {split}", 0, sum(plan.phases[0].quotas))
            self._tell(progress)
            request = Request(predict=self.scoring.generate, max_new_tokens=self.scoring.max_new_tokens)
            for step in self.phases.scoring_steps(plan):
                if self.peers.any(self.stopping()):
                    raise _Stopped
                own.add(self.phases.tally(step, request, untrained))
                self._tell(replace(progress, done=min(step.number * BATCH_SIZE * self.peers.world, progress.total)))
            self.phases.flush()
            for part in self.peers.gather(own):
                whole.add(part)
            if split == "validation" and (arena := self.task.arena()):
                whole.episodes = self._play(arena)
            return whole

    def _play(self, arena: Arena) -> list[Line]:
        limits, told = (self.phases.scoring_budget.tokens, self.scoring.max_new_tokens), None
        with Player(arena, range(self.peers.rank, arena.count, self.peers.world)) as player:
            for done in play_on_ranks(Supervised(self.engine, self.peers), player, *limits):
                if self.peers.any(self.stopping()):
                    raise _Stopped
                if done != told:
                    self._tell(ProgressEvent("Playing episodes", told := done, arena.count))
        return in_order(line for lines in self.peers.gather(player.lines) for line in lines)

    def _score_untuned(self) -> dict[str, float]:
        entry = self.peers.on_first(lambda: checksums.read_json(self.untuned), "reading the cache")
        if not entry:
            entry = self._evaluate("validation", untrained=True).outcome(self.task)
            self.peers.on_first(lambda: checksums.write_json(self.untuned, entry), "writing the cache")
        metrics, uri = entry["metrics"], storage.join(self.run, UNTUNED_PREDICTIONS)
        if lines := entry["predictions"]:
            self._write(lambda: storage.write_lines(uri, lines), f"writing {UNTUNED_PREDICTIONS}")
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
                if lines := tally.episodes:
                    uri = storage.join(self.run, EPISODES)
                    self._write(lambda: storage.write_lines(uri, lines), f"writing {EPISODES}")
                if not math.isfinite(result["after"].get("loss", 0)):  # no later step has shown what the last one did
                    raise self._diverged(f"the loss is not finite (NaN) after step {chosen}", chosen + 1)
            if self.splits["test"]:
                tally = self._evaluate("test")
                result["test"] = tally.metrics(self.task)
                self._write_predictions("test_predictions.jsonl", tally)
            with self._timed("saving"):
                weights = self.engine.state.weights(keep=self.peers.rank == 0)
                self._write(lambda: self._write_weights(weights), "saving the weights")
        return finite(result | {"weights": self.engine.model.output_name})

    def _write_predictions(self, name: str, tally: Tally) -> None:
        if tally.predictions:
            uri = storage.join(self.run, name)
            self._write(lambda: storage.write_lines(uri, tally.in_order()), f"writing {name}")

    def _write_weights(self, weights: dict[str, torch.Tensor]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            try:
                self.engine.model.save(folder, weights)
            except (UserError, RunError):
                raise
            except Exception as error:  # on a full disk, tokenizers and safetensors raise no OSError
                raise RunError(
                    f"saving the weights by way of {folder} failed: {error}. Run again to resume."
                ) from error
            storage.copy_folder(folder, storage.join(self.run, self.engine.model.output_name))

    def _record(self, line: dict[str, Any]) -> None:
        self._write(lambda: self.journal.add(line), "writing metrics.jsonl", often=True)
        if "validation" in line:
            self._tell(EvaluationEvent(line["step"], self.plan.steps, finite(line["validation"])))

    def _tell(self, event: Event) -> None:
        if self.peers.rank == 0:
            self.sink(event)
