"""The one shape that every document format is read into, and its stored form."""

import hashlib
import json
import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from raytune_vlm.data.fields import Fields, as_list, as_text, check_characters
from raytune_vlm.data.images import Picture
from raytune_vlm.errors import RecordError

MAX_ITEMS = 100_000
MAX_CHARACTERS = 100_000
MAX_STRAY = 0.02  # share of a page's boxes that may lie off it
_MAGIC = b"raytune_vlm page 1\n"  # the number is the format's version

Box = Sequence[float]  # x and y of four corners, clockwise from the top left, in pixels of the upright image


class Item(NamedTuple):
    """A word, or a detected object and its label."""

    text: str
    box: Box


class Question(NamedTuple):
    text: str
    answers: Sequence[str]  # the first is trained on, and any counts as right
    id: str | None = None
    rejected: str | None = None  # a worse answer
    desirable: bool | None = None  # where its answer is labelled good or bad


@dataclass
class Page:
    """All that is known of a page besides its pixels and its questions."""

    width: int
    height: int
    words: list[Item] = field(default_factory=list)
    objects: list[Item] = field(default_factory=list)
    lines: list[list[int]] = field(default_factory=list)  # places in `words`
    paragraphs: list[list[int]] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)

    def packed(self) -> Picture:
        """A page is kept among a shard's images: once for all its questions, and within reach of the feature cache."""
        if len(self.words) + len(self.objects) > MAX_ITEMS:
            raise RecordError(f"it has over {MAX_ITEMS:,} words and objects")
        content = _MAGIC + json.dumps(vars(self)).encode()
        return Picture(hashlib.sha256(content).hexdigest()[:32], content, self.width, self.height)

    def strays(self) -> int:
        """The boxes whose centre is off the page. More than a few are in other units, or of another image."""
        items = self.words + self.objects
        off = [
            text
            for text, box in items
            if not (0 <= sum(box[::2]) / 4 <= self.width and 0 <= sum(box[1::2]) / 4 <= self.height)
        ]
        if len(off) > MAX_STRAY * len(items):
            raise RecordError(
                f"{len(off)} of its {len(items)} boxes are off the {self.width}x{self.height} page, "
                f"such as that of {off[0]!r:.40}; give them in pixels of the image"
            )
        return len(off)

    @classmethod
    def unpack(cls, content: bytes) -> "Page":
        values = json.loads(content.removeprefix(_MAGIC))
        return cls(**values | {key: [Item(*item) for item in values[key]] for key in ("words", "objects")})


def page_text(page: Page, hidden: Sequence[int], dropped: Container[int] = ()) -> str:
    """The words in their order, a line of print to a line, and then the objects' labels."""
    line_of = {at: number for number, line in enumerate(page.lines) for at in line}
    kept = [at for at in range(len(page.words)) if at not in dropped]
    text = "".join(
        ("\n" if line_of.get(at) != line_of.get(before) else " ") + ("[MASK]" if at in hidden else page.words[at].text)
        for before, at in pairwise([-1, *kept])
    )
    objects = ", ".join(item.text for item in page.objects)
    return "\n\n".join(filter(None, [text and f"Text:\n{text.strip()}", objects and f"Objects: {objects}"]))


def is_page(content: bytes) -> bool:
    return content.startswith(_MAGIC)


def clean(value: Any) -> str:
    text = as_text(value).strip()
    if len(text) > MAX_CHARACTERS:
        raise RecordError(f"a text is over the limit of {MAX_CHARACTERS:,} characters")
    check_characters(text)
    return text


def as_id(value: Any) -> str:
    """pandas and spreadsheets write the id 7 as 7.0."""
    return re.sub(r"^([0-9]+)\.0$", r"\1", as_text(value))


def corners(left: float, top: float, right: float, bottom: float) -> Box:
    return [left, top, right, top, right, bottom, left, bottom]


