"""The recipe that travels with an export, so that it can be prompted as it was trained."""

from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.files import trained_on
from raytune_vlm.recipe import Recipe, load_recipe
from raytune_vlm.settings import PATH

FILE, _VERSION = "raytune_vlm.json", 1


def _for_answering(tree: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that only training and scoring use: they may need data or hardware that is not there."""
    kept = {"train": ("precision", "seed"), "eval": ("max_new_tokens",), "fast": (), "scale": (), "tune": ()}
    tree = tree | {name: {key: tree[name][key] for key in keys if key in tree[name]} for name, keys in kept.items()}
    model = tree["model"] | {"revision": None, "attention": tree["model"]["attention"].replace("flash", "auto")}
    return tree | {"model": model, "data": {"train": tree["data"]["train"][:1]}, "tracking": {}, "output": "/"}


def _is_adapter(folder: str) -> bool:
    return storage.exists(storage.join(folder, "adapter_config.json"))


def write_recipe(recipe: Recipe, folder: str) -> None:
    """Into an export. It may be published, so it does not say where the data, the run or the trackers are."""
    tree = _for_answering(recipe.to_dict())
    tree["model"] |= {"name": trained_on(folder)[0] if _is_adapter(folder) else "/", "init_from": None}
    for source, given in zip(tree["data"]["train"], recipe.data.train, strict=False):
        source |= dict.fromkeys(source.keys() & {*given.declared(PATH), "dataset", "config", "revision"})
        source["path"] = "/"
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
    whole = {"name": folder, "init_from": None, "quantization": None}
    tree["model"] |= {"init_from": folder} if _is_adapter(folder) else whole
    return load_recipe(tree)
