"""Turns what a model wrote back into a message, so that its template shows it as history as it did in training."""

import functools
import json
from contextlib import suppress
from typing import Any

from raytune_vlm.errors import RecordError
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.lm.template import Template
from raytune_vlm.lm.thoughts import CLOSE, KEY, OPEN, after_thought
from raytune_vlm.tasks.chat.calls import syntax_of


def _with_calls(text: str, template: Template, first: int) -> dict[str, Any] | None:
    """None unless the text has calls that are still the same once the template has written them again."""
    syntax = syntax_of(template)
    if not syntax or not (found := list(syntax(text))) or not all(arguments for _, arguments in found):
        return None
    functions = [{"name": name, "arguments": json.loads(arguments or "")} for name, arguments in found]
    calls = [{"type": "function", "id": f"call{at:05d}", "function": one} for at, one in enumerate(functions, first)]
    with suppress(RecordError):
        again = template.render(Conversation([Turn("user", [Text("?")]), Turn("assistant", [], calls)])).target
        if list(syntax(again)) == found:
            opening = (again.partition(found[0][0])[0].split() or [found[0][0]])[0]
            return {"content": text[: max(text.find(opening), 0)].strip(), "tool_calls": calls}
    return None


@functools.lru_cache(4)
def call_opening(template: Template) -> str | None:
    """The word that a call begins with. None where the template's calls cannot be read back."""
    call = {"type": "function", "id": "call00001", "function": {"name": "look", "arguments": {"at": "sky"}}}
    text = template.render(Conversation([Turn("user", [Text("?")]), Turn("assistant", [], [call])])).target
    return (text.partition("look")[0].split() or [""])[0] if _with_calls(text, template, 1) else None


def as_message(prediction: str, template: Template, first_call: int) -> dict[str, Any]:
    """In OpenAI's shape, but with arguments as objects."""
    answer, thought = after_thought(prediction), prediction.partition(CLOSE)[0].strip().removeprefix(OPEN).strip()
    message = {"role": "assistant", **(_with_calls(answer, template, first_call) or {"content": answer})}
    return message | ({KEY: thought} if answer != prediction else {})