def _box(value: Any) -> Box:
    try:
        numbers = [float(n) for part in value for n in (part if isinstance(part, list | tuple) else [part])]
    except (TypeError, ValueError, OverflowError):
        numbers = []
    inverted = len(numbers) == 4 and (numbers[2] < numbers[0] or numbers[3] < numbers[1])  # as [x, y, w, h] mostly is
    if inverted or isinstance(value, str) or len(numbers) not in (4, 8) or not all(map(math.isfinite, numbers)):
        raise RecordError(f"a 'bbox' must be four [x, y] corners, or [left, top, right, bottom], not {value!r:.60}")
    return corners(*numbers) if len(numbers) == 4 else numbers


def listed(value: Any, may_be_text: bool = False) -> list[Any]:
    return list(value) if isinstance(value, tuple) else as_list(value, may_be_text)


def _items(values: Any) -> tuple[list[Item], dict[str, int]]:
    """Those that have text, and each one's place by its `id`."""
    items: list[Item] = []
    places = {}
    for at, fields in enumerate(map(Fields, listed(values))):
        fields.metadata()
        fields.metadata("label")  # beside a text, it is the word's class
        if text := clean(fields.need("text", "label")):
            places[as_id(fields.get("id")) or str(at)] = len(items)
            items.append(Item(text, _box(fields.need("bbox", "box"))))
    if 0 < max((n for item in items for n in item.box), default=0) <= 1:
        raise RecordError("its boxes lie between 0 and 1; give them in pixels")
    return items, places


def _numbers(value: Any) -> Any:
    """A table's cell may hold boxes as NumPy prints them, or as tuples."""
    if not isinstance(value, str):
        return value
    return [re.findall(r"[^\s,]+", box) for box in re.findall(r"[\[(]([^\[\]()]+)[\])]", value)]


def paired(texts: Sequence[Any], boxes: Any) -> list[Item]:
    """From a list of words beside a list of their boxes."""
    boxes = listed(_numbers(boxes))
    if len(boxes) == 4 * len(texts) and all(isinstance(one, list) and len(one) == 2 for one in boxes):
        boxes = [boxes[at : at + 4] for at in range(0, len(boxes), 4)]  # a cell's corners
    if len(boxes) != len(texts):
        raise RecordError(f"it has {len(texts)} words and {len(boxes)} boxes")
    return _items([{"text": text, "bbox": box} for text, box in zip(texts, boxes, strict=True)])[0]


def read_page(fields: Fields, picture: Picture, with_words: bool = True) -> Page:
    """From the fields of a Cream record, none of which is required."""
    words, places = _items(fields.get("words") if with_words else None)

    def groups(name: str) -> list[list[int]]:
        """Any other kind of `lines` or `paragraphs` stays unread."""
        if not words or not any(isinstance(group, dict) for group in listed(fields.values.get(name))):
            return []
        members = [
            map(as_id, listed(group.get("ids"))) for group in listed(fields.get(name)) if isinstance(group, dict)
        ]
        return [found for ids in members if (found := sorted({places[one] for one in ids if one in places}))]

    captions = list(filter(None, map(clean, listed(fields.get("captions", "caption"), may_be_text=True))))
    objects = _items(fields.get("objects"))[0]
    return Page(picture.width, picture.height, words, objects, groups("lines"), groups("paragraphs"), captions)


def read_pairs(fields: Fields) -> list[Question]:
    """A Cream record's `qa_pairs`. Pairs that ask the same are one question with several right answers."""
    answers: dict[str, list[str]] = {}
    ids: dict[str, str] = {}
    for pair in listed(fields.get("qa_pairs")):
        if not isinstance(pair, list | tuple) or not 1 <= len(pair) <= 3 or not (text := clean(pair[0])):
            raise RecordError(f"each of its 'qa_pairs' must be [question, answer], not {pair!r:.60}")
        _, answer, name = [*pair, None, None][:3]
        answers.setdefault(text, []).extend(map(clean, answer if isinstance(answer, list | tuple) else [answer]))
        ids.setdefault(text, (not ids and clean(fields.get("question_id"))) or clean(name))
    return [Question(text, list(dict.fromkeys(filter(None, answers[text]))), ids[text] or None) for text in answers]
