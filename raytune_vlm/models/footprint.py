"""What a task's model asks of memory, counted without loading its weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Activations:
    """How many numbers each token leaves in memory until the backward pass."""

    layers: int
    width: int
    in_layer: int
    elsewhere: int = 0

    def per_token(self, checkpointing: bool) -> int:
        stack = self.layers * self.width + self.in_layer if checkpointing else self.layers * self.in_layer
        return stack + self.elsewhere


@dataclass(frozen=True)
class Footprint:
    frozen: int  # parameters
    trainable: int
    activations: Activations
    quantised: int = 0  # of the frozen ones
    cpu_tokens: int = 1024  # the default micro-batch on a CPU


def in_decoder_layer(config: Any) -> int:
    """`Activations.in_layer` of a causal language model with this configuration."""
    return 14 * config.hidden_size + 4 * (getattr(config, "intermediate_size", None) or 4 * config.hidden_size)


def count(parameters: Iterable[Any]) -> tuple[int, int]:
    """The frozen and the trainable among these parameters, which may be on the meta device."""
    sizes = [(one.numel(), one.requires_grad) for one in parameters]
    return sum(size for size, trains in sizes if not trains), sum(size for size, trains in sizes if trains)


def of_language_model(model: Any, spec: Any) -> Activations:
    """`spec` is the model's `ModelSpec`."""
    config = model.config.get_text_config()
    logits = 6 * config.vocab_size if spec.why_not_packed or not spec.fast.label_logits else 0
    return Activations(config.num_hidden_layers, config.hidden_size, in_decoder_layer(config), logits)
