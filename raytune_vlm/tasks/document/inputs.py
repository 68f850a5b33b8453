"""What Cream is given: a page's patches, the tokens of its words and objects, and a prompt and answer."""

import copy
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.models.files import ModelFiles
from raytune_vlm.tasks.document.examples import Example
from raytune_vlm.tasks.document.page import Page

WORD, OBJECT, BOUNDARY = 1, 2, 3  # a token's type; 0 pads


def grid(width: int, height: int, budget: int) -> tuple[int, int]:
    """The rows and columns of patches that keep a page's shape within the budget."""
    rows, columns = math.isqrt(budget * height // width), math.isqrt(budget * width // height)
    return min(max(rows, 1), budget), min(max(columns, 1), budget)


def cells(rows: int, columns: int) -> np.ndarray:
    """[patches, 2]: each one's row and column, from 1."""
    return np.indices((rows, columns)).reshape(2, -1).T + 1


def resized(image: Image.Image, rows: int, columns: int, size: int) -> Image.Image:
    return image.resize((columns * size, rows * size), Image.Resampling.BILINEAR)


def patches(image: Image.Image, rows: int, columns: int, size: int) -> np.ndarray:
    """[patches, size * size * 3] bytes, row by row."""
    pixels = np.array(resized(image, rows, columns, size))
    return pixels.reshape(rows, size, columns, size, 3).swapaxes(1, 2).reshape(rows * columns, -1)


class Vocabulary:
    """A tokenizer for which a special token's spelling is plain text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.encode_special_tokens = True
        self._backend.no_truncation()
        self._backend.no_padding()
        self.start, self.end, self.mask = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.mask_token_id
        self.unknown = None if tokenizer.unk_token_id == self.end else tokenizer.unk_token_id

    def __call__(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def text(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=True).strip()

    def spelling(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)


def load_tokenizer(files: ModelFiles, trust_remote_code: bool, own: bool) -> Any:
    """`own` is for Cream's tokenizer, as against the language model's."""
    import transformers

    key, needed = ("model.name", ("bos", "eos", "mask")) if own else ("model.llm", ("eos",))
    # A saved Cream's config.json points at its copy of the code, which is never run here.
    options = {"config": transformers.AutoConfig.for_model(**files.config["text"])} if "text" in files.config else {}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            files.folder(weights=False), trust_remote_code=trust_remote_code, **options
        )
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{key}: cannot load the tokenizer of {files.name}: {error}") from None
    for name in (name for name in needed if getattr(tokenizer, f"{name}_token_id") is None):
        raise UserError(f"{key}: the tokenizer of {files.name} has no {name} token")
    return tokenizer


class Items(NamedTuple):
    tokens: np.ndarray  # [tokens, (id, type, row, column)]
    firsts: np.ndarray  # the place of each first token of a word or object that is not hidden
    overflowed: bool


def items(
    page: Page,
    vocabulary: Vocabulary,
    shape: tuple[int, int],
    limit: int,
    hidden: Sequence[int] = (),
    rng: np.random.RandomState | None = None,
    dropped: Container[int] = (),
) -> Items:
    """The auxiliary encoder's input, between a start and an end token. Too long, it is thinned by `rng`, or cut."""
    rows = []
    for at, item in enumerate([*page.words, *page.objects]):
        if at in dropped:
            continue
        x, y = sum(item.box[0::2]) / 4 / page.width, sum(item.box[1::2]) / 4 / page.height
        cell = [int(min(max(share * count, 0), count - 1)) + 1 for share, count in zip((y, x), shape, strict=True)]
        kind = WORD if at < len(page.words) else OBJECT
        ids = [vocabulary.mask] if at in hidden else vocabulary(f" {item.text}")  # as it is spelt within an answer
        rows += [(token, kind, *cell, place == 0, at in hidden) for place, token in enumerate(ids)]
    table, room = np.array(rows, np.int64).reshape(-1, 6), limit - 2
    if overflowed := len(table) > room:
        # Masks come first, then first tokens, and each class is in a random order.
        order = np.lexsort((rng.permutation(len(table)), -table[:, 4], -table[:, 5])) if rng else np.arange(room)
        table = table[np.sort(order[:room])]
    ends = np.array([(token, BOUNDARY, 0, 0) for token in (vocabulary.start, vocabulary.end)])
    tokens = np.concatenate([ends[:1], table[:, :4], ends[1:]])
    return Items(tokens, np.flatnonzero(table[:, 4] > table[:, 5]) + 1, overflowed)


class Text(NamedTuple):
    prompt: list[int]
    answer: list[int]  # with its end token, unless it was cut

    @property
    def inputs(self) -> list[int]:
        return self.prompt + self.answer[:-1]


@dataclass(frozen=True)
class Writer:
    """Tokenises examples for the decoder and, where there is one, the language model."""

    own: Vocabulary
    llm: Vocabulary | None
    queries: int
    limit: int

    def __call__(self, example: Example) -> tuple[Text, Text | None]:
        # BART was trained to begin with its end token, and then its start token.
        prompt = [self.own.end, self.own.start, *self.own(example.prompt), self.own.end]
        if not self.llm:
            return self._fit(example, prompt, self.own, " "), None
        if len(prompt) > self.limit:
            raise self._too_long(example, len(prompt))
        spoken, slots = self._fit(example, self.llm(f"{example.prompt}\n"), self.llm, ""), [0] * self.queries
        return Text(slots + prompt, []), Text(slots + spoken.prompt, spoken.answer)

    def _fit(self, example: Example, prompt: list[int], vocabulary: Vocabulary, space: str) -> Text:
        """A long caption or page text loses its end. A question's answer is never cut."""
        answer = [*vocabulary(space + example.answers[0]), vocabulary.end] if example.answers else []
        room = self.limit - len(prompt)
        if room < 1 or (len(answer) > room and example.task in ("qa", "question")):
            raise self._too_long(example, len(prompt) + len(answer))
        return Text(prompt, answer[:room])

    def _too_long(self, example: Example, length: int) -> RecordError:
        return RecordError(f"{example.prompt!r:.60} needs {length} tokens, over model.max_text_tokens, {self.limit}")
