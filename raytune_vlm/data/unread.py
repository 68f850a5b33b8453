"""Accounts for every field of a record: finds those that its reader left, and tells which of them may matter."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm.data.tables import field_name

MOST_FIELDS = 200  # that a unit lists, beside those that matter
_MEDIA = re.compile(
    r"data:(image|video|audio)/.*|iVBORw0KGgo.*|/9j/.{40,}"
    r"|[^\n]*\.(png|jpe?g|webp|gif|bmp|tiff?|heic|pdf|mp4|mov|mkv|avi|webm|mpe?g|wav|mp3|flac|ogg|m4a|hocr)(\?\S*)?",
    re.IGNORECASE | re.DOTALL,
)
# Names are matched with underscores between their words, and with any number at their end taken off.
_INPUTS = re.compile(
    r"(\w+_)?(context|passage|paragraph|article|story|evidence|choice|option|candidate|distractor|ending|history|hint)s?"
    r"(_[a-j]|_text|_list)?|[a-e]|(document|doc|table|input|premise|hypothesis|fact|background|knowledge|schema)s?"
    r"|(ctx|code|prefix|instruction|system|tool|function|tool_call|message|conversation|object|word|ocr|frame)s?"
    r"|(prompt|question|query|content|value|part|reasoning|reasoning_content|thinking|thought|video|audio)s?"
    r"|(\w+_)?(chosen|rejected)(_\w+)?|chat_template_kwargs"
)
_FLAGS = re.compile(r"(\w+_)?loss(_\w+)?|(sample_)?weight|label|kto_tag|train(able)?|(is_)?(correct|desirable)")
VERDICT = re.compile(r"[\d.+-]*|false|no|bad|wrong|incorrect|invalid|negative|rejected|fail(ed|ure)?|undesirable")
_NEGATED_FLAGS = re.compile(r"mask(ed)?|ignored?|skip|no_loss|(is_)?(bad|wrong|negative|impossible)")
_METADATA = re.compile(
    r"(\w+_)?(id|uid|uuid|idx|index|source|origin|license|licence|citation|credit|date|time|timestamp|type|category"
    r"|task|domain|language|lang|split|subset|version|model|author|annotator|comment|note|tag|topic|title|hash)s?"
    r"|(\w+_)?(paraphrase|translation|explanation|rationale|solution|justification|feedback|critique)s?"
    r"|(question|answer|original)_\w+|full_?answer|meta(data)?|(extra_)?info|dataset"
)
_ledger: ContextVar["Ledger | None"] = ContextVar("ledger", default=None)


@dataclass
class Use:
    """What a reader has done with one mapping of a record."""

    values: dict[str, Any]
    read: set[str] = field(default_factory=set)
    metadata: set[str] = field(default_factory=set)  # which the reader knows, and has no use for; `*` is all the rest


@dataclass(frozen=True)
class Unread:
    name: str  # such as `context`, or `messages.loss` in a turn
    example: str
    matters: bool  # it may change what the record means
    records: int = 1


class Ledger:
    def __init__(self) -> None:
        self._uses: dict[int, tuple[dict, Use]] = {}  # the mapping is held, so that no other one gets its id
        self._declared: list[Unread] = []

    def unread(self, record: Any, labelled: bool) -> list[Unread]:
        """Each name once. A mapping that was never opened counts as read whole, or as left whole."""
        paths: dict[int, str] = {}
        self._name(record, "", paths)
        left = [
            (paths.get(key, "") + name, value, use)
            for key, (_, use) in self._uses.items()
            for name, value in use.values.items()
            if name not in use.read and not is_blank(value)
        ]
        known = [text for _, use in self._uses.values() for name in use.read for text in self._texts(use, name) if left]
        found = [
            Unread(path, _example(value), _matters(path.rpartition(".")[2], value, use, known, labelled))
            for path, value, use in left
        ]
        return list({one.name: one for one in sorted(found + self._declared, key=lambda one: one.matters)}.values())

    def _name(self, value: Any, path: str, paths: dict[int, str]) -> None:
        if isinstance(value, list):
            for item in value if value and isinstance(value[0], dict | list) else ():
                self._name(item, path, paths)
        elif isinstance(value, dict) and id(value) in self._uses:
            paths[id(value)] = path
            for name, item in self._uses[id(value)][1].values.items():
                self._name(item, f"{path}{name}.", paths)

    def _texts(self, use: Use, name: str) -> Iterator[str]:
        return (_normalised(one) for one in _leaves(use.values.get(name), self._uses) if not isinstance(one, bytes))


@contextmanager
def accounting() -> Iterator[Ledger]:
    """Within the block, every `Fields` notes what is read of it."""
    token = _ledger.set(ledger := Ledger())
    try:
        yield ledger
    finally:
        _ledger.reset(token)


def use_of(mapping: dict) -> Use:
    """The same one, however often a record's reader opens this mapping."""
    fresh, ledger = Use({field_name(key): value for key, value in mapping.items()}), _ledger.get()
    return ledger._uses.setdefault(id(mapping), (mapping, fresh))[1] if ledger else fresh


