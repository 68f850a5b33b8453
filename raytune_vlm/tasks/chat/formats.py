"""The chat formats, each a function from a record's fields to its conversations; and the reading of a source."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from raytune_vlm.data import tables
from raytune_vlm.data.fields import IMAGE, Fields, as_flag, as_text
from raytune_vlm.errors import EmptyRecord, RecordError, UserError
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.objectives.settings import Feedback
from raytune_vlm.settings import plug_in
from raytune_vlm.tasks.chat import columns, preferences
from raytune_vlm.tasks.chat.answers import ALTERNATIVES, read_answers
from raytune_vlm.tasks.chat.exchanges import SYSTEM, as_turns, conversation_of, history_of
from raytune_vlm.tasks.chat.reviews import paper_units, read_paper
from raytune_vlm.tasks.chat.settings import ChatSource
from raytune_vlm.tasks.chat.turns import read_turns
from raytune_vlm.tasks.feedback import advice
from raytune_vlm.tasks.sources import check_fields, header, source_units

_DEFAULTS = ChatSource(path="/", format="")  # for a user's format that calls ours on fields of its own
_ANY = ("image", "video", "system", "id", "loss", "tools", "role", "content")  # fields that every format takes


@dataclass(frozen=True)
class Format:
    read: Callable[[Fields], list[Conversation]]
    inputs: Sequence[Any] = ()  # fields that every record has, each a name or its spellings
    answer: Sequence[str] = ()  # the spellings of the field that every labelled record has
    optional: Sequence[str] = ()
    feedback: Feedback = "answers"


def _exchange(fields: Fields, prompt: Callable[[], Any], *names: str) -> list[Conversation]:
    """As in TRL, either side may be a list of turns, and then only the completion's are trained."""
    source = fields.source = fields.source or _DEFAULTS
    answers: list[str] = []
    asked = columns.render(source.prompt, fields) if source.prompt else prompt()
    given = [replace(turn, trained=False) for turn in as_turns(asked, fields) or [Turn("user", [Text(as_text(asked))])]]
    if source.answer:
        is_known = fields.labelled or all(map(fields.has, columns.variables(source.answer)))
        answers = [columns.render(source.answer, fields)] if is_known else []
    elif completion := as_turns(fields.get(*names), fields):
        repeats = [(one.role, one.parts) for one in completion[: len(given)]] == [(t.role, t.parts) for t in given]
        if not repeats and completion[0].role != "assistant":
            raise RecordError(f"its '{fields.name(*names)}' is a conversation that does not begin with its prompt")
        given += completion[len(given) * repeats :]
    else:
        answers = read_answers(fields, *names)
    turns = [*history_of(fields), *given, *(Turn("assistant", [Text(answer)]) for answer in answers[:1])]
    notes = [ALTERNATIVES] * (len(set(answers)) > 1 and source.answer_lists == "auto")
    return [conversation_of(turns, fields, not fields.expects_images, also_right=answers[1:], notes=notes)]


def _filled(fields: Fields, *names: str) -> Any:
    fields.text(*names)
    return fields.get(*names)


def read_alpaca(fields: Fields) -> list[Conversation]:
    def prompt() -> str:
        return "\n\n".join(text for text in (fields.text("instruction"), as_text(fields.get("input"))) if text.strip())

    return _exchange(fields, prompt, "output")


def read_pairs(fields: Fields) -> list[Conversation]:
    return _exchange(fields, lambda: _filled(fields, "prompt", "query"), "response", "completion")


def read_qa(fields: Fields) -> list[Conversation]:
    return _exchange(fields, lambda: fields.text("question"), "answer", "answers")


def _of_turns(*names: str) -> Format:
    def read(fields: Fields) -> list[Conversation]:
        turns = read_turns(fields.need(*names), fields.source or _DEFAULTS)
        return [conversation_of(turns, fields, marks_are_text=False)]

    return Format(read, [names])


_LLAVA = _of_turns("conversations", "conversation")
_ASKED = [(*preferences.PROMPT, *preferences.TURNS, *preferences.CHOSEN, *preferences.COMPLETION)]
_ASKING = ("messages", "input", "history")
_PAIRED = ("chosen", "completion", "rejected", "rejected_images", "rejected_videos")
_UNPAIRED = Format(preferences.read_unpaired, _ASKED, [], [*_ASKING, "completion", "label"], "labels")
FORMATS = {
    "llava": _LLAVA,
    "sharegpt": _LLAVA,
    "messages": _of_turns("messages"),
    "alpaca": Format(read_alpaca, ["instruction"], ["output"], ["input", "history"]),
    "pairs": Format(read_pairs, [("prompt", "query")], ["response", "completion"], ["history"]),
    "qa": Format(read_qa, ["question"], ["answer", "answers"], ["history"]),
    "openreview": Format(read_paper, ["title", "abstract"], ["reviews"], ["keywords", "text"]),
    "preference": Format(preferences.read_preference, _ASKED, [], [*_ASKING, *_PAIRED], "pairs"),
    "unpaired_preference": _UNPAIRED,
    "kto": _UNPAIRED,
    "prompts": Format(preferences.read_prompt, _ASKED, [], [*_ASKING, "answer"], "prompts"),
}
_EXCHANGES = ("alpaca", "pairs", "qa")
_MARKS = {"pairs": (True, False), "labels": (False, True)}  # whether a conversation has a rejected side, and a label


