"""A family's defaults, which are those of a text model: one axis of positions, and causal attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

Towers = Mapping[str, str | tuple[str, ...]]  # the module, or modules, of `vision` and of `projector`


@dataclass(frozen=True)
class Family:
    decoder: str = "model"
    towers: Towers = field(default_factory=dict)
    pixel_inputs: tuple[str, ...] = ()
    bare_template: bool = False  # its template may leave out the start token, and the end of each answer
    pixel_axis = 0  # along which the processor's outputs for several images are joined
    grid_positions = False  # whether an image's tokens form one grid, with three-axis rotary positions
    video_inputs: ClassVar[tuple[str, ...]] = ()  # the processor's names for a clip's `pixel_inputs`
    host_inputs: ClassVar[tuple[str, ...]] = ()  # sizes that `encode` reads; reading them off a GPU would wait for it
    lone_images_differ = False  # whether the processor gives an image another form when its sample has others
    mutual_images = False  # whether the tokens of an image all see each other
    image_text_merges = False  # whether the text around an image's tokens can merge with its neighbours into one token
    generic = False  # whether only the model's own forward pass knows how images go in

    def towers_in(self, model: Any) -> Towers:
        return self.towers

    def join(self, pixels: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """The tower's inputs for several images."""
        return {name: np.concatenate([one[name] for one in pixels], self.pixel_axis) for name in self.pixel_inputs}

    def encode(self, model: Any, inputs: Mapping[str, Any]) -> list[Any]:
        """Pieces of [tokens, width] from one call of the tower and projector."""
        return list(self._features(model, inputs).pooler_output)

    def _features(self, model: Any, inputs: Mapping[str, Any]) -> Any:
        return model.model.get_image_features(**{name: inputs[name] for name in self.pixel_inputs}, return_dict=True)

    def token_counts(self, pieces: Sequence[Any], pixels: Sequence[Mapping[str, np.ndarray]]) -> list[int]:
        """How many of the rows that `encode` gave belong to each image."""
        return [len(piece) for piece in pieces]

    def feature_width(self, config: Mapping[str, Any]) -> int:
        """Numbers kept for each image token."""
        return text_width(config)

    def adapt(self, decoder: Any) -> None:
        """Ready the decoder for `decoder_inputs`."""

    def decoder_inputs(self, ids: Any, image_at: Any, inner: Sequence[Any]) -> dict[str, Any]:
        """What the decoder takes of the features that are beyond the embeddings' width."""
        return {}

    def row_mask(self, config: Any, embedded: Any, image_at: Any) -> Any:
        """The decoder's own mask for padded rows. Padding is on the right, so no real token sees any."""
        return embedded.new_ones(embedded.shape[:2]).long()

    def number_images(self, processor: Any, ids: np.ndarray, spellings: Sequence[str]) -> tuple[np.ndarray, list[Any]]:
        """Where `image_text_merges`: the processor's ids with image k's tokens as -(k + 1), and each image's grid."""
        raise NotImplementedError

    def grid(self, pixels: Mapping[str, Any], tokens: int) -> tuple[int, int]:
        """Rows and columns of an image's tokens."""
        return 1, tokens

    def video_mark(self, processor: Any) -> str:
        """What its chat template writes for a clip."""
        return processor.video_token

    def frame_token(self, processor: Any) -> str:
        return processor.image_token

    def video_grid(self, made: Mapping[str, Any], tokens: int, config: Mapping[str, Any]) -> tuple[int, ...]:
        """Rows and columns of a clip's tokens, and then the place in time of each such grid."""
        return 1, tokens

    def positions(self, tokens: np.ndarray, grids: Sequence[Sequence[int]]) -> np.ndarray:
        """[axes, tokens] rotary positions of one sample, in which image k's tokens are -(k + 1)."""
        return np.arange(len(tokens))[None]


def roots(modules: str | tuple[str, ...]) -> tuple[str, ...]:
    return (modules,) if isinstance(modules, str) else modules


def token_count(grid: Sequence[int]) -> int:
    return grid[0] * grid[1] * max(len(grid) - 2, 1)


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**config, **(config.get("text_config") or {})}


def text_width(config: Mapping[str, Any]) -> int:
    """LLaVA 1.5 leaves it at Llama's default."""
    return text_config(config).get("hidden_size", 4096)
