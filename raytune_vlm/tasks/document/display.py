"""Shows a page as a model gets it: with the boxes of its words and objects, and as Cream's tokens."""

from collections.abc import Sequence

from raytune_vlm.tasks.document.collate import Visit
from raytune_vlm.tasks.document.examples import Example
from raytune_vlm.tasks.document.inputs import Text, Vocabulary, Writer
from raytune_vlm.tasks.document.page import Item, Page
from raytune_vlm.tasks.view import Mark, Piece, pieces_of


def _bounds(item: Item, page: Page) -> list[float]:
    across, down = [x / page.width for x in item.box[0::2]], [y / page.height for y in item.box[1::2]]
    return [min(max(edge, 0.0), 1.0) for edge in (min(across), min(down), max(across), max(down))]


def marks(page: Page, example: Example, with_ocr: bool) -> list[Mark]:
    """The painted words are the target. The other words and the objects are marked only where the model reads them."""
    words = [
        Mark("box", _bounds(word, page), "target" if at in example.painted else "context", hint=word.text)
        for at, word in enumerate(page.words)
        if (with_ocr and at not in example.dropped) or at in example.painted
    ]
    objects = [Mark("box", _bounds(one, page), label=one.text[:24], hint=one.text) for one in page.objects if with_ocr]
    return words + objects


def _pieces(text: Text, vocabulary: Vocabulary, queries: int) -> list[Piece]:
    prompt, slots = text.prompt[queries:], [Piece(f"{queries} queries", "image")] * bool(queries)
    labelled = [False] * len(prompt) + [True] * len(text.answer)
    return slots + pieces_of(prompt + text.answer, labelled, vocabulary.spelling)


def cream_passages(visit: Visit, writer: Writer) -> dict[str, Sequence[Piece]]:
    passages: dict[str, Sequence[Piece]] = {}
    if items := visit.view.items:
        passages["Auxiliary encoder"] = [Piece(writer.own.spelling(items.tokens[:, 0].tolist()))]
    passages["Decoder"] = _pieces(visit.text, writer.own, writer.queries)
    if visit.spoken and writer.llm:
        passages["Language model"] = _pieces(visit.spoken, writer.llm, writer.queries)
    return passages
