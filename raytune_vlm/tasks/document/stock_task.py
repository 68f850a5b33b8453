"""Documents on a stock model: each example becomes a conversation."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytune_vlm.data.images import Picture
from raytune_vlm.data.shards import Row
from raytune_vlm.errors import UserError
from raytune_vlm.lm.conversation import Conversation, Image, Text, Turn
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.thoughts import without_thoughts
from raytune_vlm.models.settings import FastSettings, LoraSettings, ModelSettings
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.document.examples import Example, painted_file
from raytune_vlm.tasks.document.page import Page, is_page, page_text
from raytune_vlm.tasks.document.settings import DocumentModel, DocumentOptions, DocumentSource
from raytune_vlm.tasks.document.task import DocumentTask
from raytune_vlm.tasks.language import LanguageTask
from raytune_vlm.tasks.protocol import Arrays, Placement, Sample
from raytune_vlm.tasks.view import View

_CREAM_OPTIONS = ("contrastive", "query_loss", "overflow", "repetition_penalty")


class StockTask(DocumentTask, LanguageTask):
    bare_questions = 1.0

    def __init__(self, model: DocumentModel, lora: LoraSettings, fast: FastSettings, options: DocumentOptions) -> None:
        given = [f"model.{k}" for k in model.model_dump(exclude_defaults=True) if k not in ModelSettings.model_fields]
        given += [f"document.{key}" for key in options.model_dump(exclude_defaults=True) if key in _CREAM_OPTIONS]
        if given:
            raise UserError(f"{given[0]} is for Cream, whose model.name is a BART, an mBART or a saved Cream")
        super().__init__(model, lora, fast, options)
        self.shows_pixels, self.shows_words = options.inputs != "ocr", options.inputs != "pixels"

    def chat_options(self) -> tuple[ChatOptions, str]:
        return self.options.chat, "document.chat"

    def check(self) -> list[str]:
        if self.shows_pixels and not self.family.towers:
            raise UserError(f"model.name: {self.model.name} reads only text; set document.inputs to ocr")
        return super().check()

    def check_data(self, images: int) -> None:
        super().check_data(images * self.shows_pixels)

    def rows_key(self, source: DocumentSource) -> str:
        return self.lm.key

    def row(self, picture: Picture, page: Page, example: Example) -> Row:
        """The page comes before the prompt, so that all questions about it share one prefix."""
        parts: list[Text | Image] = [Image(picture)] if self.shows_pixels else []
        if self.shows_words and (text := page_text(page, example.hidden, example.dropped)):
            parts += [Text(text, body=True), Text("\n\n")]
        turns = [Turn("user", [*parts, Text(example.prompt)])]
        turns += [Turn("assistant", [Text(answer)]) for answer in example.answers[:1]]
        worse = Conversation([turns[0], Turn("assistant", [Text(example.rejected)])]) if example.rejected else None
        conversation = Conversation(turns, rejected=worse, desirable=example.desirable)
        return self.conversation_row(conversation, [picture] * self.shows_pixels)

    def _as_chat(self, sample: Sample, page: Page, example: Example) -> Sample:
        key = sample.row["images"][0]
        row = {**sample.row, "images": [key] * self.shows_pixels}
        if example != Example.of(row):
            row |= self.row(Picture(key, sample.image(key), page.width, page.height), page, example).columns
            row |= example.columns()
        if not (example.painted and self.shows_pixels):
            return replace(sample, row=row)
        picture = painted_file(sample.image(key), page, example)
        row["images"] = [fingerprint(key, example.task, [page.words[at].box for at in example.painted])]
        return Sample(row, sample.seed, lambda _: picture)

    def chats(self, samples: Sequence[Sample], training: bool) -> list[Sample]:
        return [self.visit(sample, training, functools.partial(self._as_chat, sample)) for sample in samples]

    def given(self, sample: Sample, page: Page, example: Example) -> View:
        return LanguageTask.view(self, self._as_chat(sample, page, example))

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        return super().score(list(map(without_thoughts, predictions)))

    def sort_key(self, prediction: Mapping[str, Any]) -> tuple[float, ...]:
        return super().sort_key(without_thoughts(prediction))

    def submission(self, predictions: Sequence[Mapping[str, Any]]) -> Any:
        return super().submission(list(map(without_thoughts, predictions)))

    def why_not_frozen(self) -> str | None:
        return super().why_not_frozen() if self.shows_pixels else "the model is shown no pixels"

    def pixels(self, image: bytes) -> Arrays:
        return {} if is_page(image) else super().pixels(image)

    def build_encoder(self, placement: Placement) -> Callable[[Sequence[Arrays]], list[Arrays]]:
        encode = super().build_encoder(placement)

        def pictures_only(inputs: Sequence[Arrays]) -> list[Arrays]:
            features = iter(encode(list(filter(None, inputs))) if any(inputs) else ())
            return [next(features) if one else {} for one in inputs]

        return pictures_only
