"""The recipe that travels with an export, so that it can be prompted as it was trained."""

from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.files import trained_on
from raytune_vlm.recipe import Recipe, load_recipe
from raytune_vlm.settings import assign

FILE, _VERSION = "raytune_vlm.json", 1


def _for_answering(tree: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that only training and scoring use: they may need data or hardware that is not there."""
    kept = {"train": ("precision", "seed"), "eval": ("max_new_tokens",), "fast": (), "scale": (), "tune": ()}
    tree = tree | {name: {key: tree[name][key] for key in keys if key in tree[name]} for name, keys in kept.items()}
    model = tree["model"] | {"revision": None, "attention": tree["model"]["attention"].replace("flash", "auto")}
    return tree | {"model": model, "data": {"train": tree["data"]["train"][:1]}, "tracking": {}, "output": "/"}


def write_recipe(recipe: Recipe, folder: str) -> None:
    """Into an export. It may be published, so it names no path; the weights' own files name their base."""
    tree = recipe.to_dict()
    for key in recipe.paths():
        assign(tree, key, None)
    tree = _for_answering(tree)
    for source in tree["data"]["train"]:
        source |= {"path": "/", "dataset": None, "config": None, "revision": None}
    storage.write_json(storage.join(folder, FILE), {"version": _VERSION, "recipe": tree})


def read_recipe(folder: str) -> Recipe:
    """An export's, changed to start from the weights in it."""
    if (saved := storage.read_json(storage.join(folder, FILE))) is None:
        raise UserError(
            f"{folder} is not a run's folder, and has no {FILE} as an export has; export its run again, "
            "or give a recipe that names it in model.name or model.init_from"
        )
    if saved["version"] > _VERSION:
        raise UserError(f"{folder} was written by a later release; upgrade raytune_vlm")
    tree = _for_answering(saved["recipe"])
    if storage.exists(storage.join(folder, "adapter_config.json")):
        tree["model"] |= {"name": trained_on(folder)[0], "init_from": folder}
    else:
        tree["model"] |= {"name": folder, "init_from": None, "quantization": None}
    return load_recipe(tree)
