"""An exported model as an MLflow `pyfunc` model. It holds only the export's files and a recipe, and no pickle."""

import json
import os
import shutil
import tempfile
from typing import Any

from raytune_vlm.credentials import without_secrets
from raytune_vlm.errors import RunError
from raytune_vlm.jobs.ray.runtime import environment
from raytune_vlm.jobs.run.answer import Answerer
from raytune_vlm.jobs.run.exported import read_recipe
from raytune_vlm.recipe import Recipe
from raytune_vlm.reporting.mlflow_sync import MlflowSync
from raytune_vlm.training.folder import RunFolder


def register_model(run: RunFolder, recipe: Recipe, exported: str, name: str) -> str:
    """Log a local export to the run's MLflow run and register it. Returns its `models:/` URI."""
    sync = MlflowSync(recipe.tracking, run.uri)
    import mlflow

    store = environment({"MLFLOW_TRACKING_URI": sync.uri})
    try:
        sync.sync(run, run.record() or {}, run.result())
        with store, tempfile.TemporaryDirectory() as scratch, mlflow.start_run(sync.run_ids[run.uri]):
            folder = shutil.copytree(exported, os.path.join(scratch, "export"), copy_function=os.symlink)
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
    return _Model(read_recipe(folder))
