"""Phi-3-vision: an image is a padded stack of crops, and the tower lives inside the decoder."""

from raytune_vlm.models.families.base import Family


class Phi3V(Family):
    host_inputs = ("image_sizes",)


_TOWERS = {"projector": "model.vision_embed_tokens.img_projection", "vision": "model.vision_embed_tokens.img_processor"}
PHI3_V = Phi3V("model", _TOWERS, ("pixel_values", "image_sizes"), bare_template=True)
