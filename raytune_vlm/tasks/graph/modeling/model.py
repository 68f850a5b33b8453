"""A graph model in the loop: builds the network, turns its outputs into losses and predictions, and exports it."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load

from raytune_vlm import storage
from raytune_vlm.models import kernels, saving, tuning
from raytune_vlm.models.exporting import check_logits
from raytune_vlm.models.footprint import Activations, Footprint, count
from raytune_vlm.models.loading import DTYPES
from raytune_vlm.models.settings import FastSettings
from raytune_vlm.tasks.graph import auc_loss
from raytune_vlm.tasks.graph.modeling.network import GraphConfig, GraphTransformer
from raytune_vlm.tasks.graph.modeling.start import GraphSpec
from raytune_vlm.tasks.graph.tokenising.vocabulary import PAD
from raytune_vlm.tasks.model import Request, TaskModel
from raytune_vlm.tasks.protocol import Batch, Placement

_CPU_TOKENS = 2048  # in a micro-batch


def make_network(spec: GraphSpec) -> GraphTransformer:
    """Random from the seed, then overwritten by whatever the base model has. A head for other labels is left out."""
    torch.manual_seed(spec.seed)
    net = GraphTransformer(GraphConfig(**spec.config()))
    if base := spec.start.base:
        saved = load(storage.read(storage.join(base, "model.safetensors")))
        kept = {name: value for name, value in saved.items() if spec.keeps_head() or not name.startswith("heads.task.")}
        net.load_state_dict(kept, strict=False)
    return net


def select(net: GraphTransformer, spec: GraphSpec) -> tuning.Selection:
    towers = {"embeddings": "inputs"} | ({"head": "heads"} if len(net.heads) else {})
    parts = dict.fromkeys(towers, "full") | ({"embeddings": "frozen"} if spec.lora.rank else {}) | spec.model.parts
    return tuning.select(net, towers, spec.model.model_copy(update={"parts": parts}), spec.lora)


def activations(config: GraphConfig) -> Activations:
    layer = 24 * config.hidden_size + 4 * config.intermediate_size
    ends = config.slots * (3 * config.hidden_size + 6 * config.vocab_size * config.predicts_tokens)
    return Activations(config.num_hidden_layers, config.hidden_size, layer, ends)


def footprint(spec: GraphSpec) -> Footprint:
    """Makes no weights. Raises UserError where the recipe names parts or linears that the model lacks."""
    with torch.device("meta"):
        net = GraphTransformer(GraphConfig(**spec.config()))
        tuning.apply(net, select(net, spec), spec.lora)
    return Footprint(*count(net.parameters()), activations(net.config), cpu_tokens=_CPU_TOKENS)


class GraphModel(TaskModel):
    def __init__(self, spec: GraphSpec, fast: FastSettings, placement: Placement) -> None:
        super().__init__(placement)
        self.spec, self.fast, self.net = spec, fast, make_network(spec)
        self.labels: Any = spec.fitted.labels
        self.selection = select(self.net, spec)
        self.parts = tuning.apply(self.net, self.selection, spec.lora)
        self.net.to(DTYPES[placement.precision])
        self.net.recompute = placement.checkpointing
        self.output_name = "adapter" if spec.lora.rank else "model"
        if fast.fused_layers and not placement.sharded:
            if self.net.config.backbone == "llama":
                kernels.fuse_decoder(self.net)
            if not spec.model.mlp_dropout:  # which is a hook on the linear that LoRA wraps
                kernels.fuse_lora(self.net)

    def forward(self, batch: Batch, request: Request) -> tuple[dict[str, torch.Tensor], list[Any]]:
        inputs = self.on_device(batch)
        if "label_at" in inputs and not self.fast.label_logits:
            everywhere = torch.arange(len(inputs["tokens"]), device=self.placement.device)
            logits = self.net(**inputs | {"label_at": everywhere})
            logits["tokens"] = logits["tokens"][inputs["label_at"]]
        else:
            logits = self.net(**inputs)
        sums, answers = {}, []
        if "tokens" in logits:
            wanted, guessed = inputs["label_ids"], logits["tokens"].flatten(0, 1).float()
            losses = F.cross_entropy(guessed, wanted.ravel(), ignore_index=PAD, reduction="none")
            sums["tokens"] = losses.sum()
            if request.predict:  # without labels, what there is to say of a graph is how surprising it was
                owners = batch.arrays["label_of"].repeat(wanted.shape[1])
                counts = np.bincount(owners, batch.arrays["label_ids"].ravel() != PAD)
                answers = (np.bincount(owners, losses.cpu().numpy()) / counts).tolist()
        if "labels" in logits:
            sums |= self._label_sums(logits["labels"], inputs)
            if request.predict:
                answers = self._predictions(logits["labels"], batch.info["items"])
        return sums, answers

    def _label_sums(self, logits: torch.Tensor, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        targets, weights = inputs["targets"], inputs["weights"]
        if self.spec.options.loss != "auc":
            return {"labels": (self._losses(logits, targets) * weights).sum()}
        scores = logits[:, 1:] - logits[:, :1]
        if "pairs" in inputs:
            return {"labels": (auc_loss.of_pairs(scores, inputs["pairs"]) * weights).sum()}
        return auc_loss.moment_sums(scores, targets, weights)

    def _losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """[items, columns]."""
        kind, loss = self.labels.kind, self.spec.options.loss
        if kind == "regression":
            return (logits - targets).abs() if loss == "l1" else (logits - targets).square()
        if kind == "multi":
            return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return F.cross_entropy(logits, targets[:, 0].long(), reduction="none")[:, None]

    def _predictions(self, logits: torch.Tensor, items: list[int]) -> list[Any]:
        values = self.labels.predictions(logits.double().cpu().numpy())
        if self.spec.options.level != "all_nodes":
            return values
        return [values[start:stop] for start, stop in itertools.pairwise(np.cumsum([0, *items]))]

    def token_budget(self) -> int:
        if self.placement.device.type == "cpu":
            return _CPU_TOKENS
        room = torch.cuda.get_device_properties(self.placement.device).total_memory
        kept = activations(self.net.config).per_token(self.placement.checkpointing)
        return int(np.clip(0.3 * room / (kept * DTYPES[self.placement.precision].itemsize) // 512 * 512, 512, 65536))

    def initial_weights(self) -> dict[str, torch.Tensor]:
        adapter = self.spec.start.adapter
        found = saving.match_adapter(adapter, self.net, self.spec.lora) if adapter else {}
        return {f"net.{name}": tensor for name, tensor in found.items()}

    def save(self, folder: str, weights: Mapping[str, torch.Tensor]) -> None:
        spec, named = self.spec, {name.removeprefix("net."): tensor for name, tensor in weights.items()}
        if spec.lora.rank:
            saving.write_adapter(folder, self.net, named, self.selection, spec.lora, spec.start.files)
            self.net.config.save_pretrained(folder)
        else:  # on a fresh copy, because this one may be sharded
            whole = make_network(spec)
            whole.load_state_dict(named, strict=False)
            whole.save_pretrained(folder, max_shard_size="1000GB")
        spec.fitted.write(folder)


def _with_adapter(base: str, adapter: str) -> Any:
    with storage.fetched(base) as local:
        config = GraphConfig.from_pretrained(adapter)
        net = GraphTransformer.from_pretrained(local, config=config, ignore_mismatched_sizes=True, dtype=torch.float32)
    return PeftModel.from_pretrained(net, adapter)


@torch.no_grad()
def export(spec: GraphSpec, trained: Any, probe: Batch, weights: str, folder: str, merge: bool) -> float:
    """`spec` starts from the run's weights. transformers and PEFT must repeat the `trained` model's logits."""
    inputs, base = trained.on_device(probe), spec.start.base or ""
    if merge and spec.start.adapter:
        with storage.fetched(weights) as adapter:
            _with_adapter(base, adapter).merge_and_unload().save_pretrained(folder, max_shard_size="1000GB")
        spec.fitted.write(folder)
    else:
        storage.copy_folder(weights, folder)
    adapted = spec.start.adapter and not merge
    loaded = _with_adapter(base, folder) if adapted else GraphTransformer.from_pretrained(folder)
    expected, found = (torch.cat([x.ravel() for x in net(**inputs).values()]) for net in (trained.net, loaded.eval()))
    return check_logits(found, expected)
