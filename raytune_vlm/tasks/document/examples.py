"""Turns a page into something to learn: a prompt, its answers, and the words to paint over."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from numpy.random import RandomState
from PIL import Image, ImageDraw

from raytune_vlm.data.images import as_file, decode
from raytune_vlm.tasks.document.page import Page, Question
from raytune_vlm.tasks.document.settings import Exercise, Level, Mix

MAX_WORDS, MAX_CHARACTERS = 1000, 5000  # of a page whose text is the target
_PAINT = (0, 128, 0)
_MOST_HIDDEN = 0.4
_LEVELS: dict[str, dict[Level, float]] = {
    "masked": {"word": 0.7, "phrase": 0.3, "line": 0.1, "paragraph": 0.1},
    "highlighted": {"word": 0.3, "phrase": 0.7, "line": 0.1, "paragraph": 0.1},
}
_INSTRUCTIONS = {
    "qa": ("Answer from the page: {}", "{} Reply briefly.", "Use the document to answer. {}", "Question: {}"),
    "question": ("Ask a question whose answer is: {}", "Which question about the page does this answer? {}"),
    "caption": ("Describe the image.", "Write a caption.", "What does this picture show?"),
    "masked": ("Which words are hidden?", "Fill in the covered text.", "Restore the words under the green boxes."),
    "highlighted": ("Read the highlighted words.", "Which text is marked in green?", "Copy the marked text."),
    "read": ("Read the page.", "Write out all the text.", "Transcribe the document from the top."),
}
_STOP_WORDS = frozenset(
    "a an and are as at be but by for from had has have he her his i in is it its not of on or she that the their "  # noqa: SIM905
    "they this to was we were which with you".split()
)
T = TypeVar("T")


@dataclass(frozen=True)
class Example:
    task: Exercise
    prompt: str
    answers: tuple[str, ...]  # none where the answer is to be predicted
    painted: tuple[int, ...] = ()  # places in the page's words
    rejected: str | None = None
    desirable: bool | None = None
    dropped: frozenset[int] = frozenset()  # places of the words that the OCR is made to miss

    @property
    def hidden(self) -> tuple[int, ...]:
        return self.painted if self.task == "masked" else ()

    def columns(self) -> dict[str, Any]:
        return {"task": self.task, "prompt": self.prompt, "references": self.answers, "painted": self.painted}

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Example":
        feedback = row.get("question_rejected"), row.get("desirable")
        return cls(row["task"], row["prompt"], tuple(row["references"]), tuple(row["painted"]), *feedback)


def _any(values: Sequence[T], rng: RandomState) -> T:
    return values[rng.randint(len(values))]


def _weighted(weights: Mapping[T, float], rng: RandomState) -> T:
    names = sorted(weights, key=str)  # the order of a recipe's keys must not matter
    return names[rng.choice(len(names), p=[weights[name] / sum(weights.values()) for name in names])]


class Chooser:
    """The ways in which one task can select words of one page."""

    def __init__(self, page: Page, mix: Mix, task: Exercise) -> None:
        selection = mix.masked if task == "masked" else mix.highlighted
        self.page, cap = page, int(len(page.words) * (_MOST_HIDDEN if task == "masked" else 1))
        levels = selection.levels or _LEVELS[task]
        self.sizes = {
            level: range(selection.span(level)[0], min(selection.span(level)[1], cap) + 1) for level in levels
        }
        self.groups: dict[Level, list[list[int]]] = {
            level: [group for group in (page.lines if level == "line" else page.paragraphs) if len(group) in sizes]
            for level, sizes in self.sizes.items()
            if level in ("line", "paragraph")
        }
        self.levels = {level: levels[level] for level, sizes in self.sizes.items() if self.groups.get(level, sizes)}

    def __call__(self, rng: RandomState) -> tuple[int, ...]:
        level = _weighted(self.levels, rng)
        count = _any(self.sizes[level], rng)
        if level in self.groups:
            return tuple(_any(self.groups[level], rng))
        if level == "phrase":
            start = rng.randint(len(self.page.words) - count + 1)
            return tuple(range(start, start + count))
        return self._scattered(count, rng)

    def _scattered(self, count: int, rng: RandomState) -> tuple[int, ...]:
        """A spelling that occurs n times weighs n^0.75 in all, and a stop word a tenth of that."""
        texts = [word.text.lower() for word in self.page.words]
        times = Counter(texts)
        weights = [times[text] ** -0.25 * (0.1 if text in _STOP_WORDS else 1) for text in texts]
        total = sum(weights)
        return tuple(sorted(rng.choice(len(texts), count, False, [weight / total for weight in weights]).tolist()))


def possible(page: Page, question: Question | None, mix: Mix, labelled: bool = True) -> dict[Exercise, float]:
    """The weights of those of a source's tasks that this page can serve."""
    readable = mix.min_words <= len(page.words) <= MAX_WORDS and sum(len(w.text) for w in page.words) <= MAX_CHARACTERS

    def can(task: Exercise) -> bool:
        if task in ("qa", "question"):
            return question is not None and (task == "qa" or bool(question.answers))
        if task == "caption":
            return bool(page.captions) or not labelled
        if task == "read":
            return readable or not labelled
        return readable and bool(Chooser(page, mix, task).levels)

    return {task: weight for task, weight in mix.tasks.items() if can(task)}


