"""What a task's model asks of memory, counted without loading its weights.

Sizes are in numbers of the working precision, so in half precision an fp32 number counts twice.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

PROCESS_BYTES = 1.0e9  # a worker's libraries, or on a GPU the CUDA context and its work space
FILL = 0.85  # of a GPU's free memory that tensors may take; the allocator's gaps and kernels' scratch get the rest
MOST_TOKENS = 16384  # a larger micro-batch is no faster


@dataclass(frozen=True)
class Activations:
    """What a batch holds beside the weights. Unless said otherwise, each figure is for one token."""

    layers: int
    width: int
    in_layer: int  # left by a layer until the backward pass
    elsewhere: int = 0
    passing: int | None = None  # at the widest point of one layer, and freed after it. Default: `in_layer`
    cached: int = 0  # keys and values, over all layers, while answers are generated
    per_answer: int = 0  # for each sample being answered, whatever its length: logits, and recurrent state
    fixed: int = 0  # for the whole batch: a chunk of logits, or a dequantised weight
    tower: "Activations | None" = None  # for a token of an image, if the batch encodes it. No layers if it is frozen
    cpu_waste: float = 1  # how much more than this the CPU's allocator takes

    def per_token(self, checkpointing: bool) -> int:
        stack = self.layers * self.width + self.in_layer if checkpointing else self.layers * self.in_layer
        own = stack + self.elsewhere + (self.passing or 0)
        if self.tower and self.tower.layers:
            return own + self.tower.per_token(checkpointing)
        return max(own, self._encoding)  # a frozen tower is done before the decoder begins

    @property
    def _encoding(self) -> int:
        return self.tower.passing or 0 if self.tower else 0

    def to_train(self, tokens: int, checkpointing: bool) -> int:
        return tokens * self.per_token(checkpointing) + self.fixed

    def to_score(self, tokens: int, samples: int, new_tokens: int) -> int:
        own = (self.passing or self.in_layer) + self.elsewhere + self.cached * bool(new_tokens)
        answers = samples * (new_tokens * self.cached + self.per_answer) * bool(new_tokens)
        return max(tokens * own + answers, tokens * self._encoding) + self.fixed


@dataclass(frozen=True)
class Footprint:
    frozen: int  # parameters
    trainable: int
    activations: Activations
    quantised: int = 0  # of the frozen ones
    cpu_tokens: int = 1024  # the default micro-batch on a CPU


def in_decoder_layer(config: Any) -> int:
    """`Activations.in_layer` of a causal language model with this configuration, as transformers runs it."""
    return 14 * config.hidden_size + 4 * (getattr(config, "intermediate_size", None) or 4 * config.hidden_size)


def count(parameters: Iterable[Any]) -> tuple[int, int]:
    """The frozen and the trainable among these parameters, which may be on the meta device."""
    sizes = [(one.numel(), one.requires_grad) for one in parameters]
    return sum(size for size, trains in sizes if not trains), sum(size for size, trains in sizes if trains)


def of_language_model(model: Any, spec: Any) -> Activations:
    config = model.config.get_text_config()
    return Activations(config.num_hidden_layers, config.hidden_size, in_decoder_layer(config), 0)
