"""A language model in the loop: its log-probabilities go to the objective, and its answers to the scorer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from raytune_vlm.data.batches import Batch
from raytune_vlm.lm.balance import Balance
from raytune_vlm.lm.model import LanguageModel, Prefill
from raytune_vlm.objectives import sft
from raytune_vlm.tasks.model import Request, TaskModel


class LanguageTaskModel(TaskModel):
    def __init__(self, lm: LanguageModel, save_extras: Callable[[str], None], balances: bool = False) -> None:
        super().__init__(lm.placement)
        self.lm, self.net, self.parts, self.encoder_trains = lm, lm.net, lm.parts, lm.encoder_trains
        self.output_name, self._save_extras = "adapter" if lm.spec.lora.rank else "model", save_extras
        self._balance = Balance(lm.net.get_submodule(lm.family.decoder)) if balances else None

    def forward(self, batch: Batch, request: Request) -> tuple[dict[str, torch.Tensor], list[Any]]:
        prefill = self.lm.prefill(batch, request.encode, generating=request.predict)
        terms = self._loss(prefill, request) if request.scores else {}
        if self._balance:
            terms["balance"] = self._balance(batch, prefill.inputs)
        if not request.predict:
            return terms, []
        request = request.with_drafts(batch)
        self.lm.generate(prefill, request.drafts, request.max_new_tokens, request.any_rank)
        return terms, request.texts()

    def _loss(self, prefill: Prefill, request: Request) -> dict[str, torch.Tensor]:
        log_probs, weights = self.lm.log_probs(prefill, request.temperature), prefill.inputs.get("label_weights")
        if request.loss:
            return request.loss(prefill.batch, log_probs if weights is None else log_probs * weights)
        return {"loss": sft.loss(log_probs, weights)}

    def flush(self) -> None:
        self.lm.flush()

    def token_budget(self) -> int:
        return self.lm.token_budget()

    def initial_weights(self) -> dict[str, torch.Tensor]:
        return {f"net.{name}": tensor for name, tensor in self.lm.initial_weights().items()}

    def save(self, folder: str, weights: Mapping[str, torch.Tensor]) -> None:
        self.lm.save(folder, {name.removeprefix("net."): tensor for name, tensor in weights.items()})
        self._save_extras(folder)
