"""Keeps a worker's base model loaded from its encoding to its training, and from one trial to the next."""

from __future__ import annotations

import copy
import gc
from typing import TYPE_CHECKING, Any

import torch

from raytune_vlm.models.loading import load_model

if TYPE_CHECKING:
    from raytune_vlm.models.files import ModelFiles
    from raytune_vlm.models.settings import ModelSettings, Placement


class Resident:
    """It hands out models of their own whose weights are those of the one that it keeps, which never runs."""

    def __init__(self) -> None:
        self._wanted = ""
        self._key: object = None
        self._base: Any = None

    def keep_for(self, model_key: str) -> None:
        """Call it before each run. With an empty key, as at first, nothing is kept."""
        if model_key != self._wanted:
            self.release()
        self._wanted = model_key

    def release(self) -> None:
        """Call it also before any of the weights is changed."""
        if self._base is not None:
            self._key = self._base = None
            gc.collect()

    def parameters(self) -> list[torch.nn.Parameter]:
        return [] if self._base is None else list(self._base.parameters())

    def load(self, files: ModelFiles, settings: ModelSettings, placement: Placement) -> Any:
        how = settings.attention, settings.quantization, settings.double_quantization, settings.trust_remote_code
        key = files.weights_key, files.config, how, placement.precision, placement.device
        keeps = self._wanted and not placement.sharded and settings.quantization != "int8"  # those rearrange weights
        if key != self._key or not keeps:
            self.release()
            model = load_model(files, settings, placement.precision, placement.device)
            if not keeps:
                return model
            self._key, self._base = key, model if settings.quantization else model.to(placement.device)
        plain = torch.nn.Parameter
        return copy.deepcopy(self._base, {id(p): plain(p.data) if type(p) is plain else p for p in self.parameters()})


RESIDENT = Resident()
