"""Reads tool calls out of an answer's text, in the syntax that the model's chat template writes them in."""

import ast
import functools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.lm.template import Template

Call = tuple[str, str | None]  # a name, and its arguments in one spelling; None where they do not parse
Syntax = Callable[[str], Iterator[Call]]

_NAME = r"([\w.:/-]+)"
_PYTHON = re.compile(r"(?s)(?:<\|tool_call_start\|>|<function_calls>)(.*?)(?:<\|tool_call_end|</function_calls|\Z)")
_DECODER = json.JSONDecoder(parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)


def _spelled(arguments: Any) -> str:
    return json.dumps(arguments, sort_keys=True)


def _object(text: str) -> str | None:
    with suppress(ValueError, RecursionError):
        return _spelled(_DECODER.raw_decode(text.lstrip())[0])
    return None


def _value(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return _DECODER.decode(text)
    return text.strip("\n")


def _in_json(head: str, text: str) -> Iterator[Call]:
    for found in re.finditer(head, text):
        yield found[1], _object(text[found.end() :])


def _in_tags(head: str, pair: str, end: str, text: str) -> Iterator[Call]:
    for name, body, closed in re.findall(rf"{head}(.*?)(?:({end})|\Z)", text, re.DOTALL):
        yield name, _spelled({k: _value(v) for k, v in re.findall(pair, body, re.DOTALL)}) if closed else None


def _in_gemma(text: str) -> Iterator[Call]:
    """JSON with bare keys, and a token for a quotation mark."""
    for name, body in re.findall(r"<\|tool_call>call:([^{\s]+)(.*?)(?:<tool_call\|>|\Z)", text, re.DOTALL):
        pieces = enumerate(body.split('<|"|>'))
        keyed = (json.dumps(one) if at % 2 else re.sub(r"([{,])([^{}\[\],:]+):", r'\1"\2":', one) for at, one in pieces)
        yield name, _object("".join(keyed))


def _in_python(text: str) -> Iterator[Call]:
    """The calls are parsed, and never run."""
    for body in _PYTHON.findall(text):
        try:
            lines: list[Any] = [line.value for line in ast.parse(body.strip()).body if isinstance(line, ast.Expr)]
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            yield from ((name, None) for name in re.findall(rf"{_NAME}\(", body)[:1])
            continue
        for call in (one for line in lines for one in getattr(line, "elts", [line]) if isinstance(one, ast.Call)):
            arguments = {str(one.arg): ast.unparse(one.value) for one in call.keywords}
            yield ast.unparse(call.func), None if call.args else _spelled(arguments)


_JSON_CALL = rf'\{{\s*"name":\s*"{_NAME}",\s*"(?:arguments|parameters|args)":'
_JSON_HEADS = (
    rf"<tool_call>\s*{_JSON_CALL}",
    _JSON_CALL,
    rf"<.tool▁sep.>{_NAME}\s*```json",
    rf"<.tool▁call▁begin.>{_NAME}<.tool▁sep.>",
    rf"to=functions\.{_NAME}[^{{]*?<\|message\|>",
    rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]",
)
_TAGS = (
    (rf"<function={_NAME}>", r"<parameter=([^>]+)>(.*?)</parameter>", "</function>"),
    (rf'invoke name="{_NAME}">', r'parameter name="([^"]+)"[^>]*>(.*?)</[^<>]*parameter>', "</[^<>]*invoke>"),
    (rf"<tool_call>{_NAME}", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", "</tool_call>"),
)
_SYNTAXES: tuple[Syntax, ...] = (
    *(functools.partial(_in_json, head) for head in _JSON_HEADS),
    *(functools.partial(_in_tags, *marks) for marks in _TAGS),
    _in_gemma,
    _in_python,
)


@functools.lru_cache(4)
def syntax_of(template: Template) -> Syntax | None:
    """The first that reads back a call as this template writes it."""
    call = {"type": "function", "id": "call00001", "function": {"name": "look", "arguments": {"at": "sky"}}}
    text = template.render(Conversation([Turn("user", [Text("?")]), Turn("assistant", [], [call])])).target
    wanted: list[list[Call]] = [[("look", _spelled({"at": value}))] for value in ("sky", "'sky'")]
    return next((syntax for syntax in _SYNTAXES if list(syntax(text)) in wanted), None)
