"""Phi-3-vision: an image is a padded stack of crops, and the tower lives inside the decoder."""

from raytune_vlm.models.families.base import Family

_TOWERS = {"projector": "model.vision_embed_tokens.img_projection", "vision": "model.vision_embed_tokens.img_processor"}
PHI3_V = Family("model", _TOWERS, ("pixel_values", "image_sizes"), bare_template=True)
