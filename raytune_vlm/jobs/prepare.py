"""The verbs `check` and `prepare`."""

from collections.abc import Iterable
from typing import Any

from raytune_vlm.jobs.estimates import estimate
from raytune_vlm.jobs.preparation import SPLITS, Preparation
from raytune_vlm.jobs.runtime import Runtime
from raytune_vlm.recipe import RecipeLike, load_recipe
from raytune_vlm.reporting.summary import leaks, sentences
from raytune_vlm.reporting.terminal import Terminal, quiet
from raytune_vlm.training.folder import RunFolder

__all__ = ["SPLITS", "Preparation", "check", "prepare", "summarise"]


def summarise(ready: Preparation) -> dict[str, Any]:
    """Of data that has been read and accepted. It warns of samples that leak."""
    summary = ready.summary() | estimate(ready)
    for text in leaks(summary):
        ready.sink({"kind": "warning", "text": text})
    return summary


def _show(terminal: Terminal, summary: dict[str, Any]) -> None:
    header = ["", "samples", "fewest tokens", "mean", "most"]
    terminal.table(header, [[split, *figures.values()] for split, figures in summary["splits"].items()])
    terminal.say("\n".join(sentences(summary)))


def _read_all(ready: Preparation) -> dict[str, Any]:
    ready.require_shared(output=False)
    ready.read()
    folder = RunFolder(ready.recipe.output)
    ready.accept(folder.path("rejects.jsonl") if ready.rejects and not folder.record() else None)
    return summarise(ready)


def check(recipe: RecipeLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Check a recipe and its data without loading weights. Returns counts, lengths, rejects and estimates."""
    loaded = load_recipe(recipe, overrides)
    with quiet() as (terminal, _), Runtime(loaded.scale) as runtime:
        summary = _read_all(Preparation(loaded, runtime, terminal, use_ray=False))
        _show(terminal, summary)
    return summary


def prepare(recipe: RecipeLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Build the shards and features that training would. Returns what `check` does."""
    loaded = load_recipe(recipe, overrides)
    with quiet() as (terminal, _), Runtime(loaded.scale) as runtime:
        ready = Preparation(loaded, runtime, terminal)
        summary = _read_all(ready)
        ready.encode(ready.visits())
        _show(terminal, summary)
        terminal.say(f"Shards and features are in {loaded.data.cache}")
    return summary
