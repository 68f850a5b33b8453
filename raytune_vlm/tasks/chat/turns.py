"""Reads a list of messages as OpenAI, Anthropic, ShareGPT, TRL, LLaMA-Factory, ms-swift or Axolotl write it."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raytune_vlm.data.fields import Fields, as_flag, as_list, as_text
from raytune_vlm.data.unread import is_blank, leave
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.conversation import Image, Text, Turn, Video
from raytune_vlm.tasks.chat.answers import whole

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function", "tool_response", "tool_result", "function_response"), "tool"),
    "developer": "system",
}
_KNOWN_ROLES = ("system", "user", "assistant", "tool", "ipython")
_CALLS = ("function_call", "tool_call")
_WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training")
_THOUGHTS = ("reasoning_content", "thinking", "reasoning")
_TEXT, _IMAGE, _VIDEO = (
    ("text", "input_text", "output_text"),
    ("image", "image_url", "input_image"),
    ("video", "video_url"),
)
_PART_TYPES: tuple[str, ...] = (*_TEXT, *_IMAGE, *_VIDEO, "tool_use", "tool_result", *_CALLS, *_THOUGHTS)
_PART_TYPES += ("audio", "audio_url", "input_audio", "file", "refusal", "redacted_thinking")  # which are not read


def _weight(fields: Fields) -> float:
    """All of a turn's or a part's flags and weights, multiplied."""
    total = 1.0
    for name in _WEIGHTS:
        if (flag := as_flag(value := fields.get(name), name)) is not None:
            total *= float(flag) if (text := as_text(value).strip().lower()) in ("true", "false") else float(text)
    if not 0 <= total < math.inf:
        raise RecordError(f"a turn's or a part's weight is {total}; it must be 0 or more")
    return total * (not as_flag(fields.get("masked", "mask"), "masked"))


def _call(value: Any) -> dict[str, Any]:
    try:
        call = Fields(json.loads(value) if isinstance(value, str) else value)
        function = Fields(call.get("function")) if isinstance(call.get("function"), dict) else call
        call.get("type")
        arguments = function.get("arguments", "parameters", "input") or {}
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        made = {"type": "function", "function": {"name": function.text("name"), "arguments": parsed}}
        return made | ({"id": call.get("id")} if call.get("id") else {})
    except (ValueError, RecordError):
        raise RecordError(f"a tool call must be JSON with a name and arguments, not {value!r:.80}") from None


def _kind(part: Any) -> str | None:
    """None for an object that is no part at all, but data."""
    if not isinstance(part, dict):
        return "text"
    if isinstance(part.get("type"), str):
        return part["type"].lower()
    keys = {key for key, value in part.items() if value is not None} - set(_WEIGHTS)
    return min(keys) if len(keys) == 1 and keys <= {"text", *_IMAGE, *_VIDEO} else None


def _reference(part: Fields, kind: str) -> Any:
    found = part.get(*dict.fromkeys([kind, *_IMAGE, *_VIDEO, "url", "path", "value", "content", "source", "bytes"]))
    if isinstance(encoded := part.get("base64", "data") or (isinstance(found, dict) and found.get("data")), str):
        return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
    return found or None


def _add_part(value: Any, turn: Turn, results: list[Turn]) -> None:
    if not isinstance(value, dict):
        return turn.parts.append(Text(as_text(value)))
    part, kind = Fields(value), _kind(value)
    part.get("type")
    if kind in _TEXT:
        turn.parts.append(Text(as_text(part.need("text", "value", "content")), weight=_weight(part)))
    elif kind in (*_IMAGE, *_VIDEO):
        turn.parts.append((Image if kind in _IMAGE else Video)(_reference(part, kind)))
    elif kind in _THOUGHTS:
        thought = as_text(part.need(kind, "text", "value", "content"))
        turn.extras["reasoning_content"] = turn.extras.get("reasoning_content", "") + thought
    elif kind in ("tool_use", *_CALLS):
        turn.calls.append(_call(part.get("value", "tool_call") or value))
    elif kind == "tool_result":
        results.append(result := Turn("tool", [], extras={"tool_call_id": as_text(part.get("tool_use_id"))}))
        _add_content(part.get("content"), result, results, "auto")
    else:
        part.all()
        leave(f"part:{kind}" if kind else "part", value)
    return None


def _add_content(content: Any, turn: Turn, results: list[Turn], lists: str) -> None:
    """A list is parts, unless it is data: an answer in JSON, or a tool's result."""
    items = content if isinstance(content, list) else [content]
    kinds = [_kind(item) for item in items if isinstance(item, dict)]
    is_parts = any(kind in _PART_TYPES for kind in kinds)
    if isinstance(content, list) and turn.role not in ("assistant", "tool"):
        is_parts = bool(kinds)
    elif not isinstance(content, list) or turn.role == "tool":
        is_parts = is_parts and all("type" in item for item in items if isinstance(item, dict))
    if not is_parts:
        items = [whole(content, lists) if turn.role == "assistant" and content != [] else as_text(content)]
    for item in items:
        _add_part(item, turn, results)


