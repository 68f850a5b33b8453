"""The model and the settings that a report names, from the recipe that its folder holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from raytune_vlm import storage
from raytune_vlm.settings import flatten
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.yaml_text import parse_yaml

_SHOWN = (
    *("model.revision", "model.init_from", "model.llm", "model.quantization", "model.parts.*", "model.processor.*"),
    *("lora.rank", "lora.alpha", "lora.dropout"),
    *(f"objective.{key}" for key in ("name", "loss_type", "beta", "rollouts", "temperature")),
    *(f"train.{key}" for key in ("epochs", "max_steps", "global_batch_size", "lr", "schedule", "seed")),
    *("scale.workers", "scale.zero", "data.validation_share", "data.*.[01].path"),
)


@dataclass(frozen=True)
class Setup:
    model: str
    task: str
    shown: dict[str, Any]
    text: str  # the whole recipe


def read_setup(folder: RunFolder, result: Mapping[str, Any]) -> Setup | None:
    """A sweep's is its best trial's. Until it has one, what it searches has no one value."""
    best = result.get("best")
    if not storage.exists(file := folder.path(*(("trials", best["id"]) if best else ()), "recipe.yaml")):
        return None
    text = storage.read(file).decode()  # it is saved without secrets
    recipe = parse_yaml(text, file)
    settings = dict(flatten(recipe))
    searched = list(recipe["tune"]["space"]) if result.get("trials") else []
    settings |= best["params"] if best else dict.fromkeys(searched, "searched")
    keys = [key for pattern in _SHOWN for key in settings if fnmatchcase(key, pattern)] + searched
    unused = {"train.epochs"} if settings.get("train.max_steps") else set()
    unused |= set() if settings.get("lora.rank") else {"lora.alpha", "lora.dropout"}
    shown = {key: settings[key] for key in keys if settings.get(key) is not None and key not in unused}
    shown |= {key: storage.name(value) for key, value in shown.items() if fnmatchcase(key, "data.*.path")}
    return Setup(settings["model.name"], recipe["task"], shown, text)
