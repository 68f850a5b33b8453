"""Holds the answers that are trained or scored to `chat.json_schema`, and words them as decoding will."""

from dataclasses import replace

from raytune_vlm.errors import RecordError
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.lm.json_schema import AnswerSchema
from raytune_vlm.lm.thoughts import CLOSE, OPEN


def _rewritten(text: str, schema: AnswerSchema) -> str:
    """A thought before the value stays as it is."""
    thought, closed, answer = text.partition(CLOSE) if text.lstrip().startswith(OPEN) else ("", "", text)
    gap = answer[: len(answer) - len(answer.lstrip())] if closed else ""
    try:
        return thought + closed + gap + schema.rewrite(answer)
    except ValueError as error:
        raise RecordError(f"its answer {error}; see chat.json_schema") from None


def _turn(turn: Turn, schema: AnswerSchema) -> Turn:
    if turn.role != "assistant" or not turn.trained:
        return turn
    if turn.calls or not all(isinstance(part, Text) for part in turn.parts):
        raise RecordError("an answer holds a tool call, an image or a video, which chat.json_schema rules out")
    text = "".join(part.text for part in turn.parts)
    if (written := _rewritten(text, schema)) == text:
        return turn
    if len({part.weight for part in turn.parts}) > 1:
        raise RecordError(f"an answer whose parts have weights must already be written as {written!r:.200}")
    return replace(turn, parts=[replace(turn.parts[0], text=written)])


def require_json(target: str, schema: AnswerSchema) -> None:
    """Of an answer as the chat template has written it."""
    try:
        schema.read(target)
    except ValueError as error:
        raise RecordError(f"the chat template rewrites its answer, which then {error}") from None


def held_to(schema: AnswerSchema, conversation: Conversation) -> Conversation:
    turns = [_turn(turn, schema) for turn in conversation.turns]
    return replace(conversation, turns=turns, also_right=[_rewritten(text, schema) for text in conversation.also_right])
