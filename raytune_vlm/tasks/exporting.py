"""What every task's `export` does alike: rebuilds the trained model, and holds the written one to its logits."""

from typing import Any

import torch

from raytune_vlm.errors import RunError
from raytune_vlm.tasks.protocol import Placement, Task

CPU = torch.device("cpu")
TOLERANCE = 1e-3  # of the largest logit


def trained_model(task: Task) -> Any:
    """The model of a task that starts from a run's weights, in fp32 on the CPU."""
    model = task.build(Placement(CPU, "fp32")).eval()
    model.load_state_dict(model.initial_weights(), strict=False)
    return model


def check_logits(exported: torch.Tensor, trained: torch.Tensor, tolerance: float = TOLERANCE) -> float:
    """The largest difference. Raises RunError where it is over the tolerance, or NaN."""
    error = float((exported - trained).abs().max())
    if not error <= tolerance * float(trained.abs().max()):
        raise RunError(f"the exported model's logits differ from the trained model's by {error:.3g}")
    return error
