"""Fine-tune GUI agents, document readers, chat models and graph transformers. Each verb is a function here."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytune_vlm.errors import RunError, UserError
    from raytune_vlm.jobs.demo import demo
    from raytune_vlm.jobs.evaluate import evaluate, predict
    from raytune_vlm.jobs.export import export
    from raytune_vlm.jobs.kuberay import kuberay
    from raytune_vlm.jobs.prepare import check, prepare
    from raytune_vlm.jobs.preview import preview
    from raytune_vlm.jobs.train import train
    from raytune_vlm.jobs.tune import tune
    from raytune_vlm.recipe import Recipe, load_recipe

__all__ = [
    "Recipe",
    "RunError",
    "UserError",
    "check",
    "demo",
    "evaluate",
    "export",
    "kuberay",
    "load_recipe",
    "predict",
    "prepare",
    "preview",
    "train",
    "tune",
]

_HOMES = {
    "Recipe": "recipe",
    "load_recipe": "recipe",
    "RunError": "errors",
    "UserError": "errors",
    "check": "jobs.prepare",
    "predict": "jobs.evaluate",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `--help` and Ray's loader processes start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'raytune_vlm' has no attribute '{name}'")
    return getattr(importlib.import_module(f"raytune_vlm.{_HOMES.get(name, f'jobs.{name}')}"), name)
