"""Moves arrays to a device, and features into the cache."""

from collections.abc import Container

import numpy as np
import torch

from raytune_vlm.data.batches import Batch


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """To the device without making the host wait."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def on_device(batch: Batch, device: torch.device, but: Container[str] = ()) -> dict[str, torch.Tensor]:
    tensors = batch.pinned or {name: torch.from_numpy(array) for name, array in batch.arrays.items()}
    return {name: tensor if name in but else tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}


def cached_form(features: torch.Tensor) -> np.ndarray:
    """For the feature cache. NumPy lacks bf16, so its bits are kept as int16, which `view` turns back."""
    return (features.view(torch.int16) if features.dtype == torch.bfloat16 else features).cpu().numpy()
