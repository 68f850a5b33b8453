"""A CLIP tower and a projector inside Phi-3, under the published checkpoint's names."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import CLIPVisionConfig, CLIPVisionModel, Phi3Config, Phi3ForCausalLM, Phi3Model
from transformers.modeling_outputs import BaseModelOutputWithPooling

# ViT-L/14 at 336 pixels, which the published config.json names but does not describe.
_CLIP = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_CLIP |= {"image_size": 336, "patch_size": 14}
_EMBEDDINGS, _ALIAS = "model.embed_tokens.weight", "model.vision_embed_tokens.wte.weight"


class Phi3VConfig(Phi3Config):
    model_type = "phi3_v"

    image_token_id: int = 32044
    embd_layer: dict | None = None
    clip: dict | None = None  # where the tower differs from the published one


class ImageEmbedding(torch.nn.Module):
    def __init__(self, config: Phi3VConfig) -> None:
        super().__init__()
        clip = CLIPVisionConfig(**_CLIP | (config.clip or {}))
        self.img_processor = CLIPVisionModel._from_config(clip, attn_implementation=config._attn_implementation)
        merged, width = 4 * clip.hidden_size, config.hidden_size
        self.img_projection = torch.nn.Sequential(
            torch.nn.Linear(merged, width), torch.nn.GELU(), torch.nn.Linear(width, width)
        )
        # The separators are buffers, so they never train: PEFT could save them only with the whole tower.
        self.glb_GN = torch.nn.Buffer(torch.zeros(1, 1, merged))
        self.sub_GN = torch.nn.Buffer(torch.zeros(1, 1, 1, merged))
        self.thumbnail_first = (config.embd_layer or {}).get("hd_transform_order", "sub_glb") == "glb_sub"

    def _lines(self, tiles: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        """[rows * columns, patches, width] to one map of 2x2 blocks, read line by line with a separator after each."""
        side = round(tiles.shape[1] ** 0.5) // 2
        blocks = tiles.reshape(rows, columns, side, 2, side, 2, -1).permute(0, 2, 1, 4, 3, 5, 6)
        lines = blocks.reshape(rows * side, columns * side, -1)
        return torch.cat([lines, self.sub_GN[0].to(lines).expand(len(lines), 1, -1)], 1).flatten(0, 1)

    def forward(self, pixel_values: torch.Tensor, image_sizes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """[images, tiles, 3, side, side] and each image's padded height and width, to each one's embeddings."""
        grids = (image_sizes // pixel_values.shape[-1]).tolist()
        counts = [1 + rows * columns for rows, columns in grids]
        tiles = torch.cat([image[:count] for image, count in zip(pixel_values, counts, strict=True)])
        states = self.img_processor(tiles, output_hidden_states=True).hidden_states[-2][:, 1:]
        sequences = []
        for image, grid in zip(states.split(counts), grids, strict=True):
            pieces = [self._lines(image[1:], *grid), self.glb_GN[0].to(image), self._lines(image[:1], 1, 1)]
            sequences.append(torch.cat(pieces[::-1] if self.thumbnail_first else pieces))
        return self.img_projection(torch.cat(sequences)).split([len(one) for one in sequences])


class Phi3VModel(Phi3Model):
    config: Phi3VConfig

    def __init__(self, config: Phi3VConfig) -> None:
        super().__init__(config)
        self.vision_embed_tokens = ImageEmbedding(config)
        self.post_init()

    def get_image_features(self, pixel_values: torch.Tensor, image_sizes: torch.Tensor, **_: Any) -> Any:
        return BaseModelOutputWithPooling(pooler_output=self.vision_embed_tokens(pixel_values, image_sizes))


class Phi3VForCausalLM(Phi3ForCausalLM):
    config: Phi3VConfig
    input_modalities = ("image", "text")
    _keys_to_ignore_on_load_unexpected = [_ALIAS]

    def __init__(self, config: Phi3VConfig) -> None:
        super(Phi3ForCausalLM, self).__init__(config)  # which would build a second decoder
        self.model = Phi3VModel(config)
        self.vocab_size = config.vocab_size
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def from_pretrained(cls, folder: Any, *arguments: Any, **options: Any) -> Any:
        """The embeddings have two names, and a checkpoint may hold either or both."""
        files = Path(folder).glob("*.safetensors")
        stored = {key for file in files for key in safe_open(file, "pt").keys()}  # noqa: SIM118
        if _ALIAS in stored and _EMBEDDINGS not in stored:
            options["key_mapping"] = {_ALIAS: _EMBEDDINGS}
        return super().from_pretrained(folder, *arguments, **options)

    def get_encoder(self, modality: str | None = None) -> Any:
        return self.model.vision_embed_tokens.img_processor if modality == "image" else self

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: Any = None,
        inputs_embeds: Any = None,
        pixel_values: Any = None,
        image_sizes: Any = None,
        logits_to_keep: Any = 0,
        **options: Any,
    ) -> Any:
        """An image's places hold `image_token_id` or, as the original processor writes them, negative ids."""
        if pixel_values is not None and not (cache is not None and cache.get_seq_length()):
            places = (input_ids < 0) | (input_ids == self.config.image_token_id)
            embedded = self.get_input_embeddings()(input_ids.clamp(min=0))
            features = torch.cat(self.model.vision_embed_tokens(pixel_values, image_sizes))
            input_ids, inputs_embeds = None, embedded.index_put((places,), features.to(embedded))
        return super().forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            logits_to_keep=logits_to_keep,
            **options,
        )
