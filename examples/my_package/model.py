"""The task's model: the mean of a text's trigram vectors, and a linear layer."""

from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load, save_file

from my_package.task import BUCKETS
from raytune_vlm import storage
from raytune_vlm.tasks.model import Request, TaskModel
from raytune_vlm.tasks.protocol import Batch, Placement


class Bag(TaskModel):
    def __init__(self, placement: Placement, width: int, labels: list[str], earlier: str | None) -> None:
        super().__init__(placement)
        self.labels, self.earlier = labels, earlier
        self.embed = torch.nn.EmbeddingBag(BUCKETS, width)
        torch.nn.init.zeros_(self.embed.weight)  # a trigram that training never saw says nothing
        self.head = torch.nn.Linear(width, len(labels))

    def forward(self, batch: Batch, request: Request) -> tuple[dict[str, torch.Tensor], list[Any]]:
        inputs = self.on_device(batch)
        logits = self.head(self.embed(inputs["trigrams"], inputs["starts"]))  # [samples, labels]
        loss = torch.nn.functional.cross_entropy(logits.float(), inputs["labels"], reduction="sum")
        return {"loss": loss}, [self.labels[at] for at in logits.argmax(-1).tolist()] if request.predict else []

    def save(self, folder: str, weights: Mapping[str, torch.Tensor]) -> None:
        save_file(dict(weights), f"{folder}/weights.safetensors")

    def initial_weights(self) -> dict[str, torch.Tensor]:
        return load(storage.read(self.earlier)) if self.earlier else {}
