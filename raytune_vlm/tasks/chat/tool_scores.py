"""Scores every tool call of a conversation, by making a sample of each of its answers."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.tasks.chat.calls import Syntax

METRICS = ("tool_name_accuracy", "tool_call_accuracy")


def _as_history(turn: Turn) -> Turn:
    parts = [replace(part, trained=False) if isinstance(part, Text) else part for part in turn.parts]
    return replace(turn, parts=parts, trained=False)


def each_answer(conversation: Conversation) -> Iterator[Conversation]:
    """Its beginnings that end on a trained answer, and then all of it. Together they train each text once."""
    turns, start = conversation.turns, 0
    for end, turn in enumerate(turns[:-1], 1):
        if turn.role == "assistant" and turn.trained:
            yield Conversation([*map(_as_history, turns[:start]), *turns[start:end]], conversation.tools)
            start = end
    yield replace(conversation, turns=[*map(_as_history, turns[:start]), *turns[start:]])


def score(predictions: Sequence[Mapping[str, Any]], syntax: Syntax) -> dict[str, float]:
    """An answer's calls are matched in any order. A call too many counts as a wrong one, as a missing call does."""
    names = whole = total = 0
    for one in predictions:
        given, wanted = (list(syntax(one[key])) for key in ("prediction", "target"))
        names += (Counter(name for name, _ in given) & Counter(name for name, _ in wanted)).total()
        whole += (Counter(call for call in given if call[1] is not None) & Counter(wanted)).total()
        total += max(len(given), len(wanted))
    return dict(zip(METRICS, (names / total, whole / total), strict=True)) if total else {}
