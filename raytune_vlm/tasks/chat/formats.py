"""The chat formats, each a function from a record's fields to its conversations; and the reading of a source."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raytune_vlm.data import tables
from raytune_vlm.data.fields import IMAGE, Fields, as_flag, as_list, as_text
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.conversation import Conversation, Image, Text, Turn
from raytune_vlm.settings import plug_in
from raytune_vlm.tasks.chat.reviews import paper_units, read_paper
from raytune_vlm.tasks.chat.settings import ChatSource
from raytune_vlm.tasks.sources import check_fields, file_units, header

SYSTEM = ("system", "system_message", "system_prompt")
_MARK = re.compile(r"\n?<image>\n?")  # the line break belongs to the mark: a template spaces images itself
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "developer": "system",
}


@dataclass(frozen=True)
class Format:
    read: Callable[[Fields], list[Conversation]]
    inputs: Sequence[str] = ()  # fields that every record has
    answer: Sequence[str] = ()  # the spellings of the field that every labelled record has
    optional: Sequence[str] = ()


def _place_images(turns: list[Turn], fields: Fields, marks_are_text: bool) -> None:
    """Put the record's images at its marks or empty image parts or, if it has none, before the first question."""
    images = as_list(fields.get(*IMAGE))
    has_parts = any(isinstance(part, Image) for turn in turns for part in turn.parts)
    if not has_parts and (images or not marks_are_text):  # beside image parts, a mark is only text
        for turn in turns:
            if turn.role == "user" or (images and turn.role != "assistant"):
                turn.parts = [piece for part in turn.parts for piece in _split_marks(part)]
    places = [(turn, at) for turn in turns for at, part in enumerate(turn.parts) if part == Image(None)]
    if (places or has_parts) and len(places) != len(images):
        raise RecordError(f"it has {len(places)} <image> mark(s) but {len(images)} image(s)")
    for (turn, at), image in zip(places, images, strict=False):
        turn.parts[at] = Image(image)
    if images and not places:
        if (first := next((turn for turn in turns if turn.role == "user"), None)) is None:
            raise RecordError("it has images but no user turn to put them in")
        first.parts[:0] = map(Image, images)


def _split_marks(part: Text | Image) -> list[Text | Image]:
    if isinstance(part, Image):
        return [part]
    pieces: list[Text | Image] = []
    for text in _MARK.split(part.text):
        pieces += [Text(text), Image(None)] if text.strip() else [Image(None)]
    return pieces[:-1]


def _with_system(turns: list[Turn], fields: Fields) -> list[Turn]:
    system = as_text(fields.get(*SYSTEM))
    return [Turn("system", [Text(system)]), *turns] if system.strip() and turns[0].role != "system" else turns


def _exchange(fields: Fields, prompt: str, answer: str, also_right: Sequence[str] = ()) -> list[Conversation]:
    turns = [Turn("user", [Text(prompt)]), *([Turn("assistant", [Text(answer)])] if answer else [])]
    _place_images(turns, fields, marks_are_text=not fields.expects_images)
    return [Conversation(_with_system(turns, fields), also_right=also_right)]


