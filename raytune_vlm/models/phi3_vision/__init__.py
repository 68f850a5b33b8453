"""Phi-3-vision, assembled from stock modules. Importing this package teaches transformers' Auto classes to load it."""

import transformers

from raytune_vlm.models.phi3_vision.model import Phi3VConfig, Phi3VForCausalLM
from raytune_vlm.models.phi3_vision.processor import Phi3VProcessor

transformers.AutoConfig.register("phi3_v", Phi3VConfig, exist_ok=True)
transformers.AutoModelForImageTextToText.register(Phi3VConfig, Phi3VForCausalLM, exist_ok=True)

__all__ = ["Phi3VConfig", "Phi3VForCausalLM", "Phi3VProcessor"]
