"""The generic path, for models whose layers we do not lay a pack out for."""

from typing import Any

import torch

from raytune_vlm.lm.generate import continue_rows
from raytune_vlm.lm.model import LanguageModel, Prefill
from raytune_vlm.lm.processor_inputs import model_inputs
from raytune_vlm.models import head


class GenericModel(LanguageModel):
    """Through the model's own forward pass and `generate`: on padded rows of text, or on one sample with its images."""

    def log_probs(self, prefill: Prefill) -> torch.Tensor:
        batch, inputs = prefill.batch, prefill.inputs
        ids, given = inputs["ids"], inputs
        if prefill.encode and not batch.encodes and (generic := self.spec.tokeniser.generic):
            longer, arrays = generic.with_blank(batch.arrays["ids"][0])
            given = {name: torch.from_numpy(array).to(ids.device) for name, array in arrays.items()}
            ids = torch.from_numpy(longer[None]).to(ids.device)
        images = self._typed(model_inputs(given))
        logits = self.net(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **images).logits
        return head.log_probs(logits.flatten(0, 1)[inputs["label_at"]], inputs["label_ids"])

    def generate(self, prefill: Prefill, max_new_tokens: int, any_rank: Any = bool) -> list[list[int]]:
        lengths = prefill.batch.info["prompt_lengths"]
        prompts = [row[:length] for row, length in zip(prefill.inputs["ids"], lengths, strict=True)]
        images = self._typed(model_inputs(prefill.inputs, len(prompts[0])))
        return continue_rows(self.net, prompts, self.stop_ids, max_new_tokens, self.placement.sharded, **images)

    def _typed(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: value.to(self.dtype) if value.is_floating_point() else value for name, value in inputs.items()}
