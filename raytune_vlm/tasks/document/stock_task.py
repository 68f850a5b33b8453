"""Documents on a stock model: each example becomes a conversation, and the chat task does the rest."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raytune_vlm.data.images import ImageReader, Picture
from raytune_vlm.data.shards import Row
from raytune_vlm.errors import UserError
from raytune_vlm.models.settings import FastSettings, LoraSettings, ModelSettings, Precision
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.chat.conversation import Conversation, Fields, Image, Text, Turn
from raytune_vlm.tasks.chat.settings import ChatSource
from raytune_vlm.tasks.chat.task import ChatTask
from raytune_vlm.tasks.document.examples import Example, painted_file
from raytune_vlm.tasks.document.page import Page, is_page, page_text
from raytune_vlm.tasks.document.settings import DocumentModel, DocumentOptions, DocumentSource
from raytune_vlm.tasks.document.task import DocumentTask
from raytune_vlm.tasks.footprint import Footprint
from raytune_vlm.tasks.protocol import Arrays, Batch, Placement, Sample
from raytune_vlm.tasks.view import View

if TYPE_CHECKING:
    from raytune_vlm.tasks.model import TaskModel

_CREAM_OPTIONS = ("contrastive", "overflow", "repetition_penalty")
_READY_MADE = ChatSource(path="/", format=f"{__name__}:ready_made")


def ready_made(fields: Fields) -> list[Conversation]:
    """The chat format of a record that holds a finished conversation."""
    return [fields.get("conversation")]


class _Loaded(ImageReader):
    def load(self, reference: Any) -> Picture:
        return reference


class StockTask(DocumentTask):
    bare_questions = 1.0

    def __init__(self, model: DocumentModel, lora: LoraSettings, fast: FastSettings, options: DocumentOptions) -> None:
        super().__init__(model, lora, fast, options)
        given = [f"model.{k}" for k in model.model_dump(exclude_defaults=True) if k not in ModelSettings.model_fields]
        given += [f"document.{key}" for key in options.model_dump(exclude_defaults=True) if key in _CREAM_OPTIONS]
        if given:
            raise UserError(f"{given[0]} is for Cream, whose model.name is a BART, an mBART or a saved Cream")
        self.chat = ChatTask(model, lora, fast, options.chat)
        self.shows_pixels, self.shows_words = options.inputs != "ocr", options.inputs != "pixels"

    def check(self) -> list[str]:
        if self.shows_pixels and not self.chat.family.towers:
            raise UserError(f"model.name: {self.model.name} reads only text; set document.inputs to ocr")
        return self.chat.check()

    def check_data(self, images: int) -> None:
        self.chat.check_data(images * self.shows_pixels)

    def model_key(self) -> str:
        return self.chat.model_key()

    def rows_key(self, source: DocumentSource) -> str:
        return self.chat.reader_key(_READY_MADE)

    def row(self, picture: Picture, page: Page, example: Example) -> Row:
        """The page comes before the prompt, so that all questions about it share one prefix."""
        parts: list[Text | Image] = [Image(picture)] if self.shows_pixels else []
        if self.shows_words and (text := page_text(page, example.hidden)):
            parts += [Text(text, body=True), Text("\n\n")]
        turns = [Turn("user", [*parts, Text(example.prompt)])]
        turns += [Turn("assistant", [Text(answer)]) for answer in example.answers[:1]]
        (row,) = self.chat.read({"conversation": Conversation(turns)}, _READY_MADE, _Loaded(""), bool(example.answers))
        return row

    def _as_chat(self, sample: Sample, page: Page, example: Example) -> Sample:
        key = sample.row["images"][0]
        row = {**sample.row, "images": [key] * self.shows_pixels}
        if example != Example.of(row):
            row |= self.row(Picture(key, sample.image(key), page.width, page.height), page, example).columns
        if not (example.painted and self.shows_pixels):
            return replace(sample, row=row)
        picture = painted_file(sample.image(key), page, example)
        row["images"] = [fingerprint(key, example.task, [page.words[at].box for at in example.painted])]
        return Sample(row, sample.seed, lambda _: picture)

    def collate(self, samples: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        chats = [self.visit(sample, training, functools.partial(self._as_chat, sample)) for sample in samples]
        return self.chat.collate(chats, budget, training)

    def given(self, sample: Sample, page: Page, example: Example) -> View:
        return self.chat.view(self._as_chat(sample, page, example))

    def footprint(self) -> Footprint:
        return self.chat.footprint()

    def filler(self) -> Batch:
        return self.chat.filler()

    def build(self, placement: Placement) -> "TaskModel":
        return self.chat.build(placement)

    def why_not_sharded(self) -> str | None:
        return self.chat.why_not_sharded()

    def why_not_frozen(self) -> str | None:
        return self.chat.why_not_frozen() if self.shows_pixels else "the model is shown no pixels"

    def encoder_key(self, precision: Precision) -> str:
        return self.chat.encoder_key(precision)

    def pixels(self, image: bytes) -> Arrays:
        return {} if is_page(image) else self.chat.pixels(image)

    def build_encoder(self, placement: Placement) -> Callable[[Sequence[Arrays]], list[Arrays]]:
        encode = self.chat.build_encoder(placement)

        def pictures_only(inputs: Sequence[Arrays]) -> list[Arrays]:
            features = iter(encode(list(filter(None, inputs))) if any(inputs) else ())
            return [next(features) if one else {} for one in inputs]

        return pictures_only

    def export(self, weights: str, folder: str, merge: bool) -> float:
        return self.chat.export(weights, folder, merge)
