"""What every task's `export` does alike: rebuilds the trained model, and holds the written one to its logits."""

import fnmatch
import os
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any, cast

import torch

from raytune_vlm import storage
from raytune_vlm.errors import RunError
from raytune_vlm.models.files import find_model
from raytune_vlm.models.loading import DTYPES, load_model
from raytune_vlm.models.settings import ModelSettings, Placement, Precision

CPU = torch.device("cpu")
ON_CPU = Placement(CPU, "fp32")
TOLERANCE = 1e-3  # of the largest logit
_ROUNDING = 0.25  # the same for weights in 16 bits; it is there to catch an overflow


def with_weights(model: Any) -> Any:
    """A model that was built to start from a run's weights, with those loaded."""
    model.load_state_dict(model.initial_weights(), strict=False)
    return model.eval()


def check_logits(exported: torch.Tensor, trained: torch.Tensor, tolerance: float = TOLERANCE) -> float:
    """The largest difference. Raises RunError where it is over the tolerance, or NaN."""
    error = float((exported - trained).abs().max())
    if not error <= tolerance * float(trained.abs().max()):
        raise RunError(f"the exported model's logits differ from the trained model's by {error:.3g}")
    return error


def precision_of(config: Mapping[str, Any]) -> Precision:
    """That which a model's config.json says that its weights are stored in."""
    named = (part.get(key) for part in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    stored = f"torch.{next(filter(None, named), None)}"
    return cast(Precision, next((name for name, dtype in DTYPES.items() if str(dtype) == stored), "fp32"))


def load_written(folder: str, settings: ModelSettings, precision: Precision = "fp32") -> Any:
    """A whole model from a local folder, as plain transformers loads it."""
    written = settings.model_copy(update={"name": folder, "quantization": None, "init_from": None})
    return load_model(find_model(written), written, precision, CPU).eval()


@torch.no_grad()
def store_as(folder: str, settings: ModelSettings, precision: Precision, inputs: Mapping[str, Any]) -> list[str]:
    """Rewrites a whole model in this precision, and returns a note of what the rounding does to its logits."""
    if precision_of(storage.read_json(os.path.join(folder, "config.json"))) == precision:
        return []
    expected = load_written(folder, settings)(**inputs).logits
    with tempfile.TemporaryDirectory() as rounded:
        load_written(folder, settings, precision).save_pretrained(rounded)
        for name in fnmatch.filter(os.listdir(folder), "model*.safetensors*"):
            os.remove(os.path.join(folder, name))
        for name in set(os.listdir(rounded)) - {"generation_config.json"}:
            shutil.move(os.path.join(rounded, name), os.path.join(folder, name))
    try:
        error = check_logits(load_written(folder, settings)(**inputs).logits, expected, _ROUNDING)
    except RunError as fault:
        raise RunError(f"in {precision}, {fault}; export it with --dtype fp32") from None
    largest = float(expected.abs().max())
    return [f"Rounding its weights to {precision} moves the logits by up to {error:.1e}; the largest is {largest:.3g}."]
