"""The `chat` task: conversations as its formats read them, tokenised once."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from raytune_vlm.data import tables
from raytune_vlm.data.fields import Fields, as_text
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.shards import Row
from raytune_vlm.data.video import Clip
from raytune_vlm.lm import tokens
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.thoughts import without_thoughts
from raytune_vlm.settings import fingerprint, plug_in_source
from raytune_vlm.tasks import text_scores
from raytune_vlm.tasks.chat import demo, formats
from raytune_vlm.tasks.chat.boxes import with_boxes
from raytune_vlm.tasks.chat.media import load_media
from raytune_vlm.tasks.chat.settings import ChatSource
from raytune_vlm.tasks.language import LanguageTask
from raytune_vlm.tasks.protocol import Direction, Sample
from raytune_vlm.tasks.view import Figure, Piece, View


class ChatTask(LanguageTask):
    name = "chat"
    Options = ChatOptions
    Source = ChatSource
    schema = tokens.SCHEMA
    metrics: Mapping[str, Direction] = {"exact_match": "max", "anls": "max"}

    def reader_key(self, source: ChatSource) -> str:
        return fingerprint(self.lm.key, plug_in_source(source.format))

    def units(self, source: ChatSource, labelled: bool) -> Iterator[tables.Unit]:
        return formats.units(source, labelled)

    def read(self, record: Any, source: ChatSource, images: ImageReader, labelled: bool) -> Sequence[Row]:
        fields = Fields(record, source.fields, labelled)
        fields.sees = sees = bool(self.family.towers)
        rows = []
        for conversation in formats.conversations(fields, source):
            conversation, media = load_media(conversation, images, source.video)
            pictures = [one for one in media if not isinstance(one, Clip)]
            conversation = with_boxes(
                conversation, fields, pictures, self.tokeniser, self.files.config.get("model_type", "")
            )
            rows.append(row := self.conversation_row(conversation, media, as_text(fields.get("id"))))
            row.notes = [*row.notes, *["have no image, though the model reads images"] * (sees and not media)]
        return rows

    def question(self, prompt: str, images: Sequence[str], like: ChatSource | None) -> tuple[dict[str, Any], str]:
        return {"prompt": prompt, "images": list(images), "system": like and like.system}, "pairs"

    def reference(self, row: Mapping[str, Any]) -> dict[str, Any]:
        target, *others = row["answers"]
        return {"target": target or None, **({"also_right": others} if others else {})}

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        return text_scores.score(list(map(without_thoughts, predictions)))

    def illustrate(self, sample: Sample, prediction: Mapping[str, Any]) -> View:
        row = sample.row
        prompt = self.tokeniser.decode([one for one in row["tokens"][: row["prompt_length"]] if one >= 0])
        return View([Figure(sample.image(key)) for key in row["images"]], {"Prompt": [Piece(prompt)]})

    @classmethod
    def write_demo(cls, folder: Path) -> str:
        return demo.write_demo(folder)
