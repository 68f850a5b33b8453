"""The auxiliary loss that spreads a mixture's tokens over its experts."""

from typing import Any

import numpy as np
import torch

from raytune_vlm.data.batches import Batch
from raytune_vlm.errors import UserError
from raytune_vlm.models.tensors import upload


class Balance:
    """transformers' load-balancing loss, taken of each sample alone, so that it does not depend on the packing."""

    def __init__(self, decoder: Any) -> None:
        self._chosen = decoder.config.num_experts_per_tok
        self._logits: list[torch.Tensor] = []
        decoder.register_forward_hook(self._keep)

    def _keep(self, decoder: Any, inputs: Any, output: Any) -> None:
        self._logits = output.router_logits  # [places, experts] for each layer that routes

    def __call__(self, batch: Batch, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """Summed over the samples of the batch that was decoded last."""
        layers, self._logits = self._logits, []
        if "kept" in inputs:
            raise UserError("the routers' auxiliary loss needs every token in every layer; switch gui.selection off")
        if not batch.weights:  # a filler, whose backward pass must meet the same modules, for ZeRO-3's sake
            return torch.cat(layers).float().mean()
        routing = torch.stack(layers).softmax(-1)  # [layers, places, experts]
        taken = torch.zeros_like(routing).scatter_(-1, routing.topk(self._chosen).indices, 1)
        lengths = np.array(batch.info["lengths"])
        sample = upload(np.repeat(np.arange(len(lengths)), lengths), routing.device)

        def means(values: torch.Tensor) -> torch.Tensor:
            on_paths = values.mean(0, dtype=torch.float32).index_select(0, inputs["paths"])
            sums = on_paths.new_zeros(len(lengths), on_paths.shape[1]).index_add(0, sample, on_paths)
            return sums / upload(lengths[:, None], routing.device)

        return routing.shape[-1] * (means(taken) * means(routing)).sum()
