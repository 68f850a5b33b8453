"""report.html: a run's scores, curves, time and predictions, or a sweep's trials."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from raytune_vlm.reporting.charts import Chart, curve_chart, scatter_chart
from raytune_vlm.reporting.episodes import choose_replays
from raytune_vlm.reporting.examples import Scored, choose_examples
from raytune_vlm.reporting.pages import write_page
from raytune_vlm.reporting.rollouts import choose_groups
from raytune_vlm.reporting.setup import read_setup
from raytune_vlm.reporting.text import number, objective_names
from raytune_vlm.training.folder import EPISODES, UNTUNED_PREDICTIONS, RunFolder
from raytune_vlm.training.journal import curves, read_metrics

STAGES = ("before", "plain", "after", "test")
_REWARDED = ("reward", "zero_spread", "truncated", "rollout_tokens", "kl", "clipped", "logged_")
_DRAWN = ("loss", "lr", "grad_norm", "tokens_per_second", *_REWARDED)  # how the names of a step's curves begin
_CURVES = 100  # trials whose curves are drawn, from the top of the leaderboard
_COLOURS = 8  # trials with a colour of their own; the rest share the next one


def _place(name: str) -> tuple[bool, ...]:
    """Rewards come first, since under GRPO the loss stays near 0."""
    rewarded = name.rpartition("/")[2] in ("reward", "reward_accuracy", "reward_margin")
    return not rewarded, not name.startswith(_REWARDED), not name.startswith("loss"), "/" not in name


def _series(run: str) -> dict[str, list[tuple[float, float]]]:
    series = defaultdict(list)
    for line in read_metrics(run):
        for name, value in curves(line).items():
            if name.startswith(_DRAWN) or "/" in name:
                series[name].append((line["step"], value))
    return {name: series[name] for name in sorted(series, key=_place)}


def _time_spent(results: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Seconds by activity, added over these runs."""
    spent: Counter[str] = Counter()
    for result in results:
        spent.update({key.removesuffix("_seconds"): value for key, value in result.items() if "seconds" in key})
    inside = sum(spent[key] for key in ("encoding", "training", "scoring", "saving"))
    parts = {
        "Reading data": spent["reading"],
        "Encoding images": spent["encoding"],
        "Starting workers and loading the model": spent["seconds"] - inside,
        "Training": spent["training"] - spent["waiting"],
        "Waiting for data": spent["waiting"],
        "Scoring": spent["scoring"],
        "Saving": spent["saving"],
    }
    return {name: seconds for name, seconds in parts.items() if seconds >= 0.05} if spent["training"] else {}


def _trial_curves(folder: RunFolder, result: Mapping[str, Any], colours: Mapping[str, int]) -> list[Chart]:
    series = {trial["id"]: _series(folder.path("trials", trial["id"])) for trial in result["trials"][:_CURVES]}
    names = dict.fromkeys([f"validation/{result['metric']}", "validation/loss", "loss", "reward", "reward_accuracy"])
    by_trial = {name: {trial: one.get(name, []) for trial, one in series.items()} for name in names}
    return [curve_chart(name, one, colours) for name, one in by_trial.items() if any(one.values())]


def _parameter_charts(result: Mapping[str, Any], colours: Mapping[str, int]) -> list[Chart]:
    metric, points = result["metric"], defaultdict(list)
    for trial in result["trials"]:
        for key, value in trial["params"].items() if trial["metrics"].get(metric) is not None else ():
            score = trial["metrics"][metric]
            hint = f"{trial['id']}, {trial['status']}: {number(value)} gives {number(score)}"
            look = {"colour": colours[trial["id"]], "hollow": trial["status"] != "finished", "hint": hint}
            points[key].append((value, score, look))
    return [scatter_chart(f"{metric} by {key}", key, some) for key, some in points.items()]


def write_report(folder: RunFolder, result: Mapping[str, Any], scored: Scored | None = None) -> None:
    """With `scored`, the predictions are ranked and shown with their pictures."""
    stages = {stage: result[stage] for stage in STAGES if result.get(stage)}
    values: dict[str, Any]
    if trials := result.get("trials"):
        colours = {trial["id"]: min(place, _COLOURS) for place, trial in enumerate(trials)}
        results = [RunFolder(folder.path("trials", trial["id"])).result() or {} for trial in trials]
        values = {
            "colours": colours,
            "seconds": [one.get("seconds") for one in results],
            "charts": _trial_curves(folder, result, colours),
            "parameters": _parameter_charts(result, colours),
            "spent": _time_spent(results),
        }
    else:
        charts = [curve_chart(name, {name: points}) for name, points in _series(folder.uri).items()]
        values = {"charts": charts, "spent": _time_spent([result])}
    played = folder.path(*(("trials", best["id"]) if (best := result.get("best")) else ()), EPISODES)
    write_page(
        folder.path("report.html"),
        "report",
        folder.uri,
        result=result,
        setup=read_setup(folder, result),
        stages=stages,
        metrics=list(dict.fromkeys(name for scores in stages.values() for name in scores)),
        directions=scored.task.directions if scored else {"loss": "min"},
        examples=choose_examples(folder.path("predictions.jsonl"), scored, folder.path(UNTUNED_PREDICTIONS)),
        replays=choose_replays(played, scored),
        groups=choose_groups(folder.path("rollouts"), result.get("steps", 0), scored),
        objectives=objective_names(scored.task.objectives, " of ") if scored and not trials else "",
        **values,
    )
