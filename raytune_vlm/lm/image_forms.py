"""For a family whose processor gives an image one form when it is its sample's only one, and another among others.

The feature cache knows an image but not its samples, so it holds both forms.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image

from raytune_vlm.data.batches import Arrays, Batch, Sample
from raytune_vlm.lm.collate import Collator

AMONG_OTHERS = "among_others."  # the prefix of that form's arrays and keys


def expansion(processor: Any, lone: np.ndarray, images: int) -> tuple[np.ndarray, tuple[int, int]]:
    """An image's ids in a sample with so many, and a grid of as many tokens as are cached."""
    square = processor.num_image_tokens + (processor.vision_feature_select_strategy != "default")
    return lone if images == 1 else np.full(square, lone[0]), (1, len(lone) + square)


def pixels_among_others(processor: Any, image: PIL.Image.Image) -> Arrays:
    made = processor(text=processor.image_token * 2, images=[[image, image]], return_tensors="pt")
    return {AMONG_OTHERS + name: made[name][:1].numpy() for name in ("pixel_values", "image_sizes")}


def form(arrays: Arrays, among_others: bool) -> Arrays:
    """One form's arrays, under their plain names."""
    chosen = (name for name in arrays if name.startswith(AMONG_OTHERS) == among_others)
    return {name.removeprefix(AMONG_OTHERS): arrays[name] for name in chosen}


def collate(collator: Collator, samples: Sequence[Sample], budget: int) -> list[Batch]:
    """Images among others get keys of their own, so that a pack never takes one form for the other."""
    mark = AMONG_OTHERS.encode()

    def pixels(image: bytes) -> Arrays:
        return form(collator.pixels(image.removeprefix(mark)), image.startswith(mark))

    def marked(sample: Sample) -> Sample:
        keys, cached = [AMONG_OTHERS + key for key in sample.row["images"]], sample.features
        return replace(
            sample,
            row={**sample.row, "images": keys},
            image=lambda key: mark + sample.image(key.removeprefix(AMONG_OTHERS)),
            features=cached and (lambda key: form(cached(key.removeprefix(AMONG_OTHERS)), True)),
        )

    told_apart = [marked(sample) if len(sample.row["images"]) > 1 else sample for sample in samples]
    return replace(collator, pixels=pixels)(told_apart, budget)