def _message(value: Any, source: Any) -> Iterator[tuple[str, Turn]]:
    """Its turns, each with the role that it was given under."""
    message = Fields(value, {key: source.fields[key] for key in ("role", "content") if key in source.fields})
    if not message.has("role", "from") and message.has("human", "user") and message.has("assistant", "gpt"):
        for role, names in (("user", ("human", "user")), ("assistant", ("assistant", "gpt"))):
            yield from _message(
                {"role": role, "content": message.get(*names)}, source.model_copy(update={"fields": {}})
            )
        return
    said = message.text("role", "from").strip().lower()
    said = {name.lower(): role for name, role in source.roles.items()}.get(said, said)
    content, results = message.get("content", "value"), list[Turn]()
    if said in _CALLS and isinstance(content, str) and content.lstrip().startswith("["):
        content = as_list(content.strip())
    calls = as_list(content if said in _CALLS else message.get("tool_calls", "function_call"))
    turn = Turn("assistant" if said in _CALLS else _ROLES.get(said, said), [], [_call(call) for call in calls])
    if content is None and not calls:
        raise RecordError(f"a {said} turn has no 'content' or 'value'")
    if turn.role not in _KNOWN_ROLES:
        leave(f"role:{said}", content)
    extras = {"tool_call_id": message.get("tool_call_id"), "reasoning_content": message.get(*_THOUGHTS)}
    turn.extras = {key: as_text(text) for key, text in extras.items() if text}
    _add_content(None if said in _CALLS else content, turn, results, source.answer_lists)
    if turn.role == "assistant":
        weight, parts = _weight(message), [part.weight for part in turn.parts if isinstance(part, Text)]
        turn.trained, turn.weight = bool(weight and (turn.calls or any(parts) or not parts)), weight
    else:  # tools that weigh every turn give these a 0; ms-swift and OpenAI pass over their own flags here
        _weight(message)
        for name in (name for name in ("loss_weight", "train", "training") if as_flag(message.get(name), name)):
            leave(f"{turn.role}:{name}", message.get(name))
    yield from (("tool", result) for result in results)
    if not results or any(not is_blank(getattr(part, "text", part)) for part in turn.parts):
        yield said, turn


def read_turns(messages: Any, source: Any) -> list[Turn]:
    """ms-swift's `tool_call` messages belong to the answer before them."""
    turns: list[Turn] = []
    for said, turn in (pair for message in as_list(messages) for pair in _message(message, source)):
        last = turns[-1] if turns and turns[-1].role == "assistant" else None
        if said == "tool_call" and last and (last.calls or last.weight == turn.weight):
            turns[-1] = replace(last, calls=last.calls + turn.calls)
        else:
            turns.append(turn)
    return turns
