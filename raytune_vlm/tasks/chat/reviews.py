"""The `openreview` format: a paper and its reviews, of which each is one sample."""

from collections.abc import Iterator, Sequence
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data import compression, tables
from raytune_vlm.data.fields import Fields, as_flag, as_list, as_text
from raytune_vlm.errors import EmptyRecord, RecordError
from raytune_vlm.lm.conversation import Conversation, Text, Turn

# Review forms, each known by its first field: ICLR from 2024, ICLR 2023, and PeerRead.
_FORMS = (
    (
        "summary",
        "strengths",
        "weaknesses",
        "questions",
        "soundness",
        "presentation",
        "contribution",
        "rating",
        "confidence",
    ),
    (
        "summary_of_the_paper",
        "strength_and_weaknesses",
        "clarity,_quality,_novelty_and_reproducibility",
        "summary_of_the_review",
        "correctness",
        "recommendation",
        "confidence",
    ),
    ("comments", "recommendation"),
)


def _form(review: Fields) -> Sequence[str] | None:
    return next((form for form in _FORMS if review.get(form[0]) is not None), None)


def _written(review: Fields) -> str:
    return "".join(f"{name}: {as_text(review.need(name))}\n\n" for name in _form(review) or _FORMS[0])


def read_paper(paper: Fields) -> list[Conversation]:
    paper.metadata()  # a submission has many more fields, none of which a reviewer is shown
    role = as_text(paper.values.get("system")) or "You are a peer reviewer."
    system = f'{role} The paper before you is titled "{paper.text("title")}".'
    if keywords := ", ".join(map(as_text, as_list(paper.get("keywords")))):
        system += f" Its keywords are: {keywords}."
    question: list[Any] = [Text(f"Abstract:\n{paper.text('abstract')}\n\n")]
    if body := as_text(paper.get("text")):
        question += [Text("Paper:\n"), Text(body, body=True), Text("\n\n")]
    prompt = [Turn("system", [Text(system)]), Turn("user", [*question, Text("Write your review of this paper.")])]
    if not paper.labelled:
        return [Conversation(prompt)]
    notes = list(map(Fields, as_list(paper.need("reviews"))))
    for note in notes:
        note.metadata()
    reviews = [note for note in notes if not as_flag(note.get("is_meta_review"), "is_meta_review")]
    if not reviews:
        raise EmptyRecord("the paper has no reviews")
    try:
        return [Conversation([*prompt, Turn("assistant", [Text(_written(review))])]) for review in reviews]
    except RecordError as error:
        raise RecordError(f"one of its reviews is incomplete: {error}") from None


def _content(note: Any) -> dict[str, Any]:
    """A note's fields, from either version of OpenReview's API."""
    content = note.get("content") or {}
    return {key: value.get("value") if isinstance(value, dict) else value for key, value in content.items()}


def _submissions(folder: str) -> dict[str, dict[str, Any]]:
    if not storage.exists(file := storage.join(folder, "notes.jsonl")):
        return {}
    notes = (note for unit in tables.units(file, ()) for _, note in unit.read() if isinstance(note, dict))
    return {note.get("forum") or note.get("id", ""): _content(note) or note for note in notes}


def _joined(notes: list[dict[str, Any]], folder: str, submissions: dict[str, dict[str, Any]]) -> Any:
    forum = storage.name(str(notes[0]["forum"]))
    paper = submissions.get(forum) or next((_content(note) for note in notes if note.get("id") == forum), None)
    if not paper:
        return RecordError(f"no title or abstract: forum {forum} is not in {storage.join(folder, 'notes.jsonl')}")
    places = (storage.join(folder, *below, f"{forum}.txt") for below in ((), ("txts",), ("reviews",)))
    body = next((tables.read_text(place) for place in places if storage.exists(place)), None)
    reviews = [review for review in map(_content, notes) if _form(Fields(review))]
    return {**paper, "id": forum, "text": body, "reviews": reviews}


def paper_units(files: Sequence[str], columns: Sequence[Sequence[str]]) -> Iterator[tables.Unit]:
    """Files of papers as they are; a raw export's `reviews/<forum>.json` joined with its notes and bodies."""
    submissions: dict[str, dict[str, dict[str, Any]]] = {}
    for file in files:
        folder = storage.parent(storage.parent(file))
        if storage.name(file) == "notes.jsonl" and storage.is_folder(storage.join(storage.parent(file), "reviews")):
            continue
        for unit in tables.units(file, columns):
            is_list = unit.reader and ".json" in compression.suffix(file)
            notes = [note for _, note in (unit.read() if is_list else unit.rows or ())]
            if notes and all(isinstance(note, dict) and {"forum", "content"} <= note.keys() for note in notes):
                if folder not in submissions:
                    submissions[folder] = _submissions(folder)
                yield from tables.inline_units(file, iter([(1, _joined(notes, folder, submissions[folder]))]))
            else:
                yield unit
