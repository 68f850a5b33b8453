"""Readies a process for its GPU, or says why that cannot be used."""

import torch

from raytune_vlm.errors import UserError


def use_gpu(device: torch.device) -> None:
    """Does nothing for any other device."""
    if device.type != "cuda":
        return
    try:
        torch.ones(1, device=device).sum().item()  # a card that is too old fails only at its first kernel
    except (RuntimeError, AssertionError) as error:
        if "out of memory" in str(error):
            raise torch.OutOfMemoryError(str(error)) from None
        raise UserError(
            f"PyTorch {torch.__version__} cannot use the GPU: {str(error).strip().splitlines()[0]}\n"
            "A build for CUDA 13 needs NVIDIA driver 580 or later, and a T4 or later card. Update the driver, install "
            "a build of PyTorch that suits it, or set scale.device=cpu."
        ) from None
    # Hopper and Blackwell prefer cuDNN, which plans anew for each shape: every generated token and every image size.
    torch.backends.cuda.enable_cudnn_sdp(False)


def card_bytes(device: torch.device) -> int:
    """All the memory of a GPU; 0 for the CPU."""
    return 0 if device.type == "cpu" else torch.cuda.get_device_properties(device).total_memory
