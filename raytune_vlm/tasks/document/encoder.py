"""Runs Cream's frozen encoders, to fill the feature cache."""

from collections.abc import Sequence

import torch

from raytune_vlm.models.loading import DTYPES
from raytune_vlm.models.tensors import cached_form
from raytune_vlm.tasks.document.assemble import assemble
from raytune_vlm.tasks.document.blueprint import Blueprint
from raytune_vlm.tasks.protocol import Arrays, Placement


class FrozenEncoders:
    def __init__(self, plan: Blueprint, placement: Placement) -> None:
        self.cream, self.device = assemble(plan, DTYPES[placement.precision]), placement.device
        del self.cream.decoder
        self.cream.to(self.device)

    @torch.inference_mode()
    def __call__(self, pages: Sequence[Arrays]) -> list[Arrays]:
        return [self._encode(page) if page else {} for page in pages]

    def _encode(self, page: Arrays) -> Arrays:
        inputs = {name: torch.from_numpy(array).to(self.device)[None] for name, array in page.items()}
        name, encoder = ("aux", self.cream.read) if "items" in page else ("vision", self.cream.vision)
        return {name: cached_form(encoder(**inputs)[0])}
