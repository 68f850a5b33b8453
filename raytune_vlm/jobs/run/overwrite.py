"""`--overwrite`: finds what the earlier run in a folder wrote, and removes only that."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.files import earlier_weights, starting_model
from raytune_vlm.recipe import Recipe
from raytune_vlm.training.folder import EPISODES, UNTUNED_PREDICTIONS, RunFolder

_FILES = (  # the result first, so that a run which is partly removed does not count as finished
    *("result.json", "metrics.jsonl", "references.json", "predictions.jsonl", "test_predictions.jsonl"),
    *("rejects.jsonl", "report.html", "best.yaml", "train.log", UNTUNED_PREDICTIONS, EPISODES),
)
_IN_FOLDERS = {
    "checkpoints": r"step-\d{8,}",
    "predictions": r"step-\d{8,}-\w+\.jsonl",
    "rollouts": r"step-\d{8,}\.jsonl",
    "tensorboard": r"events\.out\.tfevents\.0",
}
_TRIAL_FILES = (
    "stopped-by-asha",
    "recipe.yaml",
    "run.json",
    "params.json",
)  # a top folder's own two are replaced instead


def _weights(folder: RunFolder) -> list[str]:
    with suppress(UserError):
        if name := (folder.result() or {}).get("weights"):
            return [name] if name in ("adapter", "model") else []
    return [name for name in ("adapter", "model") if not storage.exists(folder.path(name, "raytune_vlm.json"))]


def _trials(folder: RunFolder) -> list[RunFolder]:
    names = storage.listing(folder.path("trials"))
    return [RunFolder(folder.path("trials", name)) for name in names if re.fullmatch(r"trial-\d{4,}", name)]


def _written(folder: RunFolder) -> Iterator[str]:
    yield from map(folder.path, [*_FILES, *_weights(folder)])
    for inner, pattern in _IN_FOLDERS.items():
        names = storage.listing(folder.path(inner))
        yield from (folder.path(inner, name) for name in names if re.fullmatch(pattern, name))
    for trial in _trials(folder):
        yield from (*_written(trial), *map(trial.path, _TRIAL_FILES))


def _store(uri: str) -> str:
    return "file" if uri.startswith("/") else uri.partition("://")[0]


def _place(uri: str) -> str:
    """The same for every way of writing a path, and ending in a slash."""
    path = storage.locate(uri)[1]
    return f"{os.path.realpath(path) if storage.is_local(uri) else path}/"


def require_overwritable(recipe: Recipe) -> None:
    """Refuse where the new run, or any of its trials, needs something that would go."""
    folder = RunFolder(recipe.output)
    going = tuple(_place(uri) for uri in _written(folder) if storage.exists(uri))
    for one in (recipe, *recipe.variants()):
        needed = [*one.paths().items(), *(("model.init_from", uri) for uri in earlier_weights(one.model))]
        for key, uri in [*needed, ("model.init_from", starting_model(one.model)[0])]:
            if uri and _store(uri) == _store(folder.uri) and _place(uri).startswith(going):
                raise UserError(f"--overwrite would delete {uri}, which {key} needs; choose another output")


def remove_run(folder: RunFolder) -> None:
    """The caller holds the folder's lease, and writes its `run.json` and `recipe.yaml` next."""
    for trial in (trials := _trials(folder)):
        with trial.lease():  # `train` may be at work in it
            pass
    for uri in list(_written(folder)):
        storage.delete(uri)
    for uri in (one.path(name) for one in (*trials, folder) for name in _IN_FOLDERS):
        _remove_if_empty(uri)
    for uri in (*(trial.uri for trial in trials), folder.path("trials")):
        _remove_if_empty(uri)


def _remove_if_empty(uri: str) -> None:
    if storage.is_local(uri):
        with suppress(OSError):
            os.rmdir(storage.locate(uri)[1])
