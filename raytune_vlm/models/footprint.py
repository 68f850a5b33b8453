"""What a task's model asks of memory, counted without loading its weights.

Sizes are in numbers of the working precision, so in half precision an fp32 number counts twice.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytune_vlm.models.families import roots

PROCESS_BYTES = 1.0e9  # a worker's libraries, or on a GPU the CUDA context and its work space
FILL = 0.85  # of a GPU's free memory that tensors may take; the allocator's gaps and kernels' scratch get the rest
MOST_TOKENS = 16384  # a larger micro-batch is no faster


@dataclass(frozen=True)
class Activations:
    """What a batch holds beside the weights. Unless said otherwise, each figure is for one token."""

    layers: int
    width: int
    in_layer: int  # left by a layer until the backward pass
    elsewhere: int = 0
    passing: int = 0  # at the widest point of one layer, and freed after it
    unfused: int = 0  # more in a layer under ZeRO-3, which runs transformers' own kernels
    cached: int = 0  # keys and values, over all layers, while answers are generated
    per_answer: int = 0  # for each sample being answered, whatever its length: logits, and recurrent state
    vocabulary: int = 0  # where logits are made a chunk at a time
    of_weights: int = 0  # for the whole batch: a dequantised weight, experts with their LoRA added, the head's gradient
    tower: "Activations | None" = None  # for a token of an image, if the batch encodes it. No layers if it is frozen

    def per_token(self, checkpointing: bool, sharded: bool = False) -> int:
        layer = self.in_layer + self.unfused * sharded
        own = (self.layers * self.width + layer if checkpointing else self.layers * layer) + self.elsewhere
        if self.tower and self.tower.layers:  # its backward pass works in the room that the decoder's has freed
            return own + self.passing + self.tower.per_token(checkpointing) - self.tower.passing
        return max(own + self.passing, self._encoding)  # a frozen tower is done before the decoder begins

    @property
    def _encoding(self) -> int:
        return self.tower.passing if self.tower else 0

    def _logit_bytes(self, tokens: int) -> int:
        """A chunk of the head's, and what is left of the one before."""
        return 16 * min(tokens * self.vocabulary, max(1 << 25, 256 * self.vocabulary))

    def bytes_to_train(self, tokens: int, itemsize: int, checkpointing: bool, sharded: bool = False) -> int:
        own = tokens * self.per_token(checkpointing, sharded)
        return itemsize * (own + self.of_weights) + self._logit_bytes(tokens)

    def bytes_to_score(self, tokens: int, itemsize: int, samples: int, new_tokens: int) -> int:
        own = tokens * ((self.passing or self.in_layer) + self.elsewhere)
        if new_tokens:
            own += (tokens + samples * new_tokens) * self.cached + samples * self.per_answer
        return itemsize * (max(own, tokens * self._encoding) + self.of_weights) + self._logit_bytes(tokens)


@dataclass(frozen=True)
class Footprint:
    frozen: int  # parameters
    trainable: int
    activations: Activations
    quantised: int = 0  # of the frozen ones
    cpu_tokens: int = 1024  # the default micro-batch on a CPU


def in_decoder_layer(config: Any) -> int:
    """`Activations.in_layer` of a causal language model with this configuration, as transformers runs it."""
    return 14 * config.hidden_size + 4 * (getattr(config, "intermediate_size", None) or 4 * config.hidden_size)


def count(parameters: Iterable[Any]) -> tuple[int, int]:
    """The frozen and the trainable among these parameters, which may be on the meta device."""
    sizes = [(one.numel(), one.requires_grad) for one in parameters]
    return sum(size for size, trains in sizes if not trains), sum(size for size, trains in sizes if trains)


def _size(config: Any, *names: str, default: int = 0) -> int:
    """The first of these that the configuration has. Where it differs by layer, the largest."""
    for name in names:
        value = vars(config).get(getattr(config, "attribute_map", {}).get(name, name))
        value = max(value) if isinstance(value, list | tuple) and value else value
        if isinstance(value, int) and value > 0:
            return value
    return default


def _linear_layers(config: Any) -> int:
    """Those with a gated delta rule in place of attention."""
    kinds = getattr(config, "layer_types", None) if _size(config, "linear_num_value_heads") else None
    return list(kinds or ()).count("linear_attention")