def find_format(name: str) -> Format:
    found = plug_in(name, FORMATS, "format")
    return found if isinstance(found, Format) else Format(found)


def feedback(source: ChatSource) -> Feedback:
    """A run's recipe loads without the module of a user's format; reading the source says that it is missing."""
    with suppress(UserError):
        return find_format(source.format).feedback
    return "answers"


def check_source(source: ChatSource) -> None:
    form = find_format(source.format)
    if source.format in FORMATS:
        inputs = [names if isinstance(names, str) else names[0] for names in form.inputs]
        check_fields(source.fields, [*inputs, *form.answer[:1], *form.optional, *_ANY], source.format)
    judged = source.format in FORMATS and form.feedback != "answers"
    if source.answer and judged and form.feedback != "prompts":
        raise UserError(f"{source.path}: the format '{source.format}' has no use for `answer`; see `fields`")
    if (source.prompt or source.answer) and source.format not in _EXCHANGES and not judged:
        raise UserError(f"{source.path}: `prompt` and `answer` are for the formats {', '.join(_EXCHANGES)}")
    if source.each_answer and form.feedback != "answers":
        raise UserError(f"{source.path}: the format '{source.format}' has no use for `each_answer`")


def units(source: ChatSource, labelled: bool) -> Iterator[tables.Unit]:
    check_source(source)
    form = find_format(source.format)
    inputs = [[names] if isinstance(names, str) else list(names) for names in form.inputs]
    if form.inputs is _ASKED:  # whichever layout it has
        inputs[0].extend(source.fields.values())
    if source.prompt:  # a table must have the columns that it names
        inputs = [[name] for name in columns.variables(source.prompt)]
    answer = [list(form.answer)] if labelled and form.answer and not source.answer else []
    if source.format == "openreview":
        return paper_units(tables.find_files(source.path), header(inputs + answer, source.fields))
    needed = header(inputs + answer, source.fields)  # a table of pairs is let through, so that its rejects say why
    return source_units(source, [[*names, "rejected"] for names in needed])


def conversations(fields: Fields, source: ChatSource) -> Iterator[Conversation]:
    fields.source, fields.expects_images = source, bool(source.images or "image" in source.fields)
    if "loss" in source.fields and fields.labelled and not as_flag(fields.need("loss"), source.fields["loss"]):
        raise EmptyRecord(f"its '{source.fields['loss']}' says that it is not to be learned")
    if source.format == "openreview":  # it words its own system message around this
        fields.values["system"] = fields.get(*SYSTEM) or source.system
    form = find_format(source.format)
    for one in _advised(form, fields):
        has_media = any(not isinstance(part, Text) for turn in one.turns for part in turn.parts)
        if source.format == "qa" and fields.expects_images and not has_media:
            fields.need(*IMAGE)  # or a misnamed column would quietly train on the questions alone
        if fields.labelled and (bool(one.rejected), one.desirable is not None) != _MARKS.get(form.feedback, (0, 0)):
            raise RecordError(f"its format has the feedback '{form.feedback}', and its conversation has another")
        yield _settled(one, source.system, fields.labelled and form.feedback != "prompts")


def _advised(form: Format, fields: Fields) -> list[Conversation]:
    try:
        return list(form.read(fields))
    except RecordError as error:
        names = fields.values.keys() - {"label"}  # which is as often a class
        if form.feedback in ("pairs", "labels") or not (hint := advice(names, "chat")):
            raise
        raise type(error)(f"{error}. {hint}") from None


def _settled(conversation: Conversation, system: str | None, labelled: bool) -> Conversation:
    """With the source's system message, and in labelled data without the turns after the last answer."""
    turns, notes = list(conversation.turns), list(conversation.notes)
    if system and turns[0].role != "system":
        turns.insert(0, Turn("system", [Text(system)]))
    if turns[0].role == "assistant" and turns[0].trained:
        turns[0], notes = replace(turns[0], trained=False), [*notes, "begin with a greeting, which is not trained"]
    answers = [at for at, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
    if labelled and not answers:
        raise RecordError("it has no assistant turn to learn from, after a question")
    if answers and (labelled or turns[-1].role == "assistant"):
        turns = turns[: answers[-1] + 1]
    elif turns[-1].role == "assistant":
        turns.pop()
    if not turns:
        raise RecordError("it has no turn to answer")
    asked = (turn.parts for turn in turns if turn.role == "user")
    if any(all(isinstance(part, Text) and not part.text.strip() for part in parts) for parts in asked):
        raise RecordError("a question is empty")
    rejected = conversation.rejected and _settled(conversation.rejected, system, labelled)
    return replace(conversation, turns=turns, notes=notes, rejected=rejected)
