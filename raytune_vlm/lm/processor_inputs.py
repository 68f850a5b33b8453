"""Inputs for an image-text model of no known family, made by its own processor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image

from raytune_vlm.data.batches import Arrays, Batch, Sample
from raytune_vlm.data.images import decode
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.collate import Collator, bundles_of

PER_TOKEN, PER_IMAGE = "token.", "image."  # prefixes of a batch's arrays that go to the model as they are
Images = Sequence[Sequence[PIL.Image.Image]]  # of each row


class ProcessorInputs:
    """The processor never sees users' text: it gets the images alone, with an end token around each."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer

    def _process(self, images: Images) -> Arrays:
        end = self.tokenizer.eos_token
        texts = [end + "".join(self.processor.image_token + end for _ in own) for own in images]
        given: dict[str, Any] = {"images": [list(own) for own in images]} if images[0] else {}
        given |= {"padding": True, "padding_side": "right"} if len(images) > 1 else {}
        made = self.processor(
            text=texts if len(texts) > 1 else texts[0], **given, add_special_tokens=False, return_tensors="pt"
        )
        return {name: value.numpy() for name, value in made.items()}

    def spellings(self, sizes: tuple[tuple[int, int], ...]) -> list[str]:
        """The text that the processor puts in place of each of a sample's images. It may depend on their number."""
        try:
            ids = self._process([[PIL.Image.new("RGB", size) for size in sizes]])["input_ids"][0]
        except ValueError as error:
            raise RecordError(f"the processor refuses its images: {error}") from None
        pieces = np.split(ids, np.flatnonzero(ids == self.tokenizer.eos_token_id))[1 : len(sizes) + 1]
        return [self.tokenizer.decode(piece[1:], clean_up_tokenization_spaces=False) for piece in pieces]

    def inputs(self, ids: np.ndarray, images: Images, prefixes: Sequence[int]) -> Arrays:
        """All that the model takes beside these rows of ids. `prefixes` are their lengths before the first answer.

        What the processor gives for each token, such as its type, is copied: to an image's token from the same one,
        and to a text token from the one that follows the image before it.
        """
        made = self._process(images)
        own = made.pop("input_ids")
        made.pop("attention_mask", None)
        origin = np.zeros_like(ids)
        for row, (is_image, was_image) in enumerate(zip(self._of_images(ids), self._of_images(own), strict=True)):
            if len(ids) > 1 and is_image.sum() != was_image.sum():
                raise ValueError("the processor gives these images other tokens together")
            origin[row] = np.append(-1, np.flatnonzero(was_image))[np.cumsum(is_image)] + ~is_image
        by_token = {name for name, value in made.items() if value.shape[:2] == own.shape and "pixel" not in name}
        made |= {name: made[name][np.arange(len(ids))[:, None], origin] for name in by_token}
        if made.pop("labels", None) is not None and "token_type_ids" in made:
            # As PaliGemma's: tokens of type 0 all see each other, so an answer of that type would see itself.
            made["token_type_ids"] = (np.arange(ids.shape[1]) >= np.array(prefixes)[:, None]).astype(np.int64)
        return {(PER_TOKEN if name in by_token else PER_IMAGE) + name: value for name, value in made.items()}

    def _of_images(self, ids: np.ndarray) -> np.ndarray:
        return np.isin(ids, self.processor.image_token_ids)

    def collate(self, collator: Collator, samples: Sequence[Sample], budget: int) -> list[Batch]:
        """Padded rows, whose images the processor pads in its own way. Not every model takes a row without any."""

        def batches(members: Sequence[int], budget: int) -> list[Batch]:
            made = []
            for batch in collator([samples[at] for at in members], budget):
                rows = [samples[members[at]] for at in batch.members]
                batch = replace(batch, members=[members[at] for at in batch.members])
                images = [[decode(one.image(key)) for key in one.row["images"]] for one in rows]
                prefixes = [int(np.argmax(one.row["labelled"])) or one.row["prompt_length"] for one in rows]
                try:
                    arrays = batch.arrays | self.inputs(batch.arrays["ids"], images, prefixes)
                    made.append(replace(batch, arrays=arrays, encodes=bool(images[0])))
                except (
                    Exception
                ):  # a processor may take one text only, or have no padding. Any other fault recurs below
                    if len(bundles_of(rows)) == 1:
                        raise
                    made += batches(batch.members, 1)
            return made

        groups = ([at for at, one in enumerate(samples) if bool(one.row["images"]) == sees] for sees in (True, False))
        return [batch for members in groups for batch in batches(members, budget)]

    def with_blank(self, ids: np.ndarray) -> tuple[np.ndarray, Arrays]:
        """Rows of text with an image after their ends, where it changes nothing but runs the tower."""
        blanks = [[PIL.Image.new("RGB", (256, 64), "white")]] * len(ids)
        ids = np.concatenate([ids, self._process(blanks)["input_ids"]], 1)
        return ids, self.inputs(ids, blanks, [0] * len(ids))


def model_inputs(arrays: Any, prefix: str) -> dict[str, Any]:
    """Those of a batch's arrays with this prefix, under the model's own names."""
    return {name.removeprefix(prefix): value for name, value in arrays.items() if name.startswith(prefix)}