def read_alpaca(fields: Fields) -> list[Conversation]:
    prompt = "\n\n".join(text for text in (fields.text("instruction"), as_text(fields.get("input"))) if text.strip())
    (conversation,) = _exchange(fields, prompt, fields.answer("output"))
    history = as_list(fields.get("history"))
    if any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise RecordError("its 'history' must be a list of [prompt, answer] pairs")
    at = int(conversation.turns[0].role == "system")
    conversation.turns[at:at] = [
        Turn(role, [Text(as_text(text))])
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [conversation]


def read_pairs(fields: Fields) -> list[Conversation]:
    if isinstance(prompt := fields.get("prompt"), list) and any(isinstance(turn, dict) for turn in prompt):
        raise RecordError("its 'prompt' is a list of turns; join it with the answer, and use the format `messages`")
    return _exchange(fields, fields.text("prompt"), fields.answer("response", "completion"))


def _references(value: Any, may_be_text: bool = True) -> list[str]:
    """VQAv2 has a list of `{answer: ...}`, and SQuAD `{text: [...], answer_start: [...]}`."""
    texts = []
    for one in as_list(value, may_be_text):
        wrapped = isinstance(one, dict) and ("answer" in one or {"text", "answer_start"} <= one.keys())
        texts += _references(one.get("answer", one.get("text"))) if wrapped else [as_text(one)]
    return [text for text in texts if text.strip()]


def read_qa(fields: Fields) -> list[Conversation]:
    fields.answer("answer", "answers")
    answers = _references(fields.get("answer", "answers"), may_be_text=fields.get("answer") is not None) or [""]
    return _exchange(fields, fields.text("question"), answers[0], answers[1:])


def _part(value: Any) -> Text | Image:
    if not isinstance(value, dict):
        return Text(as_text(value))
    kind = value.get("type") or ("text" if value.get("text") is not None else "image" if "image" in value else None)
    if kind in ("text", "input_text", "output_text"):
        return Text(as_text(value.get("text")))
    if kind in ("image", "image_url", "input_image"):
        return Image(next((value[key] for key in ("image", "image_url", "url", "path") if value.get(key)), None))
    raise RecordError(f"a content part of type '{kind}' cannot be used; text and images can")


def _call(value: Any) -> dict[str, Any]:
    try:
        call = json.loads(value) if isinstance(value, str) else value
        function = call.get("function") or call
        arguments = function.get("arguments") or function.get("parameters") or {}
        parsed = {
            "name": function["name"],
            "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments,
        }
        return {"type": "function", "function": parsed, **({"id": call["id"]} if call.get("id") else {})}
    except (ValueError, KeyError, AttributeError):
        raise RecordError(f"a tool call must be JSON with a name and arguments, not {value!r:.80}") from None


def _turn(value: Any) -> Turn:
    message = Fields(value)
    said = message.text("role", "from").strip().lower()
    content = message.get("content", "value")
    calls = as_list(content if said == "function_call" else message.get("tool_calls", "function_call"))
    role = _ROLES.get(said, said)
    if said == "function_call":
        content = None
    elif content is None and not calls:
        raise RecordError(f"a {said} turn has no 'content' or 'value'")
    is_parts = isinstance(content, list) and role != "tool" and any(isinstance(part, dict) for part in content)
    parts = [_part(part) for part in (content if is_parts else [as_text(content)])]
    extras = {key: as_text(message.get(key)) for key in ("tool_call_id", "reasoning_content") if message.get(key)}
    trained = as_flag(message.get("weight"), "weight") is not False
    return Turn(role, parts, [_call(call) for call in calls], trained, extras)


def _read_turns(fields: Fields, *names: str) -> list[Conversation]:
    turns = [_turn(turn) for turn in as_list(fields.need(*names))]
    if not turns:
        raise RecordError("it has no turns")
    _place_images(turns, fields, marks_are_text=False)
    return [Conversation(_with_system(turns, fields), tools=as_list(fields.get("tools")))]


_LLAVA = Format(lambda fields: _read_turns(fields, "conversations"), ["conversations"], optional=["tools"])
FORMATS = {
    "llava": _LLAVA,
    "sharegpt": _LLAVA,
    "messages": Format(lambda fields: _read_turns(fields, "messages"), ["messages"], optional=["tools"]),
    "alpaca": Format(read_alpaca, ["instruction"], ["output"], ["input", "history"]),
    "pairs": Format(read_pairs, ["prompt"], ["response", "completion"]),
    "qa": Format(read_qa, ["question"], ["answer", "answers"]),
    "openreview": Format(read_paper, ["title", "abstract"], ["reviews"], ["keywords", "text"]),
}


def find_format(name: str) -> Format:
    found = plug_in(name, FORMATS, "format")
    return found if isinstance(found, Format) else Format(found)


def units(source: ChatSource, labelled: bool) -> Iterator[tables.Unit]:
    form = find_format(source.format)
    if source.format in FORMATS:
        known = [*form.inputs, *form.answer[:1], *form.optional, "image", "system", "id"]
        check_fields(source.fields, known, source.format)
    needed = [[name] for name in form.inputs] + ([list(form.answer)] if labelled and form.answer else [])
    columns = header(needed, source.fields)
    if source.format == "openreview":
        return paper_units(tables.find_files(source.path), columns)
    return file_units(source.path, columns)


def conversations(fields: Fields, source: ChatSource) -> Iterator[Conversation]:
    fields.expects_images = bool(source.images or "image" in source.fields)
    if source.format == "openreview":  # it words its own system message around this
        fields.values["system"] = fields.get(*SYSTEM) or source.system
    if source.format == "qa" and fields.expects_images:
        fields.need(*IMAGE)  # or a misnamed column would quietly train on the questions alone
    return (_settled(one, source.system, fields.labelled) for one in find_format(source.format).read(fields))


def _settled(conversation: Conversation, system: str | None, labelled: bool) -> Conversation:
    """With the source's system message, and in labelled data without the turns after the last answer."""
    turns = list(conversation.turns)
    if system and turns[0].role != "system":
        turns.insert(0, Turn("system", [Text(system)]))
    answers = [at for at, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
    if labelled and not answers:
        raise RecordError("it has no assistant turn to learn from")
    if answers and (labelled or turns[-1].role == "assistant"):
        turns = turns[: answers[-1] + 1]
    elif turns[-1].role == "assistant":
        turns.pop()
    if not turns:
        raise RecordError("it has no turn to answer")
    return replace(conversation, turns=turns)
