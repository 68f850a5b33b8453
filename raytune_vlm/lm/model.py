"""A loaded language model. It gives the log-probabilities of labelled tokens, and generates; it knows no loss."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from raytune_vlm.data.batches import Batch
from raytune_vlm.errors import UserError
from raytune_vlm.lm.drafts import Detokeniser, Draft
from raytune_vlm.lm.encoder import speed_up_tower
from raytune_vlm.models import kernels, tuning
from raytune_vlm.models.footprint import FILL, MOST_TOKENS, PROCESS_BYTES
from raytune_vlm.models.gpu import card_bytes
from raytune_vlm.models.loading import DTYPES, load_model
from raytune_vlm.models.resident import RESIDENT
from raytune_vlm.models.tensors import on_device

if TYPE_CHECKING:
    from raytune_vlm.lm.spec import ModelSpec
    from raytune_vlm.models.settings import Placement


@dataclass
class Prefill:
    """A batch on the device, with whatever its log-probabilities and its generation share."""

    batch: Batch
    inputs: dict[str, torch.Tensor]
    encode: bool  # run the tower even with no image to encode, because another rank does
    hidden: Any = None  # [places, width]
    layout: Any = None
    cache: Any = None


def answered_rows(batch: Batch) -> Sequence[int]:
    """The row of each member. Branches of earlier answers, and a filler's row, are not among them."""
    return batch.info.get("scored", range(len(batch.info["lengths"])))[: len(batch.members)]


class LanguageModel(ABC):
    """Holds the transformers model as `net`, with its adapters. Saved weights have the names that they have in it."""

    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        self.spec, self.family, self.placement, self.dtype = spec, spec.family, placement, DTYPES[placement.precision]
        if placement.sharded and self.family.generic:
            raise UserError(f"scale.zero: stage 3 needs an image-text model's fast paths, but {spec.why_not_packed}")
        seed = torch.initial_seed()
        self.net = RESIDENT.load(spec.files, spec.model, placement)
        torch.manual_seed(seed)  # loading draws random numbers under ZeRO-3 only, and LoRA must start alike
        self.selection = tuning.select(self.net, self.family.towers_in(self.net), spec.model, spec.lora)
        if self.selection.full:
            RESIDENT.release()
        self.parts = tuning.apply(self.net, self.selection, spec.lora)
        self.encoder_trains = any(part in self.parts for part in self.family.towers)
        if not spec.why_not_packed:
            self.family.adapt(self.net.get_submodule(self.family.decoder))
        if placement.checkpointing:
            self.net.activation_checkpointing_enable({"use_reentrant": False})
            self.net.disable_input_require_grads()  # or frozen layers below the first trained one run backward too
        if spec.fast.fused_layers and not placement.sharded:
            kernels.fuse_lora(self.net)
        if spec.fast.fused_layers and not self.encoder_trains:
            speed_up_tower(self.net, self.family, placement)

    def prefill(self, batch: Batch, encode: bool = False, generating: bool = False) -> Prefill:
        return Prefill(batch, on_device(batch, self.placement.device, but=self.family.host_inputs), encode)

    def flush(self) -> None:
        """Write what it has gathered for the cache."""

    @abstractmethod
    def log_probs(self, prefill: Prefill, temperature: float = 1.0) -> torch.Tensor:
        """[labels] in fp32: those of each sample in turn, in the order of the batch's `members`."""

    def generate(
        self,
        prefill: Prefill,
        drafts: Sequence[Sequence[Draft]],
        max_new_tokens: int,
        any_rank: Callable[[bool], bool] = bool,
    ) -> None:
        """Write the drafts of each of the batch's members. The prefill must be for `generating`."""
        for row, own in zip(answered_rows(prefill.batch), drafts, strict=True):
            for draft in own:
                draft.begin(self.detokeniser, prefill.batch.info["prompt_lengths"][row], max_new_tokens)
        self._finish(prefill, drafts, any_rank)

    @abstractmethod
    def _finish(self, prefill: Prefill, drafts: Sequence[Sequence[Draft]], any_rank: Callable[[bool], bool]) -> None:
        """Add tokens to the drafts until each has ended."""

    @functools.cached_property
    def detokeniser(self) -> Detokeniser:
        return Detokeniser(self.spec.tokeniser, self.stop_ids, self.spec.options.json_schema)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        own = self.net.generation_config.eos_token_id
        return [*self.spec.tokeniser.stop_ids, *(own if isinstance(own, list) else [] if own is None else [own])]

    def token_budget(self) -> int:
        if self.placement.device.type == "cpu":
            return 1024
        # By the card's size rather than what is free now, so that a resumed run packs as the first did.
        room = card_bytes(self.placement.device) - PROCESS_BYTES
        for parameter in self.net.parameters():
            here = getattr(parameter, "ds_tensor", parameter)  # under ZeRO-3, this rank's shard
            room -= here.numel() * (here.element_size() + 18 * parameter.requires_grad) * (not here.is_cpu)
        how = self.dtype.itemsize, self.placement.checkpointing, self.placement.sharded
        held, sizes = self.spec.activations(self.net), range(MOST_TOKENS, 512, -64)
        return next((tokens for tokens in sizes if held.bytes_to_train(tokens, *how) <= FILL * room), 512)

    def initial_weights(self) -> dict[str, torch.Tensor]:
        from raytune_vlm.models import saving

        return saving.match_adapter(self.spec.adapter, self.net, self.spec.lora) if self.spec.adapter else {}

    def save(self, folder: str, weights: Mapping[str, torch.Tensor]) -> None:
        from raytune_vlm.models import saving

        spec = self.spec
        if spec.lora.rank:
            saving.write_adapter(folder, self.net, weights, self.selection, spec.lora, spec.files)
        else:  # on a fresh copy, because this one may be sharded
            whole = load_model(spec.files, spec.model, self.placement.precision, torch.device("cpu"))
            for name, tensor in weights.items():
                whole.get_parameter(name).data.copy_(tensor)
            whole.save_pretrained(folder)
            saving.add_stop_ids(folder, spec.tokeniser.stop_ids)
        spec.tokeniser.processor.save_pretrained(folder)
