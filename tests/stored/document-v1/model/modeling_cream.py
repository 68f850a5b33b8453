"""Cream (arXiv 2305.15080) as a transformers model, built from stock BART, mBART, DINOv2 and CLIP layers.

This file is saved beside the weights, so it imports only torch and transformers.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.bart.modeling_bart import BartDecoderLayer, BartEncoderLayer
from transformers.models.clip.modeling_clip import CLIPEncoderLayer
from transformers.models.dinov2.modeling_dinov2 import Dinov2Layer
from transformers.models.mbart.modeling_mbart import MBartDecoderLayer, MBartEncoderLayer
from transformers.utils import ModelOutput

GRID = 512  # rows and columns that have an embedding of their own; later ones share the last
_ENCODER_LAYERS = {"bart": BartEncoderLayer, "mbart": MBartEncoderLayer}
_DECODER_LAYERS = {"bart": BartDecoderLayer, "mbart": MBartDecoderLayer}
_VISION_LAYERS = {"dinov2": Dinov2Layer, "clip_vision_model": CLIPEncoderLayer}


class CreamConfig(PreTrainedConfig):
    model_type = "raytune_cream"

    format_version: int = 1
    text: dict | None = None  # the sizes of a BART or mBART
    vision: dict | None = None  # the configuration of a DINOv2 or a CLIP vision model
    aux_layers: int = 0
    decoder_layers: int = 1
    aux_positions: int = 1024
    decoder_positions: int = 1024
    reading_order: bool = True
    dropout: float = 0.1
    max_patches: int = 3072
    max_ocr_tokens: int = 1024
    max_text_tokens: int = 128
    queries: int = 0  # above 0, a language model answers
    llm: str | None = None
    llm_revision: str | None = None
    llm_width: int = 0
    llm_weights: str | None = None  # the subfolder with its `adapter`, or the merged `llm`
    tie_word_embeddings: bool = True


@dataclass
class CreamOutput(ModelOutput):
    logits: torch.Tensor | None = None
    prefix: torch.Tensor | None = None  # what the language model gets ahead of its text


def additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """[rows, queries or 1, keys] of who sees whom, as the mask that attention layers take."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


def text_mask(owners: torch.Tensor, positions: torch.Tensor, open_until: int) -> torch.Tensor:
    """A token sees those of its own text that are no later than it, or are among the first `open_until`."""
    keys = positions[:, None]
    return (owners[:, :, None] == owners[:, None]) & ((keys <= positions[:, :, None]) | (keys < open_until))


