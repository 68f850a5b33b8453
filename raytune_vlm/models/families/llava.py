"""LLaVA 1.5: every image is one square, with a fixed number of tokens."""

from raytune_vlm.models.families.base import Family

_TOWERS = {"projector": "model.multi_modal_projector", "vision": "model.vision_tower"}
LLAVA = Family("model.language_model", _TOWERS, ("pixel_values",), bare_template=True)
