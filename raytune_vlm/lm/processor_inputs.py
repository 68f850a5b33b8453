"""Inputs for an image-text model of no known family, made by its own processor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image

from raytune_vlm.data.batches import Arrays, Batch, Sample
from raytune_vlm.data.images import decode
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.collate import Collator

PER_TOKEN, PER_IMAGE = "token.", "image."  # prefixes of a batch's arrays that go to the model as they are


class ProcessorInputs:
    """The processor never sees users' text: it gets the images alone, with an end token around each."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer

    def _process(self, images: Sequence[PIL.Image.Image]) -> Arrays:
        end = self.tokenizer.eos_token
        text = end + "".join(self.processor.image_token + end for _ in images)
        given = {"images": [list(images)]} if images else {}
        made = self.processor(text=text, **given, add_special_tokens=False, return_tensors="pt")
        return {name: value.numpy() for name, value in made.items()}

    def spellings(self, sizes: tuple[tuple[int, int], ...]) -> list[str]:
        """The text that the processor puts in place of each of a sample's images. It may depend on their number."""
        try:
            ids = self._process([PIL.Image.new("RGB", size) for size in sizes])["input_ids"][0]
        except ValueError as error:
            raise RecordError(f"the processor refuses its images: {error}") from None
        pieces = np.split(ids, np.flatnonzero(ids == self.tokenizer.eos_token_id))[1 : len(sizes) + 1]
        return [self.tokenizer.decode(piece[1:], clean_up_tokenization_spaces=False) for piece in pieces]

    def inputs(self, ids: np.ndarray, images: Sequence[PIL.Image.Image]) -> Arrays:
        """All that the model takes beside one sample's ids.

        What the processor gives for each token, such as its type, is copied: to an image's token from the same one,
        and to a text token from the one that follows the image before it.
        """
        made = self._process(images)
        own = made.pop("input_ids")[0]
        made.pop("attention_mask", None)
        is_image = np.isin(ids, self.processor.image_token_ids)
        marks = np.append(-1, np.flatnonzero(np.isin(own, self.processor.image_token_ids)))
        origin = marks[np.cumsum(is_image)] + ~is_image
        by_token = {name for name, value in made.items() if value.shape[:2] == (1, len(own)) and "pixel" not in name}
        return {
            (PER_TOKEN if name in by_token else PER_IMAGE) + name: value[:, origin] if name in by_token else value
            for name, value in made.items()
        }

    def collate(self, collator: Collator, samples: Sequence[Sample], budget: int) -> list[Batch]:
        batches = collator(samples, 1)
        for batch in batches:  # one sample each: only the model's family knows how to pad its images
            sample = samples[batch.members[0]]
            images = [decode(sample.image(key)) for key in sample.row["images"]]
            batch.arrays |= self.inputs(batch.arrays["ids"][0], images)
            batch.encodes = bool(images)
        return batches

    def with_blank(self, ids: np.ndarray) -> tuple[np.ndarray, Arrays]:
        """A text sample with an image after its end, where it changes nothing but runs the tower."""
        blank = [PIL.Image.new("RGB", (256, 64), "white")]
        ids = np.append(ids, self._process(blank)["input_ids"][0])
        return ids, self.inputs(ids, blank)


def model_inputs(arrays: Any, length: int | None = None) -> dict[str, Any]:
    """A batch's arrays under the model's own names, for the sample's first `length` tokens."""
    whole = {name.removeprefix(PER_IMAGE): value for name, value in arrays.items() if name.startswith(PER_IMAGE)}
    return whole | {
        name.removeprefix(PER_TOKEN): value[:, :length] for name, value in arrays.items() if name.startswith(PER_TOKEN)
    }
