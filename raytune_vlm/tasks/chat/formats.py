"""The chat formats, each a function from a record's fields to its conversations; and the reading of a source."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raytune_vlm.data import tables
from raytune_vlm.data.fields import IMAGE, Fields, as_flag, as_list, as_text
from raytune_vlm.errors import EmptyRecord, RecordError, UserError
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.objectives.settings import Feedback
from raytune_vlm.settings import plug_in
from raytune_vlm.tasks.chat import columns
from raytune_vlm.tasks.chat.answers import ALTERNATIVES, read_answers
from raytune_vlm.tasks.chat.media import place_media
from raytune_vlm.tasks.chat.reviews import paper_units, read_paper
from raytune_vlm.tasks.chat.settings import ChatSource
from raytune_vlm.tasks.chat.turns import read_turns
from raytune_vlm.tasks.sources import check_fields, header, source_units

SYSTEM = ("system", "system_message", "system_prompt")
_SAID = {"content", "value", "tool_calls"}
_DEFAULTS = ChatSource(path="/", format="")  # for a user's format that calls ours on fields of its own
_ANY = ("image", "video", "system", "id", "loss", "tools", "role", "content")  # fields that every format takes


@dataclass(frozen=True)
class Format:
    read: Callable[[Fields], list[Conversation]]
    inputs: Sequence[Any] = ()  # fields that every record has, each a name or its spellings
    answer: Sequence[str] = ()  # the spellings of the field that every labelled record has
    optional: Sequence[str] = ()
    feedback: Feedback = "answers"


def _conversation(turns: list[Turn], fields: Fields, marks_are_text: bool, **more: Any) -> list[Conversation]:
    if not turns:
        raise RecordError("it has no turns")
    place_media(turns, fields, marks_are_text)
    system = as_text(fields.get(*SYSTEM)) if turns[0].role != "system" else ""
    turns = [Turn("system", [Text(system)]), *turns] if system.strip() else turns
    return [Conversation(turns, as_list(fields.get("tools")) or _functions(fields), **more)]


def _functions(fields: Fields) -> list[Any]:
    """OpenAI's earlier name for tools."""
    return [{"type": "function", "function": one} for one in as_list(fields.get("functions"))]


def _as_turns(value: Any, fields: Fields) -> list[Turn] | None:
    messages = as_list(value, may_be_text=True)
    are_turns = messages and all(
        isinstance(one, dict) and one.keys() & {"role", "from"} and one.keys() & _SAID for one in messages
    )
    return read_turns(messages, fields.source) if are_turns else None


def _history(fields: Fields) -> list[Turn]:
    history = as_list(fields.get("history"))
    if turns := _as_turns(history, fields):
        return turns
    if any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise RecordError("its 'history' must be a list of [prompt, answer] pairs, or of turns")
    roles = ("user", "assistant")
    return [Turn(role, [Text(as_text(text))]) for pair in history for role, text in zip(roles, pair, strict=True)]


def _exchange(fields: Fields, prompt: Callable[[], Any], *names: str) -> list[Conversation]:
    """As in TRL, either side may be a list of turns, and then only the completion's are trained."""
    source = fields.source = fields.source or _DEFAULTS
    answers: list[str] = []
    asked = columns.render(source.prompt, fields) if source.prompt else prompt()
    given = [
        replace(turn, trained=False) for turn in _as_turns(asked, fields) or [Turn("user", [Text(as_text(asked))])]
    ]
    if source.answer:
        is_known = fields.labelled or all(map(fields.has, columns.variables(source.answer)))
        answers = [columns.render(source.answer, fields)] if is_known else []
    elif completion := _as_turns(fields.get(*names), fields):
        repeats = [(one.role, one.parts) for one in completion[: len(given)]] == [(t.role, t.parts) for t in given]
        if not repeats and completion[0].role != "assistant":
            raise RecordError(f"its '{fields.name(*names)}' is a conversation that does not begin with its prompt")
        given += completion[len(given) * repeats :]
    else:
        answers = read_answers(fields, *names)
    turns = [*_history(fields), *given, *(Turn("assistant", [Text(answer)]) for answer in answers[:1])]
    notes = [ALTERNATIVES] * (len(set(answers)) > 1 and source.answer_lists == "auto")
    return _conversation(turns, fields, not fields.expects_images, also_right=answers[1:], notes=notes)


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


