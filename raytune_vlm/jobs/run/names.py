"""The names under which runs are served."""

import os
from collections.abc import Iterable, Sequence

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.recipe import RecipeLike, absolute, load_recipe


def listed(runs: RecipeLike | Sequence[RecipeLike]) -> list[RecipeLike]:
    if not isinstance(runs, Sequence) or isinstance(runs, str):
        return [runs]
    if not runs:
        raise UserError("name at least one run")
    return list(runs)


def is_recipe(run: RecipeLike) -> bool:
    """By its spelling alone, since a store may be out of reach."""
    return not isinstance(run, str | os.PathLike) or str(run).lower().endswith((".yaml", ".yml"))


def by_name(runs: Iterable[RecipeLike]) -> dict[str, RecipeLike]:
    """A folder's own name, or a recipe file's without its ending."""
    named: dict[str, RecipeLike] = {}
    for run in runs:
        name = storage.name(absolute(run) if isinstance(run, str | os.PathLike) else load_recipe(run).output)
        if name.lower().endswith((".yaml", ".yml")):
            name = name.rpartition(".")[0]
        if name in named:
            raise UserError(f"two of the runs would be served as '{name}'; rename one's folder, or link to it")
        named[name] = run
    return named
