"""The graph transformer: rows of tokens in, Llama or GPT-2 blocks, and a head for labels and one for tokens."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import initialization
from transformers.activations import ACT2FN
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Attention
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

_ATTENTION = "raytune_vlm_walks"
_ROPE_BASE, _COSINE_SCALE = 10_000, 20


class GraphConfig(transformers.PreTrainedConfig):
    model_type = "raytune_vlm_graph"

    backbone: str = "llama"
    hidden_size: int = 128
    num_hidden_layers: int = 2
    num_attention_heads: int = 2
    intermediate_size: int = 512
    hidden_act: str = "silu"
    aggregation: str = "gated"
    layer_scale: float = 0.0
    max_position_embeddings: int = 1024
    vocab_size: int = 1
    slots: int = 1
    vector_size: int = 0
    initializer_range: float = 0.02
    causal: bool = False
    attention_dropout: float = 0.0
    embed_dropout: float = 0.0
    float_dropout: float = 0.0
    mlp_dropout: float = 0.0
    path_dropout: float = 0.0
    head_dropout: float = 0.0
    head_sizes: list[int] | None = None  # of the task head's layers, the output last
    head_bias: bool = False
    predicts_tokens: bool = False


@dataclass
class Layout:
    """Where the sequences lie among a batch's positions."""

    owner: torch.Tensor  # [positions] the sequence
    place: torch.Tensor  # [positions] within it
    grid: torch.Tensor  # [sequences, longest] the position of each place
    mask: torch.Tensor | None  # None for causal attention, where no real token sees the padding on its right
    rotation: tuple[torch.Tensor, torch.Tensor] | None = None

    @classmethod
    def of(cls, lengths: torch.Tensor, spans: torch.Tensor, causal: bool) -> "Layout":
        starts, owner = spans.cumsum(0) - spans, torch.repeat_interleave(spans)
        across = torch.arange(int(lengths.max()), device=lengths.device)
        real = across < lengths[:, None]
        place = torch.arange(len(owner), device=owner.device) - starts[owner]
        return cls(owner, place, starts[:, None] + across * real, None if causal else real[:, None, None])


def _attend(
    module: Any, q: Any, k: Any, v: Any, mask: Any, *, layout: Layout, dropout: float, scaling: float, **_: Any
) -> tuple[torch.Tensor, None]:
    """Attention within each sequence. Only here are they padded; every linear runs on real positions alone."""
    q, k, v = (  # [1, heads, positions, width] to [sequences, heads, longest, width]
        part[0].transpose(0, 1).index_select(0, layout.grid.ravel()).unflatten(0, layout.grid.shape).transpose(1, 2)
        for part in (q, k, v)
    )
    mixed = F.scaled_dot_product_attention(q, k, v, layout.mask, dropout, layout.mask is None, scale=scaling)
    back = layout.owner * layout.grid.shape[1] + layout.place
    return mixed.transpose(1, 2).flatten(0, 1).index_select(0, back)[None], None


transformers.AttentionInterface.register(_ATTENTION, _attend)


class Gain(nn.Module):
    """Multiplies by learned values. It is a module so that ZeRO-3 and PEFT can find them."""

    def __init__(self, shape: tuple[int, ...], low: float, high: float) -> None:
        super().__init__()
        self.weight, self.bounds = nn.Parameter(torch.empty(shape)), (low, high)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight


class Inputs(nn.Module):
    def __init__(self, config: GraphConfig) -> None:
        super().__init__()
        width, bound = config.hidden_size, config.hidden_size**-0.5
        self.tokens = nn.Embedding(config.vocab_size, width, padding_idx=0)
        self.dropout = nn.Dropout(config.embed_dropout)
        gated = config.aggregation == "gated" and config.slots > 1
        self.gate = Gain((config.slots, width), -bound, bound) if gated else nn.Identity()
        self.positions = nn.Embedding(config.max_position_embeddings, width) if config.backbone == "gpt2" else None
        if config.vector_size:
            self.vector_norm = LlamaRMSNorm(config.vector_size)
            self.vector_dropout = nn.Dropout(config.float_dropout)
            self.vector_projection = nn.Linear(config.vector_size, width, bias=False)
            self.vector_blanks = nn.Embedding(2, width, padding_idx=0)  # for no vector, and for a masked one

    def forward(self, tokens: torch.Tensor, place: torch.Tensor, vectors: Any, vector_at: Any) -> torch.Tensor:
        hidden = self.gate(self.dropout(self.tokens(tokens))).sum(1)  # [positions, slots, width] to [positions, width]
        if vectors is not None:
            projected = self.vector_projection(self.vector_dropout(self.vector_norm(vectors.to(hidden.dtype))))
            projected = projected * vectors.shape[1] ** -0.5  # to one token's size, or a wide vector drowns its row
            blanks = self.vector_blanks(torch.arange(2, device=tokens.device))
            hidden = hidden + torch.cat([blanks, projected]).index_select(0, vector_at)
        return hidden if self.positions is None else hidden + self.positions(place)


