"""InternVL: an image is a grid of tiles and a thumbnail, and the tower encodes each tile apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from raytune_vlm.models.families.base import Family
from raytune_vlm.models.families.llava import LLAVA


class InternVL(Family):
    def token_counts(self, pieces: Sequence[Any], pixels: Sequence[Mapping[str, Any]]) -> list[int]:
        return [len(pieces[0]) * len(image["pixel_values"]) for image in pixels]


INTERNVL = InternVL(LLAVA.decoder, LLAVA.towers, ("pixel_values",), bare_template=True)
