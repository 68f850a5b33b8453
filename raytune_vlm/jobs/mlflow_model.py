"""An exported model as an MLflow `pyfunc` model. It holds only the export's files and a recipe, and no pickle."""

import json
import os
import shutil
import tempfile
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import RunError
from raytune_vlm.jobs.ray.runtime import environment
from raytune_vlm.jobs.run.answer import Answerer
from raytune_vlm.models.files import trained_on
from raytune_vlm.recipe import Recipe, load_recipe
from raytune_vlm.reporting.mlflow_sync import MlflowSync
from raytune_vlm.reporting.text import without_secrets
from raytune_vlm.training.folder import RunFolder

_RECIPE, _VERSION = "raytune_vlm.json", 1


def _for_answering(tree: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that only training and scoring use: they may need data or hardware that is not there."""
    kept = {"train": ("precision", "seed"), "eval": ("max_new_tokens",), "fast": (), "scale": (), "tune": ()}
    tree = tree | {name: {key: tree[name][key] for key in keys if key in tree[name]} for name, keys in kept.items()}
    model = tree["model"] | {"revision": None, "attention": tree["model"]["attention"].replace("flash", "auto")}
    return tree | {"model": model, "data": {"train": tree["data"]["train"][:1]}, "output": "/"}


def register_model(run: RunFolder, recipe: Recipe, exported: str, name: str) -> str:
    """Log a local export to the run's MLflow run and register it. Returns its `models:/` URI."""
    tree = _for_answering(recipe.to_dict())
    if storage.exists(os.path.join(exported, "adapter_config.json")):
        tree["model"]["name"] = trained_on(exported)[0]
    sync = MlflowSync(recipe.tracking, run.uri)
    import mlflow

    store = environment({"MLFLOW_TRACKING_URI": sync.uri})
    try:
        sync.sync(run, run.record() or {}, run.result())
        with store, tempfile.TemporaryDirectory() as scratch, mlflow.start_run(sync.run_ids[run.uri]):
            folder = shutil.copytree(exported, os.path.join(scratch, "export"), copy_function=os.symlink)
            storage.write_json(os.path.join(folder, _RECIPE), {"version": _VERSION, "recipe": tree})
            logged = mlflow.pyfunc.log_model(
                name="model", loader_module=__name__, data_path=folder, pip_requirements=[], registered_model_name=name
            )
    except mlflow.MlflowException as error:
        raise RunError(f"the export is written, but MLflow did not take it: {without_secrets(str(error))}") from None
    return f"models:/{name}/{logged.registered_model_version}"


class _Model:
    def __init__(self, recipe: Recipe) -> None:
        self._answer = Answerer(recipe)

    def predict(self, model_input: Any, params: Any = None) -> list[Any]:
        """Rows, or a DataFrame, with a `prompt` and perhaps a list of `images`."""
        rows = json.loads(model_input.to_json(orient="records")) if hasattr(model_input, "to_json") else model_input
        return [self._answer(row["prompt"], row.get("images") or ())["prediction"] for row in rows]


def _load_pyfunc(folder: str) -> _Model:
    """MLflow calls this by name."""
    tree = _for_answering(storage.read_json(os.path.join(folder, _RECIPE))["recipe"])
    if storage.exists(os.path.join(folder, "adapter_config.json")):
        tree["model"]["init_from"] = folder
    else:
        tree["model"] |= {"name": folder, "init_from": None, "quantization": None}
    return _Model(load_recipe(tree))
