"""The generic path, for models whose layers we do not lay a pack out for."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from raytune_vlm.lm.drafts import Draft
from raytune_vlm.lm.generate import continue_rows
from raytune_vlm.lm.model import LanguageModel, Prefill, answered_rows
from raytune_vlm.lm.processor_inputs import PER_IMAGE, PER_TOKEN, model_inputs
from raytune_vlm.models import head
from raytune_vlm.models.tensors import upload


class GenericModel(LanguageModel):
    """Through the model's own forward pass and `generate`, on padded rows."""

    def log_probs(self, prefill: Prefill, temperature: float = 1.0) -> torch.Tensor:
        batch, inputs = prefill.batch, prefill.inputs
        ids, places, given = inputs["ids"], inputs["label_at"], inputs
        width = ids.shape[1]
        seen = np.arange(width) < np.array(batch.info["lengths"])[:, None]
        if prefill.encode and not batch.encodes and (generic := self.spec.tokeniser.generic):
            longer, arrays = generic.with_blank(batch.arrays["ids"])
            given = {name: upload(array, ids.device) for name, array in arrays.items()}
            ids, seen = upload(longer, ids.device), np.ones(longer.shape, bool)
            places = places // width * ids.shape[1] + places % width
        others = self._typed(model_inputs(given, PER_IMAGE) | model_inputs(given, PER_TOKEN))
        mask = upload(seen.astype(np.int64), ids.device)
        with self._head_only_at(places, ids.shape) as narrowed:
            logits = self.net(input_ids=ids, attention_mask=mask, use_cache=False, **others).logits.flatten(0, 1)
        return head.log_probs(logits if narrowed else logits[places], inputs["label_ids"], temperature)

    @functools.cached_property
    def _narrows(self) -> bool:
        """A model that takes `logits_to_keep` does nothing after its head that depends on a token's place."""
        return self.spec.fast.label_logits and "logits_to_keep" in inspect.signature(self.net.forward).parameters

    @contextmanager
    def _head_only_at(self, places: torch.Tensor, shape: torch.Size) -> Iterator[list[bool]]:
        """The forward pass still caps or scales the logits. `logits_to_keep` would keep the same in every row."""
        narrowed: list[bool] = []

        def narrow(module: Any, given: tuple[Any, ...]) -> Any:
            if given and given[0].shape[:-1] == shape:
                narrowed.append(True)
                return given[0].flatten(0, 1).index_select(0, places)[None], *given[1:]
            return None

        module = self.net.get_output_embeddings() if self._narrows else None
        with module.register_forward_pre_hook(narrow) if module is not None else nullcontext():
            yield narrowed

    def _finish(self, prefill: Prefill, drafts: Sequence[Sequence[Draft]], any_rank: Any) -> None:
        """The batch runs once for each answer to a prompt: only the model knows how to repeat its inputs."""

        def prompts(rows: torch.Tensor) -> list[torch.Tensor]:
            return [row[:length] for row, length in zip(rows, prefill.batch.info["prompt_lengths"], strict=True)]

        others = model_inputs(prefill.inputs, PER_IMAGE) | {
            name: torch.nn.utils.rnn.pad_sequence(prompts(rows), batch_first=True, padding_side="left")
            for name, rows in model_inputs(prefill.inputs, PER_TOKEN).items()
        }
        ids, ending = prompts(prefill.inputs["ids"]), (self.stop_ids[0], self.placement.sharded)
        waiting = {row: list(own) for row, own in zip(answered_rows(prefill.batch), drafts, strict=True)}
        while any_rank(any(waiting.values())):
            now = [own.pop(0) if (own := waiting.get(row)) else None for row in range(len(ids))]
            continue_rows(self.net, ids, now, *ending, **self._typed(others))

    def _typed(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: value.to(self.dtype) if value.is_floating_point() else value for name, value in inputs.items()}
