"""A sweep's trials as its folder records them. That record, not Ray Tune's, is what a sweep resumes from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytune_vlm import storage
from raytune_vlm.recipe import Recipe
from raytune_vlm.search import Params
from raytune_vlm.training.folder import UNTUNED_PREDICTIONS, RunFolder
from raytune_vlm.training.journal import read_metrics

ENDED = ("finished", "stopped", "failed")


@dataclass(frozen=True)
class Trial:
    id: str
    params: Params
    folder: RunFolder

    def status(self) -> str:
        return (self.folder.result() or {}).get("status", "interrupted")

    def evaluations(self) -> list[dict[str, Any]]:
        return [line for line in read_metrics(self.folder.uri) if line["step"] and "validation" in line]

    def metrics(self) -> dict[str, Any]:
        """Of its final weights; or else the last that it reached."""
        after = (self.folder.result() or {}).get("after")
        return after or next((line["validation"] for line in reversed(self.evaluations())), {})

    def summary(self) -> dict[str, Any]:
        result = self.folder.result() or {}
        about = {"id": self.id, "status": self.status(), "params": self.params, "metrics": self.metrics()}
        return about | {key: result[key] for key in ("steps", "error") if key in result}


class Sweep:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.settings, self.folder = recipe, recipe.tune, RunFolder(recipe.output)
        self.sign = 1 if recipe.direction(recipe.tune.metric, "tune.metric") == "min" else -1

    def _trial(self, name: str, params: Params) -> Trial:
        return Trial(name, params, RunFolder(self.folder.path("trials", name)))

    def trials(self) -> list[Trial]:
        names = storage.listing(self.folder.path("trials"))
        stored = {name: storage.read_json(self.folder.path("trials", name, "params.json")) for name in names}
        return [self._trial(name, params) for name, params in stored.items() if params is not None]

    def draft(self, number: int) -> Trial:
        """A new trial, not yet recorded."""
        earlier = self.trials() if self.settings.search == "optuna" else []
        history = [(trial.params, self.score(trial.metrics())) for trial in earlier if trial.status() in ENDED]
        return self._trial(f"trial-{number:04d}", self.settings.params(number, history))

    def record(self, trial: Trial) -> None:
        storage.write_json(trial.folder.path("params.json"), trial.params)

    def has_work(self) -> bool:
        trials = self.trials()
        return len(trials) < self.settings.count or any(trial.status() not in ENDED for trial in trials)

    def score(self, metrics: Mapping[str, Any]) -> float:
        """Lower is better, and a trial without a value is worst."""
        value = metrics.get(self.settings.metric)
        return 1e30 if value is None else self.sign * value

    def recipe_of(self, trial: Trial, output: str | None = None) -> Recipe:
        return self.recipe.with_params({**trial.params, "output": output or trial.folder.uri})

    def leaderboard(self) -> list[Trial]:
        """Finished trials first, each kind from best to worst."""
        order = {status: place for place, status in enumerate(("finished", "stopped", "interrupted", "failed"))}
        return sorted(self.trials(), key=lambda trial: (order[trial.status()], self.score(trial.metrics())))

    def conclude(self) -> dict[str, Any]:
        """Write best.yaml and the best weights, and return the sweep's part of result.json."""
        ranked = self.leaderboard()
        result: dict[str, Any] = {"metric": self.settings.metric, "trials": [t.summary() for t in ranked], "best": None}
        if not ranked or ranked[0].status() != "finished":
            return result
        best, theirs = ranked[0], ranked[0].folder.result() or {}
        beside = storage.join(storage.parent(self.folder.uri), f"{storage.name(self.folder.uri)}-best")
        storage.write(self.folder.path("best.yaml"), self.recipe_of(best, beside).to_yaml().encode())
        predictions = "predictions.jsonl", UNTUNED_PREDICTIONS
        for name in ("adapter", "model", *predictions):
            storage.delete(self.folder.path(name))
        storage.copy_folder(best.folder.path(theirs["weights"]), self.folder.path(theirs["weights"]))
        for name in (name for name in predictions if storage.exists(best.folder.path(name))):
            storage.copy(best.folder.path(name), self.folder.path(name))
        kept = {key: theirs[key] for key in ("steps", "before", "plain", "after", "test", "weights") if key in theirs}
        return result | kept | {"best": best.summary()}
