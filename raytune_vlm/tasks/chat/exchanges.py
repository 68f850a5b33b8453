"""What the chat formats share: a record's earlier turns, its system message, its tools and its media."""

from typing import Any

from raytune_vlm.data.fields import Fields, as_list, as_text
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.tasks.chat.media import place_media
from raytune_vlm.tasks.chat.turns import read_turns

SYSTEM = ("system", "system_message", "system_prompt")
_SAID = {"content", "value", "tool_calls"}


def conversation_of(turns: list[Turn], fields: Fields, marks_are_text: bool, **more: Any) -> Conversation:
    if not turns:
        raise RecordError("it has no turns")
    place_media(turns, fields, marks_are_text)
    system = as_text(fields.get(*SYSTEM)) if turns[0].role != "system" else ""
    turns = [Turn("system", [Text(system)]), *turns] if system.strip() else turns
    return Conversation(turns, as_list(fields.get("tools")) or _functions(fields), **more)


def _functions(fields: Fields) -> list[Any]:
    """OpenAI's earlier name for tools."""
    return [{"type": "function", "function": one} for one in as_list(fields.get("functions"))]


def as_turns(value: Any, fields: Fields) -> list[Turn] | None:
    messages = as_list(value, may_be_text=True)
    are_turns = messages and all(
        isinstance(one, dict) and one.keys() & {"role", "from"} and one.keys() & _SAID for one in messages
    )
    return read_turns(messages, fields.source) if are_turns else None


def history_of(fields: Fields) -> list[Turn]:
    history = as_list(fields.get("history"))
    if turns := as_turns(history, fields):
        return turns
    if any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise RecordError("its 'history' must be a list of [prompt, answer] pairs, or of turns")
    roles = ("user", "assistant")
    return [Turn(role, [Text(as_text(text))]) for pair in history for role, text in zip(roles, pair, strict=True)]
