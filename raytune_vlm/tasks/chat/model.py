"""A chat model's forward pass: embed, put in the images, decode, and score at the labels."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import PIL.Image
import torch
from transformers import DynamicCache

from raytune_vlm.errors import UserError
from raytune_vlm.models import attention, kernels, losses, saving, tuning
from raytune_vlm.models.loading import DTYPES, load_model
from raytune_vlm.tasks.chat.encoder import encode, speed_up_tower
from raytune_vlm.tasks.chat.generate import continue_pack, continue_rows
from raytune_vlm.tasks.chat.opaque import model_inputs
from raytune_vlm.tasks.model import Request, TaskModel
from raytune_vlm.tasks.protocol import Batch, Placement

if TYPE_CHECKING:
    from raytune_vlm.tasks.chat.task import ChatTask


class ChatModel(TaskModel):
    def __init__(self, task: "ChatTask", placement: Placement) -> None:
        super().__init__(placement)
        self.task, self.family, self.dtype = task, task.family, DTYPES[placement.precision]
        if placement.sharded and (reason := task.why_not_sharded()):
            raise UserError(f"scale.zero: {reason}")
        seed = torch.initial_seed()
        self.net = load_model(task.files, task.model, placement.precision, placement.device)
        torch.manual_seed(seed)  # loading draws random numbers under ZeRO-3 only, and LoRA must start alike
        self.selection = tuning.select(self.net, self.family.towers_in(self.net), task.model, task.lora)
        self.parts = tuning.apply(self.net, self.selection, task.lora)
        self.encoder_trains = any(part in self.parts for part in self.family.towers)
        self.output_name = "adapter" if task.lora.rank else "model"
        if placement.checkpointing:
            self.net.activation_checkpointing_enable({"use_reentrant": False})
            self.net.disable_input_require_grads()  # or frozen layers below the first trained one run backward too
        if task.fast.fused_layers and not placement.sharded and not task.lora.dropout:
            kernels.fuse_lora(self.net)
        if task.fast.fused_layers and not self.encoder_trains:
            speed_up_tower(self.net, self.family, placement)
        self.eager = task.model.attention == "eager"
        self.flash = task.model.attention in ("auto", "flash") and attention.flash_runs(placement.device, self.dtype)
        if task.model.attention == "flash" and not self.flash:
            raise UserError("model.attention: flash needs an Ampere or later GPU, and bf16 or fp16")
        if not task.plain:
            # Samples fit Phi-3's short rotary factors. A long answer must not switch them under its own cache.
            self.decoder.rotary_emb.rope_type = "default"
            self._stock_attention = self.decoder.config._attn_implementation
            if task.fast.fused_layers and not placement.sharded and not task.fast.compile:
                kernels.fuse_decoder(self.decoder)
            if task.fast.liger:
                kernels.use_liger(self.decoder)
            if task.fast.compile:
                kernels.compile_layers(self.decoder)
            self._last_mlp = kernels.OnlyAtLabels(self.decoder.layers[-1].mlp)
            losses.teach_loss(self.net.lm_head)

    @property
    def decoder(self) -> Any:
        return self.net.get_submodule(self.family.decoder)

    def forward(self, batch: Batch, request: Request) -> tuple[dict[str, torch.Tensor], list[Any]]:
        inputs = self.on_device(batch)
        if self.task.plain:
            return self._plain(batch, inputs, request)
        paths = np.split(batch.arrays["paths"], np.cumsum(batch.info["lengths"])[:-1])
        cache = DynamicCache() if request.predict else None
        layout, needed = self.lay_out(batch, inputs, paths)
        self._last_mlp.places = needed if self.task.fast.label_logits else None
        embedded, inner = self._embed(inputs, request)
        hidden = self._decode(embedded, inputs["positions"], layout, cache, **inner).flatten(0, 1)
        if self.task.fast.label_logits:
            loss = self.net.lm_head(hidden.index_select(0, inputs["label_at"]), inputs["label_ids"])
        else:
            loss = losses.summed_loss(self.net.lm_head(hidden)[inputs["label_at"]], inputs["label_ids"])
        if not request.predict:
            return {"loss": loss}, []
        self._last_mlp.places = None
        answers = continue_pack(
            lambda ids, positions, mask: self._decode(
                self.net.get_input_embeddings()(ids), positions, self.continuing(layout, mask), cache
            ),
            self.net.lm_head,
            hidden,
            inputs["positions"][:, 0],
            [path[:length] for path, length in zip(paths, batch.info["prompt_lengths"], strict=True)],
            self._stop_ids,
            request,
            self.eager,
        )
        return {"loss": loss}, self._texts(answers)

    def lay_out(self, batch: Batch, inputs: dict[str, torch.Tensor], paths: list[np.ndarray]) -> tuple[Any, Any]:
        """How the batch attends, and the places at which the last layer's output is used."""
        return None if batch.info["padded"] else self._layout(paths, batch.info["reused"]), inputs["needed"]

    def continuing(self, layout: Any, mask: attention.Masked) -> Any:
        """How new tokens attend to a batch that was laid out so."""
        return mask

    def _layout(self, paths: list[np.ndarray], reused: list[int]) -> Any:
        if self.flash:
            return attention.Flash(paths, reused, self.placement.device)
        return attention.Blocks(paths, reused, self.placement.device, self.dtype, self.eager)

    def _embed(self, inputs: dict[str, torch.Tensor], request: Request) -> tuple[torch.Tensor, dict[str, Any]]:
        """The embeddings with the images in them, and the options that carry any inner features to the decoder."""
        embedded = self.net.get_input_embeddings()(inputs["ids"])  # [rows, tokens, width]
        features = [inputs["features"].view(self.dtype)] if "features" in inputs else []
        if "pixel_values" in inputs:
            features += encode(self.net, self.family, inputs)
        elif request.encode and self.family.towers:
            embedded = embedded + 0 * torch.cat(encode(self.net, self.family, self._blank)).mean()
        if not features:
            return embedded, {}
        rows, *inner = torch.cat(features).index_select(0, inputs["image_from"]).split(embedded.shape[-1], -1)
        embedded = embedded.flatten(0, 1).index_copy(0, inputs["image_at"], rows).view_as(embedded)
        if not inner:
            return embedded, {}
        places = torch.zeros_like(inputs["ids"], dtype=torch.bool)
        places.view(-1)[inputs["image_at"]] = True
        return embedded, {"visual_pos_masks": places, "deepstack_visual_embeds": inner}

    def _decode(self, embedded: torch.Tensor, positions: torch.Tensor, layout: Any, cache: Any, **options: Any) -> Any:
        # Set and left, not restored: gradient checkpointing runs the layers again during the backward pass.
        self.decoder.config._attn_implementation = attention.NAME if layout else self._stock_attention
        # With padding on the right only, no real token sees any, so a mask of ones is exact.
        options |= {"paths": layout} if layout else {"attention_mask": torch.ones_like(positions[0])}
        return self.decoder(
            inputs_embeds=embedded,
            position_ids=positions if self.family.grid_positions else positions[0],
            cache=cache,
            use_cache=cache is not None,
            **options,
        ).last_hidden_state

    def _plain(self, batch: Batch, inputs: dict[str, torch.Tensor], request: Request) -> Any:
        """The model's own forward pass: on padded rows of text, or on one sample with its images."""
        ids, given = inputs["ids"], inputs
        if request.encode and not batch.encodes and (opaque := self.task.tokeniser.opaque):
            longer, arrays = opaque.with_blank(batch.arrays["ids"][0])
            given = {name: torch.from_numpy(array).to(ids.device) for name, array in arrays.items()}
            ids = torch.from_numpy(longer[None]).to(ids.device)
        images = self._typed(model_inputs(given))
        logits = self.net(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **images).logits
        terms = {"loss": losses.summed_loss(logits.flatten(0, 1)[inputs["label_at"]], inputs["label_ids"])}
        if not request.predict:
            return terms, []
        prompts = [row[:length] for row, length in zip(inputs["ids"], batch.info["prompt_lengths"], strict=True)]
        images = self._typed(model_inputs(inputs, len(prompts[0])))
        answers = continue_rows(self.net, prompts, self._stop_ids, request, self.placement.sharded, **images)
        return terms, self._texts(answers)

    def _typed(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: value.to(self.dtype) if value.is_floating_point() else value for name, value in inputs.items()}

    @functools.cached_property
    def _blank(self) -> dict[str, torch.Tensor]:
        pixels = self.task.tokeniser.pixels(PIL.Image.new("RGB", (256, 64), "white"))
        return {name: torch.from_numpy(array).to(self.placement.device) for name, array in pixels.items()}

    @functools.cached_property
    def _stop_ids(self) -> list[int]:
        own = self.net.generation_config.eos_token_id
        return [*self.task.tokeniser.stop_ids, *(own if isinstance(own, list) else [] if own is None else [own])]

    def _texts(self, answers: list[list[int]]) -> list[str]:
        return [self.task.tokeniser.tokenizer.decode(answer, skip_special_tokens=True).strip() for answer in answers]

    def token_budget(self) -> int:
        if self.placement.device.type == "cpu":
            return 1024
        kept = self.task.activations(self.net).per_token(self.placement.checkpointing)
        # By the card's size rather than what is free now, so that a resumed run packs as the first did.
        room = torch.cuda.get_device_properties(self.placement.device).total_memory
        for parameter in self.parameters():
            here = getattr(parameter, "ds_tensor", parameter)  # under ZeRO-3, this rank's shard
            room -= here.numel() * (here.element_size() + 16 * parameter.requires_grad) * here.is_cuda
        share = 0.1 if self.encoder_trains else 0.5
        return int(np.clip(share * room / (kept * self.dtype.itemsize) // 512 * 512, 512, 16384))

    def initial_weights(self) -> dict[str, torch.Tensor]:
        if not self.task.adapter:
            return {}
        found = saving.match_adapter(self.task.adapter, self.net, self.task.lora)
        return {f"net.{name}": tensor for name, tensor in found.items()}

    def save(self, folder: str, weights: Mapping[str, torch.Tensor]) -> None:
        task, named = self.task, {name.removeprefix("net."): tensor for name, tensor in weights.items()}
        if task.lora.rank:
            saving.write_adapter(folder, self.net, named, self.selection, task.lora, task.files)
        else:  # on a fresh copy, because this one may be sharded
            whole = load_model(task.files, task.model, self.placement.precision, torch.device("cpu"))
            for name, tensor in named.items():
                whole.get_parameter(name).data.copy_(tensor)
            whole.save_pretrained(folder)
        task.tokeniser.processor.save_pretrained(folder)
