"""The `document` task: what Cream and stock models share, which is the records, the examples and the scores."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from raytune_vlm import storage
from raytune_vlm.data.images import ImageReader, Picture, is_embedded, split_page
from raytune_vlm.data.shards import Row, number
from raytune_vlm.data.tables import Unit
from raytune_vlm.data.unread import leave
from raytune_vlm.errors import EmptyRecord, RecordError, UserError
from raytune_vlm.lm import tokens
from raytune_vlm.lm.pairs import judged
from raytune_vlm.models.files import find_model
from raytune_vlm.objectives.settings import Feedback
from raytune_vlm.settings import fingerprint, plug_in, plug_in_source
from raytune_vlm.tasks.document import demo, display, examples, scores
from raytune_vlm.tasks.document.blueprint import is_cream
from raytune_vlm.tasks.document.examples import Example
from raytune_vlm.tasks.document.formats import find_format, ocr_files
from raytune_vlm.tasks.document.page import Page, Question, page_text
from raytune_vlm.tasks.document.settings import DocumentModel, DocumentOptions, DocumentSource, Mix
from raytune_vlm.tasks.protocol import Direction, Sample, Task
from raytune_vlm.tasks.view import Figure, Piece, View

_READER_VERSION = 2  # raise it when the same record would give other rows
_KINDS = {
    "cream": "raytune_vlm.tasks.document.cream_task:CreamTask",
    "stock": "raytune_vlm.tasks.document.stock_task:StockTask",
}
T = TypeVar("T")


class DocumentTask(Task):
    """Making one gives a CreamTask or a StockTask, by the model.

    A row's `images` are the page's picture, unless pixels are not shown, and then the packed `Page`.
    """

    name = "document"
    Options = DocumentOptions
    Source = DocumentSource
    Model = DocumentModel
    one_image = True
    writes_text = True
    question_fields = ("ocr",)
    schema = pa.schema(
        [
            ("task", pa.string()),  # these four are the example that evaluation uses
            ("prompt", pa.string()),
            ("references", pa.list_(pa.string())),
            ("painted", pa.list_(pa.int32())),
            ("question", pa.string()),  # and from these three, training draws a new one on each visit
            ("question_answers", pa.list_(pa.string())),
            ("mix", pa.string()),
            ("question_rejected", pa.string()),
            ("question_id", pa.string()),
            ("source", pa.string()),
            *tokens.SCHEMA,  # for a stock model, the evaluation example's tokens
        ]
    )
    only_sft = False
    metrics: Mapping[str, Direction] = {"anls": "max", "ned": "min", "exact_match": "max"}

    model: DocumentModel
    options: DocumentOptions
    shows_pixels: bool
    shows_words: bool
    bare_questions: float  # where the recipe does not say

    def __new__(cls, model: DocumentModel | None = None, *_: Any) -> "DocumentTask":
        if cls is DocumentTask and model:
            return super().__new__(plug_in("cream" if is_cream(find_model(model)) else "stock", _KINDS, "model"))
        return super().__new__(cls)

    @classmethod
    def source_metrics(cls, sources: Sequence[DocumentSource]) -> dict[str, Direction]:
        names = [scores.source_suffix(source.name, at) for at, source in enumerate(sources) if len(sources) > 1]
        return {f"{metric}_{name}": way for name in names for metric, way in cls.metrics.items()}

    @abstractmethod
    def rows_key(self, source: DocumentSource) -> str:
        """Changes with anything about the model that would change `row`."""

    @abstractmethod
    def row(self, picture: Picture, page: Page, example: Example) -> Row:
        """An example's size, features' sizes and any columns of the model's own. Raises RecordError if too long."""

    @abstractmethod
    def given(self, sample: Sample, page: Page, example: Example) -> View:
        """The picture, if one is shown, and the tokens that the model gets for an example in training."""

    def reader_key(self, source: DocumentSource) -> str:
        shown = self.shows_pixels, self.shows_words, self.options.objects
        own = source.name, plug_in_source(source.format), *[source.feedback] * (source.feedback != "answers")
        return fingerprint(_READER_VERSION, self.rows_key(source), shown, *own)

    @classmethod
    def feedback(cls, source: DocumentSource) -> Feedback:
        return source.feedback

    def check_source(self, source: DocumentSource, labelled: bool) -> None:
        find_format(source.format)

    def units(self, source: DocumentSource, labelled: bool) -> Iterator[Unit]:
        self.check_source(source, labelled)
        return find_format(source.format).units(source, labelled)

    def read(self, record: Any, source: DocumentSource, images: ImageReader, labelled: bool) -> Sequence[Row]:
        name, picture, page, asked, told, unplaced = find_format(source.format).read(record, source, images, labelled)
        for key, value in unplaced if self.shows_words else ():
            leave(key, value)
        if not self.options.objects:
            page.objects = []
        asked = asked if source.tasks.keys() & {"qa", "question"} else []
        questions: list[Question | None] = [question for question in asked if question.answers or not labelled]
        packed, mix = page.packed(), source.model_dump_json(include=set(Mix.model_fields), exclude_defaults=True)
        notes = dict.fromkeys(told, True) | {
            "have a box that is off the page": bool(page.strays()),
            "have no OCR words": self.shows_words and not page.words,
            "may be `highlighted` on an image that is not shown": "highlighted" in source.tasks
            and not self.shows_pixels,
        }
        rows = []
        for question in questions or [None]:
            rng = np.random.RandomState(number(fingerprint(picture.key, question and question.text)) % 2**32)
            if not (example := examples.fixed(page, question, source, rng, labelled)):
                raise EmptyRecord(f"{name or 'it'} has nothing for {', '.join(source.tasks)}: {_contents(page, asked)}")
            row = self.row(picture, page, example)
            row.columns |= example.columns() | {"mix": mix, "source": source.name}
            if question:
                row.columns |= dict(zip(("question", "question_answers", "question_id"), question[:3], strict=True))
                row.columns |= {"question_rejected": question.rejected} if question.rejected else {}
            row.images = [picture] * self.shows_pixels + [packed]
            row.id, row.group, row.links = name or None, picture.key, [picture.key]
            row.notes = [*row.notes, *(note for note, applies in notes.items() if applies)]
            rows.append(row)
        skipped = len(asked) - len(questions)
        rows[0].notes = [*rows[0].notes, *["left out, as questions without an answer"] * skipped]
        return rows

    def visit(self, sample: Sample, training: bool, make: Callable[[Page, Example], T]) -> T:
        """`make` of this visit's example. If that is too long, the one that was checked on reading takes its place."""
        row = sample.row
        page = Page.unpack(sample.image(row["images"][-1]))
        if training:
            feedback = row.get("question_rejected"), row.get("desirable")
            question = Question(row["question"], row["question_answers"], None, *feedback) if row["question"] else None
            bare = self.bare_questions if self.options.bare_questions is None else self.options.bare_questions
            mix, rng = Mix.model_validate_json(row["mix"]), np.random.RandomState(sample.seed)
            with suppress(RecordError):
                return make(page, self._with_dropout(examples.draw(page, question, mix, rng, bare), page, sample))
        elif self.options.dropped_words and row["references"]:
            always = np.random.RandomState(number(row["images"][-1]) % 2**32)
            return make(page, examples.drop_words(Example.of(row), page, self.options.dropped_words, always))
        return make(page, Example.of(row))

    def _with_dropout(self, example: Example, page: Page, sample: Sample) -> Example:
        """A page's samples in one step lose the same words, so that they still share its encoding."""
        if not (shares := self.options.word_dropout):
            return example
        rng = np.random.RandomState([*sample.seed[:3], sample.step, number(sample.row["images"][-1]) % 2**32])
        return examples.drop_words(example, page, shares[rng.randint(len(shares))], rng)

    def scores_key(self) -> list[Any]:
        return [*super().scores_key(), *[self.options.dropped_words] * bool(self.options.dropped_words)]

    def question(
        self, prompt: str, images: Sequence[str], like: DocumentSource | None, ocr: Any = None
    ) -> tuple[dict[str, Any], str]:
        if len(images) != 1:
            raise UserError("a question is about one page: give one --image")
        file, page = split_page(images[0])
        if ocr is not None and not self.shows_words:
            raise UserError("the model reads only pixels; leave out `ocr`")
        if ocr is not None:
            return {"question": prompt, "image": images[0], "ocr": ocr}, "docvqa"
        if self.shows_words and is_embedded(file):
            raise UserError("the model reads OCR: give an engine's result as `ocr`, or an empty text for no words")
        beside = ocr_files(file, page or 1)
        if self.shows_words and not any(map(storage.exists, beside)):
            raise UserError(
                f"the model reads OCR: put Tesseract's TSV at {beside[1]}, a .hocr or .json of that name, "
                "or an empty file for no words"
            )
        return {"question": prompt, "image": images[0]}, "docvqa"

    def reference(self, row: Mapping[str, Any]) -> dict[str, Any]:
        target, *others = row["references"] or [None]
        about = {"also_right": others, "question_id": row["question_id"], "source": row["source"]}
        given = {key: value for key, value in about.items() if value}
        return judged({"target": target, "prompt": row["prompt"], **given}, row)

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        return scores.score(predictions)

    def view(self, sample: Sample) -> View:
        def show(page: Page, example: Example) -> View:
            given = self.given(sample, page, example)
            (figure,) = given.figures or [Figure(caption="The model is shown no pixels")]
            figure = replace(figure, marks=display.marks(page, example, self.shows_words))
            return View([figure], given.passages, {"task": example.task, **given.facts})

        return self.visit(sample, True, show)

    def illustrate(self, sample: Sample, prediction: Mapping[str, Any]) -> View:
        def show(page: Page, example: Example) -> View:
            asked = [Piece(example.prompt)]
            if not self.shows_pixels:
                text = page_text(page, example.hidden, example.dropped)
                return View([], {"Page": [Piece(text)], "Prompt": asked})
            picture = examples.painted_file(sample.image(sample.row["images"][0]), page, example)
            return View([Figure(picture, display.marks(page, example, with_ocr=False))], {"Prompt": asked})

        return self.visit(sample, False, show)

    def sort_key(self, prediction: Mapping[str, Any]) -> tuple[float, ...]:
        return scores.sort_key(prediction)

    @classmethod
    def write_demo(cls, folder: Path) -> str:
        return demo.write_demo(folder)

    def submission(self, predictions: Sequence[Mapping[str, Any]]) -> Any:
        return scores.submission(predictions)


def _contents(page: Page, asked: Sequence[Question]) -> str:
    answered = sum(bool(question.answers) for question in asked)
    return f"{answered} answered question(s), {len(page.captions)} caption(s) and {len(page.words)} word(s)"