def leave(name: str, value: Any) -> None:
    """Declare something other than a field as left out, such as a turn's role. It stops the job until it is ignored."""
    if ledger := _ledger.get():
        ledger._declared.append(Unread(name, _example(value), True))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or value != value or (isinstance(value, list | dict) and not value)


def is_media(value: Any) -> bool:
    """Whether it is, or holds, a path to an image, a clip or a sound, or such a file itself."""
    return any(isinstance(one, bytes) or _MEDIA.fullmatch(str(one).strip()) for one in _leaves(value))


def is_ignored(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a whole name such as `messages.loss`, or its last part; `*` matches any text."""
    spellings = {name, name.rpartition(".")[2]}
    return any(fnmatch.fnmatchcase(one, field_name(pattern)) for pattern in patterns for one in spellings)


def merged(found: Iterable[Unread]) -> list[Unread]:
    """One entry for each name that matters and one for each that does not, with its records added up."""
    totals: dict[tuple[str, bool], Unread] = {}
    for one in found:
        if first := totals.get(key := (one.name, one.matters)):
            totals[key] = Unread(one.name, first.example, one.matters, first.records + one.records)
        elif len(totals) < MOST_FIELDS * (1 + one.matters):
            totals[key] = one
    return list(totals.values())


def _leaves(value: Any, opened: Collection[int] = ()) -> Iterator[Any]:
    if isinstance(value, list | dict) and id(value) not in opened:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, opened)
    elif not isinstance(value, list | dict) and not is_blank(value):
        yield value


def _normalised(value: Any) -> str:
    return " ".join(str(value).lower().split())


def _example(value: Any) -> str:
    return repr(value[:200] if isinstance(value, str | bytes | list) else value)[:60]


def _matters(name: str, value: Any, use: Use, known: Sequence[str], labelled: bool) -> bool:
    """By its name, or by what it holds. A copy of something that was read is no loss."""
    if name in use.metadata:
        return False
    word, said = re.sub(r"[\W_]*\d*$", "", re.sub(r"\W+", "_", name)), _normalised(value)
    if _NEGATED_FLAGS.fullmatch(word):
        return labelled and said not in ("false", "0", "0.0", "no")
    if _FLAGS.fullmatch(word):
        is_answer = word == "label" and _is_answer(said, known)
        return labelled and said not in ("true", "1", "1.0", "yes") and not is_answer
    if "*" in use.metadata:
        return False
    leaves = list(_leaves(value))
    if any(isinstance(one, bytes) for one in leaves):
        return True
    texts = list(map(_normalised, leaves))
    if media := [text for text in texts if _MEDIA.fullmatch(text)]:
        shown = {text.rpartition("/")[2] for text in known if _MEDIA.fullmatch(text)}
        is_address = shown and all(text.startswith("http") for text in media)  # where the image came from
        is_origin = is_address or (_METADATA.fullmatch(word) and not re.search("image|img|video|audio|frame", word))
        return not is_origin and not word.endswith("_id") and any(one.rpartition("/")[2] not in shown for one in media)
    new = [text for text in texts if not _is_copy(text, known)]
    if _INPUTS.fullmatch(word):
        return bool(new)
    return not _METADATA.fullmatch(word) and any(len(re.findall(r"[^\W\d]{2,}", text)) >= _words(text) for text in new)


def _is_answer(label: str, known: Sequence[str]) -> bool:
    """It is a text that was read, or the short answer in one. A verdict may be a word of any text, so needs tags."""
    if VERDICT.fullmatch(label):
        is_whole = label in known and label not in ("false", "0")
        return is_whole or any(re.search(rf"<answer>\s*{re.escape(label)}\s*<", text) for text in known)
    return any(re.search(rf"(?<!\w){re.escape(label)}(?!\w)", text) for text in known)


def _words(text: str) -> int:
    """How many make a text a passage rather than a name."""
    return 10**9 if " " not in text and text.isascii() else 4 if text.endswith((".", "!", "?", "\u3002")) else 12


def _is_copy(text: str, known: Sequence[str]) -> bool:
    """It stands in what was read, or it is all of that put together, as Alpaca's `text` is."""
    if any(text == one or (len(text) > 12 and text in one) for one in known):
        return True
    inside = [one for one in known if one in text]
    return len(inside) > 1 and any(" " in one for one in inside) and all(one in inside for one in known if " " in one)
