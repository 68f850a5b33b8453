"""Gemma 3: an image is one square, or several under pan-and-scan, and the tokens of a square all see each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raytune_vlm.models.families.internvl import InternVL
from raytune_vlm.models.families.llava import LLAVA


class Gemma3(InternVL):
    mutual_images = True
    image_text_merges = True  # it begins and ends with line breaks

    def number_images(self, processor: Any, ids: np.ndarray, spellings: Sequence[str]) -> tuple[np.ndarray, list[Any]]:
        counts = [text.count(processor.tokenizer.image_token) for text in spellings]
        numbered = ids.copy()
        numbered[ids == processor.tokenizer.image_token_id] = np.repeat(-1 - np.arange(len(counts)), counts)
        return numbered, [(1, count) for count in counts]

    def row_mask(self, config: Any, embedded: Any, image_at: Any) -> Any:
        from transformers.models.gemma3 import modeling_gemma3 as stock

        ones = super().row_mask(config, embedded, image_at)
        if image_at is None:
            return ones
        kinds = ones.new_zeros(ones.numel()).index_fill_(0, image_at, 1).view_as(ones)
        squares = stock.get_block_sequence_ids_for_mask(kinds, kinds.device)
        return stock.create_masks_for_vision_model(config, embedded, ones, None, None, squares)


GEMMA3 = Gemma3(LLAVA.decoder, LLAVA.towers, ("pixel_values",), bare_template=True)
