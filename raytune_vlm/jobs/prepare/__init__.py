"""The stages before training: the checked task, the splits, and their cached features."""

from raytune_vlm.former_names import forward

__getattr__ = forward(__name__)
