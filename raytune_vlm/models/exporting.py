"""What every task's `export` does alike: rebuilds the trained model, and holds the written one to its logits."""

from typing import Any

import torch

from raytune_vlm.errors import RunError
from raytune_vlm.models.settings import Placement

CPU = torch.device("cpu")
ON_CPU = Placement(CPU, "fp32")
TOLERANCE = 1e-3  # of the largest logit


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
