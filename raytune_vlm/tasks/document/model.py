"""Cream's forward pass: encode each page once, decode its texts, and score at the labels."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from raytune_vlm import storage
from raytune_vlm.models import head, kernels, saving, tuning
from raytune_vlm.models.loading import DTYPES, load_model
from raytune_vlm.models.settings import FastSettings, LoraSettings
from raytune_vlm.models.tensors import cached_form
from raytune_vlm.objectives import sft
from raytune_vlm.tasks.document.assemble import assemble, choose_parts, select_lora
from raytune_vlm.tasks.document.blueprint import ADAPTER, MERGED, Blueprint
from raytune_vlm.tasks.document.generate import PlainDetokeniser, Run, continue_texts
from raytune_vlm.tasks.document.modeling_cream import Stack, additive, text_mask
from raytune_vlm.tasks.model import Request, TaskModel
from raytune_vlm.tasks.protocol import Arrays, Batch, Placement

Tensors = dict[str, torch.Tensor]
TEMPERATURE = 0.07  # of the contrastive loss between words and the patches that they lie on


def contrastive_sum(vectors: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
    """Half the loss of each of 2K vectors, summed: K words, and then their K patches.

    `patches` is [K], equal where two words lie on one patch. A word's positive is its patch; a patch's are its word
    and its own other entries. No vector is compared with itself. Without pairs the sum is 0, and still has a gradient.
    """
    count = len(patches)
    unit = torch.nn.functional.normalize(vectors.float(), dim=-1)
    itself = torch.eye(2 * count, dtype=torch.bool, device=vectors.device)
    log_p = (unit @ unit.T / TEMPERATURE).masked_fill(itself, -torch.inf).log_softmax(-1)
    positive = itself.roll(count, 1)
    positive[count:, count:] = patches[:, None] == patches
    positive &= ~itself
    return -0.5 * (log_p.where(positive, 0).sum(-1) / positive.sum(-1)).sum()


def _in_training(layer: torch.nn.Module, compiled: Any, eager: Any, *given: Any, **options: Any) -> Any:
    return (compiled if layer.training else eager)(*given, **options)


class CreamTaskModel(TaskModel):
    def __init__(self, plan: Blueprint, lora: LoraSettings, fast: FastSettings, placement: Placement) -> None:
        super().__init__(placement)
        self.plan, self.lora, self.fast, self.dtype = plan, lora, fast, DTYPES[placement.precision]
        seed = torch.initial_seed()
        self.llm: Any = None
        if plan.llm:
            self.llm = load_model(plan.llm, plan.llm_settings, placement.precision, placement.device)
        unset_hf_deepspeed_config()  # Cream is put together from whole tensors; the engine shards it afterwards
        self.cream = assemble(plan, self.dtype, plan.model.attention == "eager")
        torch.manual_seed(seed)  # loading draws random numbers under ZeRO-3 only, and LoRA must start alike
        self.parts = choose_parts(self.cream, plan)
        self._places: torch.Tensor | None = None
        if plan.llm:
            self.selection = select_lora(self.llm, plan, lora)
            self.parts |= tuning.apply(self.llm, self.selection, lora)
            # A hook, so that whatever the model does to its logits afterwards is kept.
            self.llm.get_output_embeddings().register_forward_pre_hook(lambda _, given: self._chosen(*given))
            if fast.fused_layers and not placement.sharded:
                kernels.fuse_lora(self.llm)
        if fast.compile:
            self._compile()
        for net in filter(None, (self.cream, self.llm)) if placement.checkpointing else ():
            net.activation_checkpointing_enable({"use_reentrant": False})
            net.disable_input_require_grads()

    def _compile(self) -> None:
        """A layer at a time, so that layers of a kind share code. Evaluation keeps a cache, and stays eager."""
        stacks = [module.layers for module in self.cream.modules() if isinstance(module, Stack)]
        if self.llm:
            stacks += [module for module in self.llm.modules() if isinstance(module, torch.nn.ModuleList)]
        for layer in (layer for stack in stacks for layer in stack):
            compiled = torch.compile(layer.forward, dynamic=True)
            layer.forward = functools.partial(_in_training, layer, compiled, layer.forward)

    def train(self, mode: bool = True) -> Self:
        """A frozen encoder has no dropout, so that its output is what the cache holds."""
        super().train(mode)
        for name in self.plan.frozen:
            self.cream.get_submodule(name).eval()
        return self

    def forward(self, batch: Batch, request: Request) -> tuple[Tensors, list[Any]]:
        inputs, cream = self.on_device(batch), self.cream
        seen: Any = None
        read: Any = None
        if self.plan.sees:
            seen = cream.bridge(self._encode("vision", inputs, request, self._see))
        if self.plan.reads:
            read = self._encode("aux", inputs, request, lambda given, rows: cream.read(given["items"][rows]))
        memory = cream.join(seen, inputs.get("cells"), read, inputs.get("items"))
        given: Any = self._prefix(inputs, memory) if self.plan.llm else memory
        layout, logits, run = (self._through_llm if self.plan.llm else self._alone)(inputs, given, request.predict)
        labels = len(layout["label_ids"])
        terms = {"text": sft.loss(head.log_probs(logits[:labels], layout["label_ids"]))}
        if self.training and self.plan.contrasts:  # not by the batch, or a filler would put its rank out of step
            row, token, patch = inputs["pairs"].unbind(1)
            vectors = cream.contrast(torch.cat([read[row, token], seen[row, patch]]))
            terms["contrastive"] = contrastive_sum(vectors, row * seen.shape[1] + patch)
        if self.training and self.plan.taught:
            sample, query, token = inputs["query_labels"].unbind(1)
            terms["queries"] = sft.loss(head.log_probs(self.llm.get_output_embeddings()(given[sample, query]), token))
        if not request.predict:
            return terms, []
        speaks, request = bool(self.plan.llm), request.with_drafts(batch)
        penalty = self.plan.options.repetition_penalty or (1.5 if speaks else 1.0)
        texts = {name: batch.arrays["llm_" * speaks + name] for name in ("prompt_ends", "prompt_owners", "positions")}
        continue_texts(run, logits[labels:], texts, self._detokeniser, self.plan.text_limit, penalty, request)
        return terms, request.texts()

    @functools.cached_property
    def _detokeniser(self) -> PlainDetokeniser:
        return PlainDetokeniser(self.plan.writer.llm or self.plan.writer.own)

    def _see(self, inputs: Tensors, rows: torch.Tensor) -> torch.Tensor:
        return self.cream.vision(inputs["patches"], inputs["cells"][rows])

    def _encode(self, name: str, inputs: Tensors, request: Request, encoder: Callable[..., Any]) -> torch.Tensor:
        """[pages, length, width], from the cache for some pages and from the encoder for the others."""
        states, rows = [], []
        if name in inputs:
            cached = inputs[name]
            states.append(cached.view(self.dtype) if cached.dtype == torch.int16 else cached.to(self.dtype))
            rows.append(inputs[f"{name}_cached"])
        if f"{name}_fresh" in inputs:
            rows.append(inputs[f"{name}_fresh"])
            states.append(encoder(inputs, rows[-1]))
        elif request.encode:
            blank = {key: torch.from_numpy(array[None]).to(rows[0].device) for key, array in self.plan.blank().items()}
            encoder(blank, [0])
        return states[0] if len(states) == 1 else torch.cat(states)[torch.cat(rows).argsort()]

    def _chosen(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden if self._places is None else hidden.flatten(0, 1)[self._places][None]

    def _logits(self, layout: Tensors, predict: bool, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        """At the labels and then, to predict, at each prompt's end."""
        places = torch.cat([layout["label_at"], *[layout["prompt_ends"].flatten()] * predict])
        self._places = places if self.fast.label_logits else None
        logits = compute().flatten(0, 1)
        self._places = None
        return logits if self.fast.label_logits else logits[places]

    def _alone(self, inputs: Tensors, memory: Any, predict: bool) -> tuple[Tensors, torch.Tensor, Run]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if predict else None

        def run(ids: torch.Tensor, positions: torch.Tensor, visible: torch.Tensor, rows: Any = None) -> torch.Tensor:
            nonlocal memory
            if cache is not None and rows is not None:
                cache.batch_select_indices(rows)
                memory = [part[rows] for part in memory]
            return self.cream.head(self._chosen(self.cream.decode(ids, positions, visible, *memory, cache)))

        visible = text_mask(inputs["owners"], inputs["positions"], 0)
        return inputs, self._logits(inputs, predict, lambda: run(inputs["ids"], inputs["positions"], visible)), run

    def _prefix(self, inputs: Tensors, memory: Any) -> torch.Tensor:
        """[samples, queries, the language model's width]."""
        count, positions = self.plan.config["queries"], inputs["positions"]
        visible = text_mask(inputs["owners"], positions, self.plan.text_limit)
        hidden = self.cream.decode(inputs["ids"], positions, visible, *memory)
        return self.cream.projector(hidden[(positions < count) & (inputs["owners"] >= 0)].unflatten(0, (-1, count)))

    def _through_llm(self, inputs: Tensors, prefix: Any, predict: bool) -> tuple[Tensors, torch.Tensor, Run]:
        count = self.plan.config["queries"]
        own = {name.removeprefix("llm_"): tensor for name, tensor in inputs.items() if name.startswith("llm_")}
        embed, cache = self.llm.get_input_embeddings(), DynamicCache() if predict else None

        def speak(embedded: torch.Tensor, positions: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
            options = {"attention_mask": additive(visible, embedded.dtype), "cache": cache, "use_cache": predict}
            return self.llm(inputs_embeds=embedded, position_ids=positions, **options).logits

        def run(ids: torch.Tensor, positions: torch.Tensor, visible: torch.Tensor, rows: Any) -> torch.Tensor:
            if cache is not None and rows is not None:
                cache.batch_select_indices(rows)
            return speak(embed(ids), positions, visible)

        embedded = torch.cat([prefix, embed(own["ids"][:, count:])], 1)
        visible = text_mask(own["owners"], own["positions"], count)
        logits = self._logits(own, predict, lambda: speak(embedded, own["positions"], visible))
        return own, logits, run

    def token_budget(self) -> int:
        return 1024 if self.placement.device.type == "cpu" else 8192

    def initial_weights(self) -> Tensors:
        found = saving.match_adapter(self.plan.adapter, self.llm, self.lora) if self.plan.adapter else {}
        return {f"llm.{name}": tensor for name, tensor in found.items()}

    def save(self, folder: str, weights: Mapping[str, torch.Tensor]) -> None:
        plan, lora = self.plan, self.lora
        whole = assemble(plan, torch.float32)  # a fresh copy, because this one may be sharded
        adapter = {}
        for name, tensor in weights.items():
            owner, _, inner = name.partition(".")
            if owner == "cream":
                whole.get_parameter(inner).data.copy_(tensor)
            else:
                adapter[inner] = tensor
        if plan.llm and adapter:
            saving.write_adapter(os.path.join(folder, ADAPTER), self.llm, adapter, self.selection, lora, plan.llm)
            whole.config.llm_weights = ADAPTER
        elif plan.llm and whole.config.llm_weights == MERGED:
            storage.copy_folder(plan.llm.name, os.path.join(folder, MERGED))
        whole.save_pretrained(folder)
        self.plan.writer.own.tokenizer.save_pretrained(folder)


class FrozenEncoders:
    """Runs Cream's frozen encoders, to fill the feature cache."""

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
