"""What a job needs to know of its GPUs. Importing it loads no torch."""

import glob
import os
from typing import NamedTuple

from raytune_vlm.errors import UserError
from raytune_vlm.models.settings import Precision
from raytune_vlm.recipe import Recipe


class Card(NamedTuple):
    memory: int  # bytes
    has_bf16: bool


def installed() -> bool:
    """Whether this machine has an NVIDIA GPU that nobody has hidden, whatever the state of its driver."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return bool(glob.glob("/dev/nvidia[0-9]*")) and not hidden


def gpu_has_bf16() -> bool:
    import torch

    return torch.cuda.is_bf16_supported(including_emulation=False)


def probe() -> Card | UserError:
    """This process's GPU. The error is returned, since Ray would wrap a raised one in its traceback."""
    import torch

    from raytune_vlm.models.gpu import card_bytes, use_gpu

    try:
        use_gpu(device := torch.device("cuda"))
    except UserError as error:
        return error
    return Card(card_bytes(device), gpu_has_bf16())


def precision(recipe: Recipe, card: Card) -> Precision:
    if recipe.train.precision != "auto":
        return recipe.train.precision
    return "bf16" if card.has_bf16 else "fp32" if recipe.make_task().overflows_fp16() else "fp16"
