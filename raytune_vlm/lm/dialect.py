"""What a chat template can express and how, found by rendering small conversations with it."""

import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jinja2

from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.lm.thoughts import CLOSE, KEY, MARKS, OPEN, Marks

Message = dict[str, Any]

_ASKED, _SAID, _THOUGHT, _OTHER = (f"§{number}§" for number in range(4))  # no change of letter case alters them
_FUNCTION = {"name": "f_1", "description": "d", "parameters": {"type": "object", "properties": {}, "required": []}}
_TOOLS = [{"type": "function", "function": _FUNCTION, "name": "f_1"}]
_SWITCHES = {"enable_thinking": (False, True), "thinking": (False, True), "reasoning_effort": ("none", "high")}


def apply(tokenizer: Any, source: str, messages: Sequence[Any], tools: Any, prompt: bool, **variables: Any) -> str:
    try:
        return tokenizer.apply_chat_template(
            messages, tools or None, chat_template=source, add_generation_prompt=prompt, tokenize=False, **variables
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise RecordError(f"the chat template refuses it: {error}") from None


class Dialect:
    def __init__(
        self, tokenizer: Any, source: str, image_token: str | None, special: re.Pattern[str], thinking: bool
    ) -> None:
        self.tokenizer, self.source, self.image_token, self._special = tokenizer, source, image_token, special
        self.variables: dict[str, Any] = {"enable_thinking": False}
        self.shows = functools.cache(self._shows)
        self._find_content()
        self.question, self.answer = self.message("user", _ASKED), self.message("assistant", _SAID)
        self._find_thinking(thinking)
        self._find_tools()
        self._find_end_tokens()
        self.alternates = not self._render([self.question, self.question], True)
        self.follows_prompts = all(self._follows(*exchange) for exchange in self._exchanges())

    def message(self, role: str, text: str) -> Message:
        return {"role": role, "content": [{"type": "text", "text": text}] if self.takes_parts else text}

    def _render(self, messages: Sequence[Any], prompt: bool = False, tools: Any = None, **variables: Any) -> str:
        """Empty where the template refuses."""
        try:
            return apply(self.tokenizer, self.source, messages, tools, prompt, **self.variables | variables)
        except RecordError:
            return ""

    def _reply(self, answer: Message, *between: Message) -> str:
        """What follows the prompt or, where the two disagree, what follows their common beginning."""
        asked, text = self._render([self.question, *between], True), self._render([self.question, *between, answer])
        start = len(os.path.commonprefix([asked, text]))
        return text[min([start, *(one.start() for one in self._special.finditer(text) if one.end() > start)]) :]

    def _find_content(self) -> None:
        self.takes_text = _ASKED in self._render([{"role": "user", "content": _ASKED}])
        text = self._render([{"role": "user", "content": [{"type": "text", "text": _ASKED}, {"type": "image"}]}])
        image_at = text.find(self.image_token) if self.image_token else -1
        self.takes_parts = image_at >= 0 or (not self.takes_text and _ASKED in text)
        self.moves_images = 0 <= image_at < text.find(_ASKED)

    def _find_thinking(self, thinking: bool) -> None:
        prompt = functools.partial(self._render, [self.question], True)
        opening, closing = next((one for one in MARKS.items() if one[1].strip() in self.source), min(MARKS.items()))
        switches = [
            {name: on}
            for name, (off, on) in _SWITCHES.items()
            if name in self.source and prompt(**{name: off}) == prompt() and prompt(**{name: on}) not in ("", prompt())
            if not prompt().rstrip().endswith(opening.strip())
        ]
        self.switched_off = bool(switches) and not thinking
        if thinking:
            self.variables |= {"enable_thinking": True, **(switches[0] if switches else {})}
        prompted, lead = prompt().rstrip().endswith(opening.strip()), self._reply(self.answer).partition(_SAID)[0]
        before, shown, after = self._reply(self.answer | {KEY: _THOUGHT}).partition(_THOUGHT)
        self.thinks = not self.switched_off and (thinking or prompted or bool(shown))
        lead = lead if self._special.search(lead) and closing.strip() not in lead else ""
        if shown:
            opening, closing = opening if prompted else before, after.partition(_SAID)[0].removesuffix(lead)
        self.marks = Marks(opening * self.thinks, closing * self.thinks, prompted and self.thinks, lead.strip())
        written = f"{OPEN} {_THOUGHT} {CLOSE} {_SAID}"
        text = self._render([self.question, self.message("assistant", written)])
        self.keeps_written_thoughts = text.startswith(prompt()) and written in text and text.count(CLOSE) == 1

    def _call(self, count: int = 1, text: str = "") -> Message:
        arguments = json.dumps({"x": "y"}) if self.quotes_arguments else {"x": "y"}
        calls = [
            {"type": "function", "id": f"call0000{n}", "function": {"name": f"f_{n}", "arguments": arguments}}
            for n in range(1, count + 1)
        ]
        return {**self.message("assistant", text), **({} if text else {"content": ""}), "tool_calls": calls}

    def _result(self) -> Message:
        result = {"role": "tool", "content": _OTHER} if self.takes_text else self.message("tool", _OTHER)
        return result | {"tool_call_id": "call00001"}

    def _find_tools(self) -> None:
        self.lists_tools = self._render([self.question], True, _TOOLS) != self._render([self.question], True)
        self.quotes_arguments = False
        self.quotes_arguments = "f_1" not in self._reply(self._call())  # DeepSeek V3 takes them as JSON text
        self.shows_calls = "f_1" in self._reply(self._call())
        self.shows_results = self.shows_calls and _OTHER in self._render(
            [self.question, self._call(), self._result()], True
        )
        lead = self._reply(self.answer, self._call(), self._result()).partition(_SAID)[0] * self.shows_results
        if self._special.match(lead) and not self.marks.lead and CLOSE not in lead:  # a header that its prompt lacks
            self.marks = replace(self.marks, lead=lead.strip())
        self.drops_parallel_calls = self.shows_calls and "f_2" not in self._reply(self._call(2))
        self.drops_text_of_calls = self.shows_calls and _SAID not in self._reply(self._call(text=_SAID))

    def _find_end_tokens(self) -> None:
        """The special token after an answer, that after a call, and the end of text."""
        try:
            text = apply(self.tokenizer, self.source, [self.question, self.answer], None, False, **self.variables)
        except RecordError as error:
            raise UserError(f"chat.template: {error}") from None
        after = text.rpartition(_SAID)[2]
        ends = [token for token in self._special.findall(after) if token not in self.marks.closing]
        if ends and self._special.search(trail := after.partition(ends[0])[0]):
            self.marks = replace(self.marks, trail=trail.strip())
        self.closes = bool(ends)
        ends = [*ends[:1], *filter(None, [self.tokenizer.eos_token])]
        if _SAID not in text or not ends:
            raise UserError("chat.template: it must show the assistant's text, and the model needs an end token")
        called = self._reply(self._call(1 if self.drops_parallel_calls else 2)).rstrip() if self.shows_calls else ""
        inside = self._special.findall(called)
        if self.closes and inside and called.endswith(inside[-1]) and not set(inside) & set(ends):
            ends.append(inside[-1])
        self.end_tokens = list(dict.fromkeys(ends))
        marks = self._special.findall(self.marks.opening + self.marks.closing + self.marks.lead)
        self.answer_tokens = frozenset({*inside, *marks} - set(ends))  # which a prediction cannot do without

    def _shows(self, role: str, later: bool) -> bool:
        """Templates drop, or refuse, a turn whose role they do not know or do not expect there."""
        turn = self._result() if role == "tool" else self.message(role, _OTHER)
        if not later:
            return _OTHER in self._render([turn, self.question, self.answer])
        first = [self.message(role, _THOUGHT)] * (role == "system" and self.shows(role, False))
        text = self._render([*first, self.question, self.answer, turn, *[self.question] * (role != "tool")], True)
        return _OTHER in text and (_THOUGHT in text or not first)

    def _exchanges(self) -> Iterator[tuple[list[Message], Message]]:
        for thought in [{}, {KEY: _THOUGHT}][: 1 + self.thinks]:
            histories = [[], [self.message("system", _OTHER)], [self.question, self.answer | thought]]
            histories = [[*history, self.question] for history in histories]
            answers = [self.answer, *[self._call()] * self.shows_calls]
            if self.shows_results:
                calls = [self._call() | thought, self._call(text=_SAID)]
                histories += [[self.question, call, self._result()] for call in calls]
            yield from ((history, answer | thought) for history in histories for answer in answers)

    def _follows(self, history: list[Message], answer: Message) -> bool:
        """Whether the answer, with its thought, is rendered after the very prompt that asks for it."""
        asked, text = self._render(history, True), self._render([*history, answer])
        if not (asked and text):
            return True
        wanted = answer.get(KEY) or self.marks.closing.strip() * asked.rstrip().endswith(self.marks.opening.strip())
        return text.startswith(asked) and wanted in text[len(asked) :]
