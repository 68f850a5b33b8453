"""A sweep's trials, and their scheduling under Ray Tune."""

from raytune_vlm.former_names import forward

__getattr__ = forward(__name__)
