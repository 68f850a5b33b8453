"""The fast path: embed a pack, put in the images, decode it once, and take the head only where it is needed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import PIL.Image
import torch
from transformers import DynamicCache

from raytune_vlm.data.batches import Batch
from raytune_vlm.errors import UserError
from raytune_vlm.lm.drafts import Draft
from raytune_vlm.lm.generate import continue_pack
from raytune_vlm.lm.model import LanguageModel, Prefill, answered_rows
from raytune_vlm.models import attention, head, kernels, recurrence, whole_layer
from raytune_vlm.models.decoding import Decoding

if TYPE_CHECKING:
    from raytune_vlm.lm.spec import ModelSpec
    from raytune_vlm.models.settings import Placement


def paths_of(batch: Batch) -> list[np.ndarray]:
    return np.split(batch.arrays["paths"], np.cumsum(batch.info["lengths"])[:-1])


def prompts_of(batch: Batch) -> list[np.ndarray]:
    """One is always run, to keep step with other ranks."""
    paths = paths_of(batch)
    return [paths[row][: batch.info["prompt_lengths"][row]] for row in answered_rows(batch) or [0]]


@dataclass
class Layout:
    """How tokens mix. The decoder hands it to each layer as `paths`."""

    attend: Any  # None for padded rows, which take transformers' own attention
    recurrence: Any  # for linear-attention layers


class PackedModel(LanguageModel):
    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        super().__init__(spec, placement)
        self.net.use_kernels = False  # or every switch between training and evaluation undoes the `forward`s set below
        self.decoder, fast, chosen = self.net.get_submodule(self.family.decoder), spec.fast, spec.model.attention
        self.eager, drops = chosen == "eager", getattr(self.decoder.config, "attention_dropout", 0)
        self.flash = chosen in ("auto", "flash") and not drops and attention.flash_runs(placement.device, self.dtype)
        if chosen == "flash" and not self.flash:
            raise UserError("model.attention: flash needs an Ampere or later GPU, bf16 or fp16, and no dropout in it")
        # Samples fit Phi-3's short rotary factors. A long answer must not switch them under its own cache.
        rotary = self.decoder.rotary_emb
        rotary.rope_type = dict.fromkeys(rotary.rope_type, "default") if type(rotary.rope_type) is dict else "default"
        self._taps = recurrence.follow_paths(self.decoder)
        self._cap = getattr(self.net.config, "final_logit_softcapping", None)  # only a text model applies its own
        self._stock_attention = self.decoder.config._attn_implementation
        if fast.fused_layers and not placement.sharded and not fast.compile:
            kernels.fuse_decoder(self.decoder)
            if placement.device.type == "cpu" and placement.precision == "fp32" and not placement.checkpointing:
                whole_layer.fuse_layers(self.decoder)
        if fast.liger:
            kernels.use_liger(self.decoder)
        if fast.compile:
            kernels.compile_layers(self.decoder)
        self._last_mlp = kernels.OnlyAtLabels(self.decoder.layers[-1].mlp)
        head.add_log_probs(self.net.lm_head)
        self._lower = None
        if frozen := spec.cached_layers:
            from raytune_vlm.lm.lower_layers import LowerLayers  # it needs pyarrow

            self._lower = LowerLayers(list(self.decoder.layers[: frozen.layers]), frozen.folder)

    def prefill(self, batch: Batch, encode: bool = False, generating: bool = False) -> Prefill:
        made = super().prefill(batch, encode)
        made.cache = DynamicCache() if generating else None
        made.layout, needed = self.lay_out(batch, made.inputs, generating)
        self._last_mlp.places = needed if self.spec.fast.label_logits else None
        embedded, inner = self._embed(made.inputs, encode)
        inner["image_at"] = made.inputs.get("image_at")
        lower = self._lower if batch.tokens and not generating else None  # new tokens need those layers' keys
        with lower.cached(batch, paths_of(batch)) if lower else nullcontext():
            hidden = self._decode(embedded, made.inputs["positions"], made.layout, made.cache, **inner)
        made.hidden = hidden.flatten(0, 1)
        return made

    def flush(self) -> None:
        if self._lower:
            self._lower.flush()

    def log_probs(self, prefill: Prefill, temperature: float = 1.0) -> torch.Tensor:
        places, targets = prefill.inputs["label_at"], prefill.inputs["label_ids"]
        if not self.spec.fast.label_logits:
            logits = self.net.lm_head(prefill.hidden)[places]
        elif self._cap:
            logits = self.net.lm_head(prefill.hidden.index_select(0, places))
        else:
            hidden = prefill.hidden.index_select(0, places)
            return self.net.lm_head(hidden if temperature == 1 else hidden / temperature, targets)
        return head.log_probs((logits / self._cap).tanh() * self._cap if self._cap else logits, targets, temperature)

    def _finish(self, prefill: Prefill, drafts: Sequence[Sequence[Draft]], any_rank: Any) -> None:
        def run(ids: torch.Tensor, positions: torch.Tensor, step: Decoding, rows: list[int]) -> torch.Tensor:
            embedded = self.net.get_input_embeddings()(ids)
            return self._decode(embedded, positions, self.continuing(prefill.layout, step, rows), None)

        self._last_mlp.places, batch = None, prefill.batch
        start = self.net.lm_head, prefill.hidden, prefill.inputs["positions"][:, 0], prompts_of(batch)
        continue_pack(run, *start, prefill.cache, drafts, any_rank)

    def lay_out(self, batch: Batch, inputs: dict[str, torch.Tensor], generating: bool) -> tuple[Layout, Any]:
        """How the batch's tokens mix, and the places at which the last layer's output is used."""
        size, mutual = batch.arrays["ids"].size, None
        if self.family.mutual_images and "image_at" in batch.arrays:
            mutual = np.isin(np.arange(size), batch.arrays["image_at"])
        tree = paths_of(batch), batch.info["reused"], prompts_of(batch) if generating else []
        return self._layout(*tree, size, mutual, batch.info["padded"]), inputs["needed"]

    def continuing(self, layout: Any, step: Decoding, rows: list[int]) -> Layout:
        """How new tokens mix with a batch that was laid out so."""
        return Layout(step, layout.recurrence and layout.recurrence.continuation.keep(rows, self.placement.device))

    def _layout(
        self,
        paths: list[np.ndarray],
        reused: list[int],
        prompts: list[np.ndarray],
        size: int,
        mutual: np.ndarray | None = None,
        padded: bool = False,
    ) -> Layout:
        device = self.placement.device
        scan = recurrence.Recurrence(paths, reused, prompts, size, self._taps, device) if self._taps else None
        if padded:
            return Layout(None, scan)
        if self.flash:
            return Layout(attention.Flash(paths, reused, device, mutual), scan)
        return Layout(attention.Blocks(paths, reused, device, self.dtype, self.eager, mutual), scan)

    def _embed(self, inputs: dict[str, torch.Tensor], encode: bool) -> tuple[torch.Tensor, dict[str, Any]]:
        """The embeddings with the images in them, and the options that carry any inner features to the decoder."""
        embedded = self.net.get_input_embeddings()(inputs["ids"])  # [rows, tokens, width]
        features = [inputs["features"].view(self.dtype)] if "features" in inputs else []
        if "pixel_values" in inputs:
            features += self.family.encode(self.net, inputs)
        elif encode and self.family.towers:
            embedded = embedded + 0 * torch.cat(self.family.encode(self.net, self._blank)).mean()
        if not features:
            return embedded, {}
        rows, *inner = torch.cat(features).index_select(0, inputs["image_from"]).split(embedded.shape[-1], -1)
        embedded = embedded.flatten(0, 1).index_copy(0, inputs["image_at"], rows).view_as(embedded)
        return embedded, self.family.decoder_inputs(inputs["ids"], inputs["image_at"], inner)

    def _decode(self, embedded: torch.Tensor, positions: torch.Tensor, layout: Any, cache: Any, **options: Any) -> Any:
        # Set and left, not restored: gradient checkpointing runs the layers again during the backward pass.
        self.decoder.config._attn_implementation = attention.NAME if layout.attend else self._stock_attention
        image_at, options["paths"] = options.pop("image_at", None), layout
        if not layout.attend:
            options["attention_mask"] = self.family.row_mask(self.decoder.config, embedded, image_at)
        options |= {"position_ids": positions if self.family.grid_positions else positions[0], "cache": cache}
        return self.decoder(inputs_embeds=embedded, use_cache=cache is not None, **options).last_hidden_state

    @functools.cached_property
    def _blank(self) -> dict[str, torch.Tensor]:
        pixels = self.spec.tokeniser.pixels(PIL.Image.new("RGB", (256, 64), "white"))
        return {name: torch.from_numpy(array).to(self.placement.device) for name, array in pixels.items()}
