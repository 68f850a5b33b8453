"""The model side of the task protocol."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from raytune_vlm.data.batches import Batch
from raytune_vlm.lm.drafts import Draft
from raytune_vlm.models.tensors import cached_form, on_device

if TYPE_CHECKING:
    from raytune_vlm.models.settings import Placement

__all__ = ["Request", "TaskModel", "cached_form"]


@dataclass(frozen=True)
class Request:
    """How to run one batch."""

    encode: bool = False  # run the image encoder even with no image to encode, because another rank does
    predict: bool = False
    max_new_tokens: int = 0
    any_rank: Callable[[bool], bool] = bool  # ask before each pass of a loop, so that all ranks make as many
    drafts: Sequence[Sequence[Draft]] = ()  # each member's answers, which a model that generates writes
    # The rest is for language models.
    scores: bool = True  # compute the loss
    loss: Callable[[Batch, torch.Tensor], dict[str, torch.Tensor]] | None = None  # of the labels' log-probabilities
    temperature: float = 1.0  # of those

    def with_drafts(self, batch: Batch) -> "Request":
        """Where the caller gave none, a greedy one for each member."""
        return self if self.drafts else replace(self, drafts=[[Draft()] for _ in batch.members])

    def texts(self) -> list[str]:
        """Each member's first answer, once it is written."""
        return [own[0].completion.text for own in self.drafts if own[0].completion]


class TaskModel(torch.nn.Module):
    """The one root module that the engine wraps."""

    output_name = "model"  # the folder of the run that `save` fills

    def __init__(self, placement: "Placement") -> None:
        super().__init__()
        self.placement = placement
        self.parts: dict[str, list[torch.nn.Parameter]] = {}  # each must get gradients, or the run stops
        self.encoder_trains = False

    def forward(self, batch: Batch, request: Request) -> tuple[dict[str, torch.Tensor], list[Any]]:
        """Each loss term's sum and, where asked for, a JSON value predicted for each sample."""
        raise NotImplementedError

    def save(self, folder: str, weights: Mapping[str, torch.Tensor]) -> None:
        """Write the trainable parameters, given whole and by name, into a local folder. Runs on one rank."""
        raise NotImplementedError

    def initial_weights(self) -> dict[str, torch.Tensor]:
        """Values to start trainable parameters from, by name."""
        return {}

    def flush(self) -> None:
        """Write what it has gathered for the cache. Called with every checkpoint and evaluation."""

    def token_budget(self) -> int:
        """The size of a micro-batch that suits the device."""
        return 1024

    def on_device(self, batch: Batch) -> dict[str, torch.Tensor]:
        return on_device(batch, self.placement.device)