def _attention_widths(config: Any) -> tuple[int, int]:
    """Of all the queries, and of all the keys."""
    heads = _size(config, "num_attention_heads", default=1)
    size = _size(config, "head_dim", default=config.hidden_size // heads)
    return heads * size, _size(config, "num_key_value_heads", default=heads) * size


def cached_in_decoder(config: Any) -> int:
    """`Activations.cached`. A sliding window saves nothing: a pack's samples share one cache, which drops no key."""
    return 2 * _attention_widths(config)[1] * (config.num_hidden_layers - _linear_layers(config))


class _Part(NamedTuple):
    """Half a layer: what it keeps when fused, what more when not, its widest point, and its linears' inputs."""

    kept: int
    unfused: int
    passing: int
    inputs: int


def _attention(config: Any, modules: set[str], packed: bool) -> _Part:
    (queries, keys), normed = _attention_widths(config), "q_norm" in modules
    kept = 2 * queries + 2 * (keys if packed else queries) + (queries + keys) * normed
    kept += (queries + keys) * ("qkv_proj" in modules)  # the values are a view of its whole output
    kept += 4 * queries * bool(_linear_layers(config))  # such models gate its output
    return _Part(kept, (queries + keys) * normed, 8 * queries + 8 * keys, 3 * config.hidden_size + queries)


def _linear_attention(config: Any) -> _Part:
    """Its scan is computed again in the backward pass, in fp32 pieces unless flash-linear-attention is installed."""
    values = config.linear_num_value_heads * config.linear_value_head_dim
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    return _Part(2 * keys + 12 * values, 0, 48 * values, 4 * config.hidden_size + values)


def _mlp(config: Any, fusable: bool, experts_adapted: bool) -> _Part:
    """Experts that have LoRA are computed again in the backward pass."""
    width = config.hidden_size
    inner = _size(config, "intermediate_size", default=4 * width)
    if not (chosen := _size(config, "num_experts_per_tok")):
        return _Part((4 - fusable) * inner, inner * fusable, 3 * inner, 2 * width + inner)
    routed = chosen * (2 * width + 3 * _size(config, "moe_intermediate_size", default=inner))
    shared = _size(config, "shared_expert_intermediate_size")
    kept = routed * (not experts_adapted) + 4 * shared + width * bool(shared)
    return _Part(kept, 0, routed * (2 + experts_adapted), (2 * width + shared) * bool(shared))


def _tower(model: Any, spec: Any) -> Activations | None:
    if not (towers := spec.family.towers_in(model)):
        return None
    whole = model.config
    config = getattr(model.get_submodule(roots(towers["vision"])[0]), "config", whole)
    width = _size(config, "embed_dim", "hidden_size", default=1024)
    layers = _size(config, "depth", "num_hidden_layers", default=24)
    inner, patch = _size(config, "intermediate_size", default=4 * width), _size(config, "patch_size", default=14)
    patches = _size(whole, "scale_factor", default=_size(config, "spatial_merge_size", default=2)) ** 2  # in a token
    if tokens := _size(whole, "mm_tokens_per_image"):
        patches = max((_size(config, "image_size") // patch) ** 2 // tokens, 1)
    qwen = bool(_size(config, "spatial_merge_size"))  # which rotates in fp32, and takes two frames a patch
    passing = (8 * width + 9 * patch**2) * (1 + qwen) + 2 * inner
    passing += layers * width * (whole.model_type == "phi3_v")  # which asks for every layer's output
    layers *= spec.model.parts.get("vision", "frozen") != "frozen"
    return Activations(layers, patches * width, patches * (12 * width + 3 * inner), passing=patches * passing)


def _of_weights(model: Any, spec: Any, experts_adapted: bool) -> int:
    config = model.config.get_text_config()
    width, head = config.hidden_size, spec.model.parts.get("embeddings", "frozen" if spec.lora.rank else "full")
    experts = sum(one.numel() for name, one in model.named_parameters() if ".experts." in name)
    return (
        2 * width * _size(config, "intermediate_size", default=4 * width) * bool(spec.model.quantization)
        + 5 * width * config.vocab_size * (head == "full")
        + 3 * experts // config.num_hidden_layers * experts_adapted
    )


def of_language_model(model: Any, spec: Any) -> Activations:
    """`spec` is the model's `ModelSpec`. The weights may be on the meta device."""
    config, fast, packed = model.config.get_text_config(), spec.fast, not spec.why_not_packed
    layers, width, words = config.num_hidden_layers, config.hidden_size, config.vocab_size
    names, linear = {name.rpartition(".")[2] for name, _ in model.get_decoder().named_modules()}, _linear_layers(config)
    fusable = "gate_proj" in names and getattr(config, "hidden_act", None) == "silu"
    adapted = any("experts" in target.split(".") for target in spec.lora.targets or ())
    parts = [(layers, _mlp(config, fusable, adapted)), (layers - linear, _attention(config, names, packed))]
    parts += [(linear, _linear_attention(config))] if linear else []
    kept, unfused, _, inputs = (sum(count * part[at] for count, part in parts) // layers for at in range(4))
    norms = (4 if "post_feedforward_layernorm" in names else 2) * width
    kept += norms + 2 * width + int(1.5 * inputs) * bool(spec.lora.dropout)  # dropout copies each linear's input
    unfused += norms * (1 if spec.lora.rank else 2)
    if not (packed and (fast.fused_layers or fast.liger)):
        kept, unfused = kept + unfused, 0
    chunked = packed and fast.label_logits and not getattr(model.config, "final_logit_softcapping", None)
    features = spec.family.feature_width(spec.files.config) if spec.family.towers else 0
    state = math.prod(_size(config, f"linear_{name}") for name in ("num_value_heads", "key_head_dim", "value_head_dim"))
    return Activations(
        layers,
        width,
        kept,
        elsewhere=3 * features + 6 * words * (not chunked),
        passing=max(part.passing for _, part in parts) + 4 * width,
        unfused=unfused,
        cached=cached_in_decoder(config),
        per_answer=words + 4 * linear * state,  # the state is in fp32, and is copied as answers finish
        vocabulary=words * chunked,
        of_weights=_of_weights(model, spec, adapted),
        tower=_tower(model, spec),
    )