def read_preference(fields: Fields) -> list[Conversation]:
    [chosen], [rejected] = (_exchange(fields, lambda: _filled(fields, "prompt"), one) for one in ("chosen", "rejected"))
    return [replace(chosen, rejected=rejected)]


def read_unpaired(fields: Fields) -> list[Conversation]:
    if (label := as_flag(fields.need("label"), "label")) is None:
        raise RecordError("its 'label' is empty")
    return [replace(one, desirable=label) for one in read_pairs(fields)]


def _of_turns(*names: str) -> Format:
    def read(fields: Fields) -> list[Conversation]:
        return _conversation(read_turns(fields.need(*names), fields.source or _DEFAULTS), fields, marks_are_text=False)

    return Format(read, [names])


_LLAVA = _of_turns("conversations", "conversation")
_UNPAIRED = Format(read_unpaired, ["prompt", "completion", "label"], feedback="labels")
FORMATS = {
    "llava": _LLAVA,
    "sharegpt": _LLAVA,
    "messages": _of_turns("messages"),
    "alpaca": Format(read_alpaca, ["instruction"], ["output"], ["input", "history"]),
    "pairs": Format(read_pairs, [("prompt", "query")], ["response", "completion"], ["history"]),
    "qa": Format(read_qa, ["question"], ["answer", "answers"], ["history"]),
    "openreview": Format(read_paper, ["title", "abstract"], ["reviews"], ["keywords", "text"]),
    "preference": Format(read_preference, ["prompt", "chosen", "rejected"], feedback="pairs"),
    "unpaired_preference": _UNPAIRED,
    "kto": _UNPAIRED,
}
_EXCHANGES = ("alpaca", "pairs", "qa")


def find_format(name: str) -> Format:
    found = plug_in(name, FORMATS, "format")
    return found if isinstance(found, Format) else Format(found)


def feedback(source: ChatSource) -> Feedback:
    """A user's format is not imported for this, and holds answers."""
    return FORMATS[source.format].feedback if source.format in FORMATS else "answers"


def units(source: ChatSource, labelled: bool) -> Iterator[tables.Unit]:
    form = find_format(source.format)
    inputs = [[names] if isinstance(names, str) else list(names) for names in form.inputs]
    if source.format in FORMATS:
        known = [*(names[0] for names in inputs), *form.answer[:1], *form.optional, *_ANY]
        check_fields(source.fields, known, source.format)
    if (source.prompt or source.answer) and source.format not in _EXCHANGES:
        raise UserError(f"{source.path}: `prompt` and `answer` are for the formats {', '.join(_EXCHANGES)}")
    if source.prompt:  # a table must have the columns that it names
        inputs = [[name] for name in columns.variables(source.prompt)]
    answer = [list(form.answer)] if labelled and form.answer and not source.answer else []
    if source.format == "openreview":
        return paper_units(tables.find_files(source.path), header(inputs + answer, source.fields))
    return source_units(source, header(inputs + answer, source.fields))


def conversations(fields: Fields, source: ChatSource) -> Iterator[Conversation]:
    fields.source, fields.expects_images = source, bool(source.images or "image" in source.fields)
    if "loss" in source.fields and fields.labelled and not as_flag(fields.need("loss"), source.fields["loss"]):
        raise EmptyRecord(f"its '{source.fields['loss']}' says that it is not to be learned")
    if source.format == "openreview":  # it words its own system message around this
        fields.values["system"] = fields.get(*SYSTEM) or source.system
    for one in find_format(source.format).read(fields):
        has_media = any(not isinstance(part, Text) for turn in one.turns for part in turn.parts)
        if source.format == "qa" and fields.expects_images and not has_media:
            fields.need(*IMAGE)  # or a misnamed column would quietly train on the questions alone
        yield _settled(one, source.system, fields.labelled)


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
