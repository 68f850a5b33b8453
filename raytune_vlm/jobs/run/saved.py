"""The recipe that goes with a saved run: to resume it, or to use its weights or a checkpoint's."""

import os

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.recipe import Recipe, RecipeLike, absolute, load_recipe
from raytune_vlm.settings import parse_yaml
from raytune_vlm.training.folder import RunFolder


def with_its_split(recipe: Recipe, resuming: bool = True) -> Recipe:
    """With the `split_method` of the run in its output folder, or else of the one that it starts from.

    Another would score a model on records that it was trained on. A recipe that names a method keeps it.
    """
    start = recipe.model.init_from if recipe.data.validation_share else None
    runs = [recipe.output] * resuming + ([start, storage.parent(start)] if start else [])
    for run in () if recipe.data.split_method else runs:
        if all(storage.exists(storage.join(run, name)) for name in ("run.json", "recipe.yaml")):
            file = storage.join(run, "recipe.yaml")
            method = parse_yaml(storage.read(file), file)["data"].get("split_method", "rank")
            return recipe.model_copy(update={"data": recipe.data.model_copy(update={"split_method": method})})
    return recipe


def as_started(recipe: Recipe) -> Recipe:
    """With the split and the hub commit that the run in its output folder began on, unless it names them itself."""
    recipe = with_its_split(recipe)
    folder = RunFolder(recipe.output)
    if recipe.model.revision or not folder.record() or not storage.exists(file := folder.path("recipe.yaml")):
        return recipe
    then = parse_yaml(storage.read(file), file)["model"]
    return recipe.with_revision(then["revision"] if then["name"] == recipe.model.name else None)


def trained_recipe(run: str | os.PathLike[str]) -> tuple[Recipe, str]:
    """A finished run's recipe, changed to start from its weights; and the folder they are in."""
    folder = RunFolder(absolute(run))
    if not folder.record():
        raise UserError(f"{run} is not a run's folder")
    if (result := folder.result() or {}).get("status") != "finished":
        raise UserError(f"{run} has not finished; run its command again to resume it")
    recipe = load_recipe(folder.path("best.yaml" if "trials" in result else "recipe.yaml"))
    return starting_from(recipe, folder.uri), folder.path(result["weights"])


def starting_from(recipe: Recipe, run: str) -> Recipe:
    tree = recipe.to_dict()
    tree["model"] |= {"init_from": run, "revision": None}  # an adapter names its base and that one's commit
    return load_recipe(tree | {"tune": {}})


def run_folder(run: RecipeLike) -> RunFolder | None:
    is_run = isinstance(run, str | os.PathLike) and storage.is_folder(absolute(run))
    return RunFolder(absolute(str(run))) if is_run else None


def recipe_of(run: RecipeLike) -> RecipeLike:
    """A run's, with its weights; or a recipe as it is."""
    return trained_recipe(str(run))[0] if run_folder(run) else run


def checkpoint_of(run: RecipeLike, step: int) -> tuple[str, tuple[str, int]]:
    """The file of the recipe that a run started from, and its folder with the step."""
    from raytune_vlm.training.checkpoints import Kept

    if not (folder := run_folder(run)) or not folder.record():
        raise UserError(f"--step needs a run's folder, and {run} is not one")
    if step not in (kept := Kept(folder.uri).whole()):
        others = f"it has {', '.join(map(str, kept))}" if kept else "it has none; of a sweep, name a folder in trials/"
        raise UserError(f"--step: {run} has no checkpoint of step {step}; {others}")
    return folder.path("recipe.yaml"), (folder.uri, step)