def _drop_input(rate: float, module: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return F.dropout(inputs[0], rate, module.training)


class Block(nn.Module):
    def __init__(self, config: GraphConfig, depth: int) -> None:
        super().__init__()
        width = config.hidden_size
        sizes = {"hidden_size": width, "num_attention_heads": config.num_attention_heads}
        if config.backbone == "llama":
            mlp = {"intermediate_size": config.intermediate_size, "hidden_act": config.hidden_act}
            own = transformers.LlamaConfig(**sizes, **mlp, attention_dropout=config.attention_dropout)
            self.self_attn, self.mlp, norm = LlamaAttention(own, depth), LlamaMLP(own), LlamaRMSNorm
        else:
            own = transformers.GPT2Config(
                **sizes, activation_function=config.hidden_act, attn_pdrop=config.attention_dropout, resid_pdrop=0.0
            )
            self.self_attn, self.mlp = GPT2Attention(own, layer_idx=depth), GPT2MLP(config.intermediate_size, own)
            norm = nn.LayerNorm
        own._attn_implementation = _ATTENTION
        self.input_layernorm, self.post_attention_layernorm = norm(width), norm(width)
        scale = config.layer_scale
        self.attention_scale, self.mlp_scale = (Gain((width,), scale, scale) if scale else nn.Identity() for _ in "ab")
        self.mlp_dropout = nn.Dropout(config.mlp_dropout)
        if config.mlp_dropout:
            last = self.mlp.down_proj if config.backbone == "llama" else self.mlp.c_proj
            last.register_forward_pre_hook(functools.partial(_drop_input, config.mlp_dropout))
        self.path_dropout = config.path_dropout * depth / max(config.num_hidden_layers - 1, 1)

    def forward(self, hidden: torch.Tensor, layout: Layout) -> torch.Tensor:
        attended = self.self_attn(self.input_layernorm(hidden), position_embeddings=layout.rotation, layout=layout)[0]
        hidden = hidden + self._drop_path(self.attention_scale(attended), layout)
        mixed = self.mlp_dropout(self.mlp(self.post_attention_layernorm(hidden)))
        return hidden + self._drop_path(self.mlp_scale(mixed), layout)

    def _drop_path(self, branch: torch.Tensor, layout: Layout) -> torch.Tensor:
        if not (self.training and self.path_dropout):
            return branch
        return branch * F.dropout(branch.new_ones(len(layout.grid)), self.path_dropout)[layout.owner, None]


def _heads(config: GraphConfig) -> nn.ModuleDict:
    heads, width = nn.ModuleDict(), config.hidden_size
    if config.head_sizes:
        heads["task"] = nn.Sequential()
        for before, after in zip([width, *config.head_sizes], config.head_sizes, strict=False):
            if len(config.head_sizes) > 1:
                heads["task"].append(ACT2FN[config.hidden_act])
            heads["task"].extend([nn.Dropout(config.head_dropout), nn.Linear(before, after, bias=config.head_bias)])
    if config.predicts_tokens:
        heads["slots"] = nn.Linear(width, config.slots * width, bias=False) if config.slots > 1 else nn.Identity()
        heads["vocabulary"] = nn.Linear(width, config.vocab_size, bias=False)
    return heads


class GraphTransformer(transformers.PreTrainedModel):
    config: GraphConfig
    main_input_name = "tokens"

    def __init__(self, config: GraphConfig) -> None:
        super().__init__(config)
        self.inputs = Inputs(config)
        self.layers = nn.ModuleList(Block(config, depth) for depth in range(config.num_hidden_layers))
        self.norm = (LlamaRMSNorm if config.backbone == "llama" else nn.LayerNorm)(config.hidden_size)
        self.heads = _heads(config)
        self.recompute = False
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Gain):
            initialization.uniform_(module.weight, *module.bounds)
        elif isinstance(module, Conv1D):
            initialization.normal_(module.weight, std=self.config.initializer_range)
            initialization.zeros_(module.bias)
        else:
            super()._init_weights(module)

    def get_input_embeddings(self) -> nn.Module:
        return self.inputs.tokens

    def states(self, tokens: Any, lengths: Any, spans: Any, vectors: Any = None, vector_at: Any = None) -> torch.Tensor:
        """[positions, width]. Sequences of these `lengths` lie end to end, each taking up its span of `tokens`."""
        config, layout = self.config, Layout.of(lengths, spans, self.config.causal)
        hidden = self.inputs(tokens, layout.place, vectors, vector_at)[None]
        if config.backbone == "llama":
            half = config.hidden_size // config.num_attention_heads // 2
            angles = layout.place[None, :, None] / _ROPE_BASE ** (torch.arange(half, device=tokens.device) / half)
            layout.rotation = tuple(f(angles).repeat(1, 1, 2).to(hidden.dtype) for f in (torch.cos, torch.sin))  # type: ignore[assignment]
        for layer in self.layers:
            again = self.recompute and self.training
            hidden = checkpoint(layer, hidden, layout, use_reentrant=False) if again else layer(hidden, layout)
        return self.norm(hidden[0])

    def forward(self, tokens: Any, lengths: Any, spans: Any, **arrays: Any) -> dict[str, torch.Tensor]:
        """From a collated batch: `labels` [items, outputs] and `tokens` [labelled places, slots, vocabulary]."""
        hidden = self.states(tokens, lengths, spans, arrays.get("vectors"), arrays.get("vector_at"))
        logits = {}
        if "read_at" in arrays:
            read = hidden.index_select(0, arrays["read_at"])
            if "cluster_at" in arrays:
                read = _COSINE_SCALE * F.cosine_similarity(read[:, None], hidden[arrays["cluster_at"]], -1)
            else:
                read = self.heads["task"](read)
            shares = read.float() * arrays["read_share"][:, None]
            pooled = shares.new_zeros(len(arrays["targets"]), shares.shape[1])
            logits["labels"] = pooled.index_add(0, arrays["read_to"], shares)
        if "label_at" in arrays:
            slots = self.heads["slots"](hidden.index_select(0, arrays["label_at"]))
            logits["tokens"] = self.heads["vocabulary"](slots.unflatten(1, (self.config.slots, -1)))
        return logits


transformers.AutoConfig.register(GraphConfig.model_type, GraphConfig)
transformers.AutoModel.register(GraphConfig, GraphTransformer)
