"""Fine-tune GUI agents, document readers, chat models and graph transformers. Each verb is a function here."""

import importlib
from typing import TYPE_CHECKING, Any

from raytune_vlm import former_names, release
from raytune_vlm.errors import RunError, UserError

if TYPE_CHECKING:
    from raytune_vlm.jobs.run.answer import load_predictor
    from raytune_vlm.jobs.verbs.cache import cache
    from raytune_vlm.jobs.verbs.chat import chat
    from raytune_vlm.jobs.verbs.check import check, prepare
    from raytune_vlm.jobs.verbs.collect import collect
    from raytune_vlm.jobs.verbs.demo import demo
    from raytune_vlm.jobs.verbs.evaluate import evaluate
    from raytune_vlm.jobs.verbs.export import export
    from raytune_vlm.jobs.verbs.kuberay import kuberay
    from raytune_vlm.jobs.verbs.predict import predict, predict_input
    from raytune_vlm.jobs.verbs.preview import preview
    from raytune_vlm.jobs.verbs.serve import serve
    from raytune_vlm.jobs.verbs.train import train
    from raytune_vlm.jobs.verbs.tune import tune
    from raytune_vlm.recipe import Recipe, load_recipe

__version__ = release.VERSION
__all__ = ["Recipe", "RunError", "UserError", "load_predictor", "load_recipe", "predict_input"]
__all__ += ["chat", "check", "demo", "evaluate", "export", "kuberay", "predict", "prepare", "preview", "train", "tune"]
__all__ += ["cache", "collect", "serve"]
_HOMES = {
    "Recipe": "recipe",
    "load_recipe": "recipe",
    "predict_input": "jobs.verbs.predict",
    "prepare": "jobs.verbs.check",
    "load_predictor": "jobs.run.answer",
}
former_names.install()


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `--help` and Ray's loader processes start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'raytune_vlm' has no attribute '{name}'")
    return getattr(importlib.import_module(f"raytune_vlm.{_HOMES.get(name, f'jobs.verbs.{name}')}"), name)
