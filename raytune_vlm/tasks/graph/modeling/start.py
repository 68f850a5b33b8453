"""What a graph model starts from: a preset, a saved model, or an adapter on one. Imports no torch."""

from dataclasses import dataclass
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.files import ModelFiles, digest_files, earlier_weights, starting_model, trained_on
from raytune_vlm.models.settings import LoraSettings
from raytune_vlm.tasks.graph.fit.fitting import FILE, Fitted
from raytune_vlm.tasks.graph.settings import PRESETS, GraphModelSettings, GraphOptions
from raytune_vlm.tasks.graph.tokenising.vocabulary import count_slots

_SHAPE = {  # the recipe's keys, and their names in config.json
    "backbone": "backbone",
    "hidden_size": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "activation": "hidden_act",
    "aggregation": "aggregation",
    "layer_scale": "layer_scale",
}
_DROPOUTS = {f"{place}_dropout" for place in ("attention", "embed", "float", "mlp", "path", "head")}
_SIZES = ("hidden_size", "num_hidden_layers")


@dataclass(frozen=True)
class Start:
    base: str | None  # a folder
    adapter: str | None
    shape: dict[str, Any]  # the part of config.json that fine-tuning cannot change
    head_sizes: list[int] | None  # of the base's head
    digests: list[str]

    @property
    def files(self) -> ModelFiles:
        """The base, as an adapter records it."""
        return ModelFiles(self.base or "", None, {}, "", self.digests[0])


@dataclass(frozen=True)
class GraphSpec:
    """All that the network is built from, once the vocabulary and the labels are known."""

    model: GraphModelSettings
    lora: LoraSettings
    options: GraphOptions
    start: Start
    fitted: Fitted
    saved: Fitted | None  # what the starting weights were trained with
    seed: int

    def config(self) -> dict[str, Any]:
        """The arguments of a GraphConfig."""
        options, model, fitted = self.options, self.model, self.fitted
        flat, headed = options.tokens == "flat", options.objective in ("classification", "regression")
        return {
            **self.start.shape,
            **model.model_dump(include={"initializer_range", *_DROPOUTS}),
            "vocab_size": len(fitted.vocabulary),
            "slots": count_slots(options, fitted.vocabulary),
            "vector_size": len(fitted.scales) + 1 if fitted.scales and not flat else 0,
            "causal": options.predicts_next if model.causal is None else model.causal,
            "head_sizes": [*model.head_layers, fitted.labels.outputs] if headed and fitted.labels else None,
            "head_bias": options.objective == "regression",
            "predicts_tokens": options.pretrains or options.task_ratio < 1,
        }

    def keeps_head(self) -> bool:
        """Whether the base model's head was made for these very labels."""
        same = self.saved is not None and (self.options.pretrains or self.saved.has_labels_of(self.fitted))
        return same and not self.start.adapter and self.config()["head_sizes"] in (None, self.start.head_sizes)


def find_start(model: GraphModelSettings, max_length: int) -> Start:
    adapter, base = earlier_weights(model)[0], starting_model(model)[0]
    base = base if base not in PRESETS else trained_on(adapter)[0] if adapter else ""
    if not base:
        return Start(None, None, _from_preset(model) | {"max_position_embeddings": max_length}, None, [])
    for folder, weights in ((base, "model.safetensors"), (adapter, "adapter_model.safetensors")):
        if folder and not all(storage.exists(storage.join(folder, file)) for file in (FILE, "config.json", weights)):
            raise UserError(f"model: {folder} holds no graph model, and is not one of the presets {', '.join(PRESETS)}")
    config = storage.read_json(storage.join(base, "config.json"))
    for key, name in _SHAPE.items():
        if getattr(model, key) not in (None, config[name]):
            raise UserError(f"model.{key}: the model in {base} has {config[name]}, which training cannot change")
    if model.name in PRESETS and model.name != "tiny" and any(_from_preset(model)[n] != config[n] for n in _SIZES):
        raise UserError(f"model.name: the model in {base} is not of the size '{model.name}'; leave the name out")
    if config["backbone"] == "gpt2" and max_length > config["max_position_embeddings"]:
        raise UserError(f"graph.max_length: the model in {base} has {config['max_position_embeddings']} positions")
    shape = {name: config[name] for name in (*_SHAPE.values(), "max_position_embeddings")}
    return Start(base, adapter, shape, config["head_sizes"], [digest_files(one) for one in (base, adapter) if one])


def _from_preset(model: GraphModelSettings) -> dict[str, Any]:
    width, layers = model.hidden_size or PRESETS[model.name][0], PRESETS[model.name][1]
    activation = "gelu" if model.backbone == "gpt2" else "silu"
    defaults = "llama", width, layers, max(width // 64, 1), 4 * width, activation, "gated", 0.0
    shape = {
        name: getattr(model, key) or default for (key, name), default in zip(_SHAPE.items(), defaults, strict=True)
    }
    if width % (2 * shape["num_attention_heads"]):  # type: ignore[operator]
        raise UserError(f"model.heads: {width} does not divide into {shape['num_attention_heads']} heads of even width")
    return shape
