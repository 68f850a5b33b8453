"""Idefics3 and SmolVLM: an image is a row of tiles, and the tower encodes each tile apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from raytune_vlm.models.families.base import Family


class Idefics(Family):
    pixel_axis = 1
    video_inputs = ("pixel_values", "pixel_attention_mask")  # a frame is a tile
    host_inputs = ("pixel_attention_mask",)

    def encode(self, model: Any, inputs: Mapping[str, Any]) -> list[Any]:
        """The tower's parts in turn. Its own call looks on the device for tiles and patches that are only padding."""
        from raytune_vlm.models.attention import additive
        from raytune_vlm.models.tensors import upload

        tower, tiles = model.model.vision_model, inputs["pixel_values"].flatten(0, 1).to(model.dtype)
        side, pixels = tower.patch_size, inputs["pixel_attention_mask"].cpu().flatten(0, 1)
        real = pixels.unfold(1, side, side).unfold(2, side, side)[..., 0, 0].bool().contiguous()  # padding comes last
        patches = upload(real.numpy(), tiles.device)
        mask = None if real.all() else additive(patches.flatten(1), tiles.dtype).transpose(0, 2)
        embedded = tower.embeddings(tiles, patches).contiguous()  # transposed, every norm after it would copy
        states = tower.encoder(inputs_embeds=embedded, attention_mask=mask).last_hidden_state
        return list(model.model.connector(tower.post_layernorm(states)))

    def token_counts(self, pieces: Sequence[Any], pixels: Sequence[Mapping[str, Any]]) -> list[int]:
        tiles = [image["pixel_values"].shape[1] for image in pixels]
        return [sum(map(len, pieces)) * count // sum(tiles) for count in tiles]


_TOWERS = {"projector": "model.connector", "vision": "model.vision_model"}
IDEFICS = Idefics("model.text_model", _TOWERS, ("pixel_values", "pixel_attention_mask"))
