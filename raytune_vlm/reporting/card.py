"""An export's model card. It names only chosen settings, so that no path, record or secret gets into it."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from raytune_vlm import storage
from raytune_vlm.models.files import is_hub_name
from raytune_vlm.objectives.settings import Objective
from raytune_vlm.reporting.text import number, objective_names
from raytune_vlm.settings import flatten

_SHOWN = ("lora.rank", "lora.alpha", "model.quantization", "train.global_batch_size", "train.lr", "train.seed")
_OF_OBJECTIVE = ("objective", "objective.loss_type", "objective.beta", "objective.rollouts", "objective.temperature")


def _table(head: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(number, line))} |" for line in lines)


def write_card(
    folder: str,
    recipe: Mapping[str, Any],
    step: int,
    scores: Mapping[str, Mapping[str, Any]],
    notes: Sequence[str],
    objectives: Sequence[Objective] = (),
) -> None:
    """`scores` has each stage's metrics, such as those under `before`."""
    adapter, settings = storage.read_json(os.path.join(folder, "adapter_config.json")), dict(flatten(recipe))
    settings |= {"lora.rank": adapter["r"], "lora.alpha": adapter["lora_alpha"]} if adapter else {}
    base = adapter["base_model_name_or_path"] if adapter else settings["model.name"]
    base = base if is_hub_name(base) and "/" in base else None  # a graph's preset is no model on the hub
    about = {"library_name": "peft" if adapter else "transformers", "base_model": base, "tags": ["raytune_vlm"]}
    kind, start = "A LoRA adapter" if adapter else "A model", f", from `{base}`" if base else ""
    settings["objective"] = objective_names(objectives) or None
    shown = [key for key in (*_OF_OBJECTIVE, *_SHOWN) if settings.get(key) is not None]
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in about.items() if value})}---",
        f"# {kind} for the task `{recipe['task']}`",
        f"Trained with raytune_vlm for {step:,} steps{start}.",
        _table(["Setting", "Value"], [(f"`{key}`", settings[key]) for key in shown]),
    ]
    if metrics := list(dict.fromkeys(name for one in scores.values() for name in one)):
        rows = [[f"`{name}`", *(one.get(name) for one in scores.values())] for name in metrics]
        parts += ["## Scores", "As measured in the run, on its own data.", _table(["", *scores], rows)]
    parts += ["## Notes", "\n".join(f"- {note}" for note in notes)] if notes else []
    storage.write(os.path.join(folder, "README.md"), "\n\n".join(parts).encode() + b"\n")