def _example(task: Exercise, page: Page, question: Question | None, mix: Mix, rng: RandomState, bare: float) -> Example:
    instruction = _any(_INSTRUCTIONS[task], rng)
    if task == "qa" and question:
        prompt = question.text if rng.random_sample() < bare else instruction.format(question.text)
        return Example(task, prompt, tuple(question.answers), (), question.rejected, question.desirable)
    if task == "question" and question:
        return Example(task, instruction.format(question.answers[0]), (question.text,))
    if task == "caption":
        return Example(task, instruction, tuple(page.captions[at] for at in rng.permutation(len(page.captions))))
    painted = () if task == "read" else Chooser(page, mix, task)(rng)
    text = " ".join(page.words[at].text for at in painted or range(len(page.words)))
    return Example(task, instruction, (text,) if text else (), painted)


def draw(page: Page, question: Question | None, mix: Mix, rng: RandomState, bare: float) -> Example:
    """The example of one training visit."""
    return _example(_weighted(possible(page, question, mix), rng), page, question, mix, rng, bare)


def fixed(page: Page, question: Question | None, mix: Mix, rng: RandomState, labelled: bool) -> Example | None:
    """The example that is scored: the bare question where there is one. None if the page serves no task."""
    if not (tasks := possible(page, question, mix, labelled)):
        return None
    return _example("qa" if "qa" in tasks else _weighted(tasks, rng), page, question, mix, rng, bare=1)


def drop_words(example: Example, page: Page, share: float, rng: RandomState) -> Example:
    """A hidden word keeps its mask, or the model could not tell where to fill it in."""
    chosen = rng.permutation(len(page.words))[: round(share * len(page.words))].tolist()
    return replace(example, dropped=frozenset(chosen).difference(example.hidden))


def paint(image: Image.Image, page: Page, example: Example) -> Image.Image:
    """Hidden words are covered, and highlighted ones show through."""
    if not example.painted:
        return image
    cover = Image.new("L", image.size)
    pen, far = ImageDraw.Draw(cover), 2 * max(image.size)
    for at in example.painted:
        pen.polygon([min(max(n, -far), far) for n in page.words[at].box], fill=255 if example.hidden else 128)
    return Image.composite(Image.new("RGB", image.size, _PAINT), image, cover)


def painted_file(picture: bytes, page: Page, example: Example) -> bytes:
    return as_file(paint(decode(picture), page, example)) if example.painted else picture