class Cells(nn.Module):
    """Embeds a row and a column, which count from 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rows, self.columns = nn.Embedding(GRID + 1, width), nn.Embedding(GRID + 1, width)

    def forward(self, cells: torch.Tensor) -> torch.Tensor:
        row, column = cells.clamp(max=GRID).unbind(-1)
        return self.rows(row) + self.columns(column)


class Stack(nn.Module):
    def __init__(self, layers: list[nn.Module], norm: nn.Module) -> None:
        super().__init__()
        self.layers, self.norm = nn.ModuleList(layers), norm

    def forward(self, hidden: torch.Tensor, visible: torch.Tensor, *memory: torch.Tensor, **options: Any) -> Any:
        mask = additive(visible, hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, *memory, **options)
        return self.norm(hidden)


def _last_norm(text: Any) -> nn.Module:
    """BART's layers end in a norm, and mBART's begin with one."""
    return nn.LayerNorm(text.d_model) if text.model_type == "mbart" else nn.Identity()


class VisionEncoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.layer_norm_eps
        self.patches = nn.Linear(3 * config.patch_size**2, width, bias=False)
        self.cells = Cells(width)
        self.first = nn.Embedding(1, width)  # the class token: pretrained layers go astray without it
        self.norm = nn.LayerNorm(width, eps) if config.model_type == "clip_vision_model" else nn.Identity()
        layers = [_VISION_LAYERS[config.model_type](config) for _ in range(config.num_hidden_layers)]
        self.stack = Stack(layers, nn.LayerNorm(width, eps))

    def forward(self, patches: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
        """`patches` is [pages, patches, size * size * 3] bytes, and `cells` [pages, patches, 2], 0 where it pads."""
        where = self.cells(cells)
        hidden = self.patches((patches / 127.5 - 1).to(where.dtype)) + where
        hidden = torch.cat([self.first(torch.zeros_like(cells[:, :1, 0])), hidden], 1)
        return self.stack(self.norm(hidden), nn.functional.pad(cells[:, None, :, 0], (1, 0), value=1) > 0)[:, 1:]


class AuxEncoder(nn.Module):
    def __init__(self, config: CreamConfig, text: Any) -> None:
        super().__init__()
        self.types, self.cells = nn.Embedding(4, text.d_model), Cells(text.d_model)
        self.positions = nn.Embedding(config.aux_positions, text.d_model) if config.reading_order else None
        self.norm, self.dropout = nn.LayerNorm(text.d_model), nn.Dropout(config.dropout)
        self.stack = Stack([_ENCODER_LAYERS[text.model_type](text) for _ in range(config.aux_layers)], _last_norm(text))

    def forward(self, embedded: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        hidden = embedded + self.types(items[..., 1]) + self.cells(items[..., 2:])
        if self.positions is not None:
            hidden = hidden + self.positions(torch.arange(items.shape[1], device=items.device))
        return self.stack(self.dropout(self.norm(hidden)), items[:, None, :, 1] > 0)


class Decoder(nn.Module):
    def __init__(self, config: CreamConfig, text: Any) -> None:
        super().__init__()
        self.positions = nn.Embedding(config.decoder_positions, text.d_model)
        self.norm, self.dropout = nn.LayerNorm(text.d_model), nn.Dropout(config.dropout)
        layers = [_DECODER_LAYERS[text.model_type](text, layer_idx=at) for at in range(config.decoder_layers)]
        self.stack = Stack(layers, _last_norm(text))

    def forward(self, embedded: Any, positions: Any, visible: Any, memory: Any, known: Any, cache: Any) -> Any:
        hidden = self.dropout(self.norm(embedded + self.positions(positions)))
        mask = additive(known[:, None], hidden.dtype)
        return self.stack(hidden, visible, memory, encoder_attention_mask=mask, cache=cache)


class CreamModel(PreTrainedModel):
    config_class = CreamConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _tied_weights_keys = {"head.weight": "embeddings.weight"}

    def __init__(self, config: CreamConfig) -> None:
        super().__init__(config)
        attention = {"attn_implementation": config._attn_implementation}
        text = AutoConfig.for_model(**(config.text or {}), dropout=config.dropout, **attention)
        width = text.d_model
        self.scale = width**0.5 if text.scale_embedding else 1.0
        self.embeddings = nn.Embedding(text.vocab_size, width)
        self.head = nn.Linear(width, text.vocab_size, bias=False)
        self.decoder = Decoder(config, text)
        if config.vision:
            self.vision = VisionEncoder(vision := AutoConfig.for_model(**config.vision, **attention))
            self.bridge = nn.Sequential(nn.Linear(vision.hidden_size, width), nn.LayerNorm(width))
        if config.aux_layers:
            self.aux = AuxEncoder(config, text)
        if config.vision and config.aux_layers:
            self.contrast = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, max(width // 8, 1)))
        if config.queries:
            self.queries, self.projector = nn.Embedding(config.queries, width), nn.Linear(width, config.llm_width)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def read(self, items: torch.Tensor) -> torch.Tensor:
        """`items` is [pages, tokens, (id, type, row, column)]. Types are 1 word, 2 object, 3 start or end, 0 pad."""
        return self.aux(self.embeddings(items[..., 0]) * self.scale, items)

    @staticmethod
    def join(seen: Any, cells: Any, read: Any, items: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """What the decoder attends to, and which of it is not padding. Either encoder's states may be None."""
        shown = [] if seen is None else [(seen, cells[..., 0] > 0)]
        shown += [] if read is None else [(read, items[..., 1] > 0)]
        return torch.cat([states for states, _ in shown], 1), torch.cat([known for _, known in shown], 1)

    def decode(self, ids: Any, positions: Any, visible: Any, memory: Any, known: Any, cache: Any = None) -> Any:
        """With queries, they stand at each text's first positions, whatever ids are there."""
        embedded = self.embeddings(ids) * self.scale
        if count := self.config.queries:
            embedded = torch.where(positions[..., None] < count, self.queries(positions.clamp(max=count - 1)), embedded)
        return self.decoder(embedded, positions, visible, memory, known, cache)

    def forward(
        self,
        input_ids: torch.Tensor,
        patches: torch.Tensor | None = None,
        cells: torch.Tensor | None = None,
        items: torch.Tensor | None = None,
        llm: Any = None,
        llm_input_ids: torch.Tensor | None = None,
    ) -> CreamOutput:
        """One text for each page, without padding in the texts.

        With queries, `input_ids` is the prompt alone; given `llm`, the logits are its own over `llm_input_ids`.
        """
        seen = None if patches is None else self.bridge(self.vision(patches, cells))
        memory = self.join(seen, cells, None if items is None else self.read(items), items)
        count = self.config.queries
        ids = nn.functional.pad(input_ids, (count, 0))
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        hidden = self.decode(ids, positions, text_mask(0 * ids, positions, ids.shape[1] * bool(count)), *memory)
        if not count:
            return CreamOutput(logits=self.head(hidden))
        prefix = self.projector(hidden[:, :count])
        if llm is None:
            return CreamOutput(prefix=prefix)
        embedded = torch.cat([prefix, llm.get_input_embeddings()(llm_input_ids)], 1)
        positions = torch.arange(embedded.shape[1], device=ids.device).expand(len(ids), -1)
        mask = additive(text_mask(0 * positions, positions, count), embedded.dtype)
        logits = llm(inputs_embeds=embedded, attention_mask=mask, position_ids=positions, use_cache=False).logits
        return CreamOutput(logits=logits[:, count:], prefix=prefix)


CreamConfig.register_for_auto_class()
CreamModel.register_for_auto_class("AutoModel")
