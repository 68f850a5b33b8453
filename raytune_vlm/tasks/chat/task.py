"""The `chat` task: conversations as its formats read them, tokenised once."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa

from raytune_vlm.data import tables
from raytune_vlm.data.fields import Fields, as_text
from raytune_vlm.data.images import ImageReader, Picture
from raytune_vlm.data.shards import Row
from raytune_vlm.data.video import Clip
from raytune_vlm.lm import tokens
from raytune_vlm.lm.conversation import Conversation, Text
from raytune_vlm.lm.json_schema import AnswerSchema
from raytune_vlm.lm.pairs import judged
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.thoughts import after_thought, without_thoughts
from raytune_vlm.objectives.settings import Feedback
from raytune_vlm.settings import fingerprint, plug_in_source
from raytune_vlm.tasks import json_scores, text_scores
from raytune_vlm.tasks.chat import demo, formats, tool_scores
from raytune_vlm.tasks.chat.boxes import with_boxes
from raytune_vlm.tasks.chat.calls import syntax_of
from raytune_vlm.tasks.chat.json_answers import held_to, require_json
from raytune_vlm.tasks.chat.media import load_media
from raytune_vlm.tasks.chat.replies import as_message, call_opening
from raytune_vlm.tasks.chat.settings import ChatSource
from raytune_vlm.tasks.language import LanguageTask
from raytune_vlm.tasks.protocol import Direction, Sample
from raytune_vlm.tasks.view import View


class ChatTask(LanguageTask):
    name = "chat"
    Options = ChatOptions
    Source = ChatSource
    objective_demos = {"dpo": demo.write_dpo_demo}
    schema = tokens.SCHEMA.append(pa.field("scores_calls", pa.bool_()))
    metrics: Mapping[str, Direction] = {
        "exact_match": "max",
        "anls": "max",
        "rouge_l": "max",
        "cer": "min",
        "cut_off": "min",
    }
    takes_json_schema = True

    @classmethod
    def source_metrics(cls, sources: Sequence[ChatSource]) -> dict[str, Direction]:
        return dict.fromkeys(tool_scores.METRICS, "max") if any(source.each_answer for source in sources) else {}

    @classmethod
    def option_metrics(cls, options: ChatOptions) -> dict[str, Direction]:
        if options.json_schema is None:
            return {}
        fields = json_scores.field_metrics(AnswerSchema(options.json_schema))
        return dict.fromkeys(["json_valid", "field_f1", *fields], "max")

    @property
    def _answers(self) -> AnswerSchema | None:
        return None if self.options.json_schema is None else AnswerSchema(self.options.json_schema)

    def reader_key(self, source: ChatSource) -> str:
        return fingerprint(self.lm.key, plug_in_source(source.format))

    @classmethod
    def feedback(cls, source: ChatSource) -> Feedback:
        return formats.feedback(source)

    def check_source(self, source: ChatSource, labelled: bool) -> None:
        formats.check_source(source)

    def units(self, source: ChatSource, labelled: bool) -> Iterator[tables.Unit]:
        return formats.units(source, labelled)

    def read(self, record: Any, source: ChatSource, images: ImageReader, labelled: bool) -> Sequence[Row]:
        fields = Fields(record, source.fields, labelled)
        fields.sees = sees = bool(self.family.towers)
        rows, schema = list[Row](), self._answers
        for conversation in formats.conversations(fields, source):
            conversation, media = self._loaded(conversation, fields, images)
            if schema and conversation.desirable is not False:
                conversation = held_to(schema, conversation)
            name = as_text(fields.get("id"))
            if source.each_answer:
                rows += self._row_each(conversation, media, name)
            elif conversation.rejected:
                other, shown = self._loaded(conversation.rejected, fields, images)
                own = None if [one.key for one in shown] == [one.key for one in media] else shown
                rows.append(self.conversation_row(replace(conversation, rejected=other), media, name, own))
            else:
                rows.append(self.conversation_row(conversation, media, name))
            rows[-1].notes = [*rows[-1].notes, *["have no image, though the model reads images"] * (sees and not media)]
        for target in (self.reference(row.columns)["target"] for row in rows):
            if schema and target:
                require_json(after_thought(target), schema)
        return rows

    def _loaded(self, side: Conversation, fields: Fields, images: ImageReader) -> tuple[Conversation, list[Picture]]:
        side, media = load_media(side, images, fields.source.video)
        pictures = [one for one in media if not isinstance(one, Clip)]
        return with_boxes(side, fields, pictures, self.tokeniser, self.files.config.get("model_type", "")), media

    def _row_each(self, conversation: Conversation, media: list[Picture], name: str) -> list[Row]:
        rows, uses_tools = [], conversation.tools or any(turn.calls for turn in conversation.turns)
        for one in tool_scores.each_answer(conversation):
            shown = sum(not isinstance(part, Text) for turn in one.turns for part in turn.parts)
            rows.append(row := self.conversation_row(one, media[:shown], name))
            if uses_tools and (target := after_thought(row.columns["answers"][0])):
                syntax, called = syntax_of(self.tokeniser.template), one.turns[-1].calls
                found = syntax and [name for name, arguments in syntax(target) if arguments is not None]
                if found == [call["function"]["name"] for call in called]:
                    row.columns["scores_calls"] = True
                else:
                    row.notes = [*row.notes, "have tool calls that cannot be read back, and so are not scored"]
        for row in rows:  # so that a conversation is held out whole, even where its first image comes late
            row.group = rows[-1].group
        return rows

    def question(self, prompt: str, images: Sequence[str], like: ChatSource | None) -> tuple[dict[str, Any], str]:
        return {"prompt": prompt, "images": list(images), "system": like and like.system}, "pairs"

    def message(self, answer: str, first_call: int = 0) -> dict[str, Any]:
        """A prediction as the assistant's message, for the conversation to go on from. Its calls are numbered."""
        return as_message(answer, self.tokeniser.template, first_call)

    def call_opening(self) -> str | None:
        """What an answer's first tool call begins with. None if `message` cannot read this model's calls."""
        return call_opening(self.tokeniser.template)

    def reference(self, row: Mapping[str, Any]) -> dict[str, Any]:
        target, *others = row["answers"]
        more = {"also_right": others, "scores_calls": row.get("scores_calls")}
        return judged({"target": target or None, **{key: value for key, value in more.items() if value}}, row)

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        answers = list(map(without_thoughts, predictions))
        scores = json_scores.score(answers, schema) if (schema := self._answers) else {}
        calling = [one for one in answers if one.get("scores_calls")]
        if calling and (syntax := syntax_of(self.tokeniser.template)):
            scores |= tool_scores.score(calling, syntax)
        scores |= text_scores.score(answers) | text_scores.long_form(answers)
        return scores | {"cut_off": fmean(bool(one.get("cut_off")) for one in answers)}

    def scores_key(self) -> list[Any]:
        return [*super().scores_key(), list(self.metrics), json.dumps(self.options.json_schema)]

    def sort_key(self, prediction: Mapping[str, Any]) -> tuple[float, ...]:
        """Fields and calls come first, since a text that is nearly right may have the wrong total.

        Where a score does not apply, the answer's first one stands in, so that calls and plain text rank together.
        """
        scores = self.score([prediction])
        leading = (name for name in ("field_f1", "tool_call_accuracy") if name in self.metrics or name in scores)
        names = [name for name in dict.fromkeys([*leading, *self.metrics]) if name not in ("rouge_l", "cer", "cut_off")]
        own = {name: scores[name] * (-1 if self.metrics.get(name) == "min" else 1) for name in names if name in scores}
        first = next(iter(own.values()), 0.0)
        return tuple(own.get(name, first) for name in names)

    def illustrate(self, sample: Sample, prediction: Mapping[str, Any]) -> View:
        return self.show_prompt(sample)

    @classmethod
    def write_demo(cls, folder: Path) -> str:
        return demo.write_demo(folder)
