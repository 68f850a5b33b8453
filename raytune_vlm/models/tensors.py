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


def is_thin(x: torch.Tensor) -> bool:
    """Whether it has as few rows as a step of generation, where `thin_linear` takes half a CPU's usual time."""
    return x.device.type == "cpu" and x.dtype == torch.float32 and 2 <= x.shape[:-1].numel() <= 48


def thin_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """With the weight as the left factor."""
    product = (weight @ x.reshape(-1, x.shape[-1]).T).T.reshape(*x.shape[:-1], -1)
    output = product.clone(memory_format=torch.contiguous_format)
    return output if bias is None else output.add_(bias)
