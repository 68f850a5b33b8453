"""Renders a conversation with a chat template and finds the assistant's turns in the result."""

import functools
import itertools
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import jinja2

from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.lm.conversation import Conversation, Image, Text, Turn, Video

VICUNA = (
    "{{ bos_token or '' }}"
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% else %}"
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions.{% endif %}{{ ' ' }}"
    "{% for message in messages if message.role != 'system' %}"
    "{% if message.role == 'assistant' %}ASSISTANT: {{ message.content }}{{ eos_token }}"
    "{% else %}USER: {{ message.content }}{{ ' ' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # reserved by Unicode for a program's own use
VIDEO = _NONCHARACTERS.pop()  # marks a clip's place in the rendered text
Span = tuple[int, int, float]  # characters, and the weight of their loss

_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")


@dataclass
class Rendered:
    text: str  # with special tokens in users' text still disguised
    spans: list[Span]  # a later one takes the place of what it overlaps
    prompt_end: int  # where the last answer begins
    target: str
    notes: Sequence[str] = ()

    def spelled_out(self, mark: str, spellings: Sequence[str]) -> "Rendered":
        """With each of these marks replaced by its text."""
        first, *rest = self.text.split(mark)

        def moved(at: int) -> int:
            return at + sum(len(spelling) - len(mark) for spelling in spellings[: self.text.count(mark, 0, at)])

        text = first + "".join(spelling + piece for spelling, piece in zip(spellings, rest, strict=True))
        spans = [(moved(start), moved(stop), weight) for start, stop, weight in self.spans]
        return replace(self, text=text, spans=spans, prompt_end=moved(self.prompt_end))


class Template:
    def __init__(
        self, processor: Any, override: str | None, close_turns: bool = False, kept: Sequence[str] = ()
    ) -> None:
        """With `close_turns`, each answer gets the end of text where the template gives it no end token, as LLaVA's."""
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.image_token: str | None = getattr(processor, "image_token", None)
        source = VICUNA if override == "vicuna" else override or processor.chat_template or self.tokenizer.chat_template
        if not source:
            raise UserError("the model has no chat template; set chat.template to `vicuna` or to a Jinja file")
        self.source: str = source["default"] if isinstance(source, dict) else source
        # Printing today's date would change the data, and so a run's identity, every day.
        self._undated = _TODAY.sub(lambda call: repr(date(2025, 1, 1).strftime(call[2])), self.source)
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        specials = sorted({*added, *self.tokenizer.all_special_tokens, *filter(None, [self.image_token])}, key=len)
        self.special = re.compile("|".join(map(re.escape, reversed(specials))))
        self._disguise = dict(zip(sorted({token[0] for token in specials}), _NONCHARACTERS, strict=False))
        self._reveal = str.maketrans({stand_in: first for first, stand_in in self._disguise.items()})
        self._takes_parts = bool(self.image_token) and self._renders_parts()
        self._moves_images = self._takes_parts and self._puts_images_first()
        self._closing, self.kept = "", frozenset(kept)
        self._shows = functools.cache(self._shows_role)
        self.end_tokens, closes = self._find_end_tokens()
        self._closing = self.end_tokens[0] if close_turns and not closes else ""
        ends = [*self.end_tokens, *(self._earlier_end() if closes else ())]
        self._end = re.compile("|".join(map(re.escape, ends)))
        for token in self.kept - (set(specials) - {*ends, self.image_token}):
            raise UserError(f"special_tokens: '{token}' is not one of the model's, or marks an image or a turn's end")

    def reveal(self, text: str) -> str:
        return text.translate(self._reveal)

    def _renders_parts(self) -> bool:
        try:
            text = self._apply([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}])
        except RecordError:
            return False
        return str(self.image_token) in text

    def _puts_images_first(self) -> bool:
        text = self._apply([{"role": "user", "content": [{"type": "text", "text": "§"}, {"type": "image"}]}])
        return text.find(str(self.image_token)) < text.find("§")

    def _shows_role(self, role: str) -> bool:
        """Templates drop, or refuse, a turn whose role they do not know."""
        turns = [Turn(role, [Text("§")]), Turn("user", [Text("?")]), Turn("assistant", [Text("!")])]
        try:
            return "§" in self._apply([self._message(turn) for turn in turns])
        except RecordError:
            return False

    def _find_end_tokens(self) -> tuple[list[str], bool]:
        """The special token that the template puts after an answer, and the end of text; and whether it puts one."""
        try:
            text = self._apply(
                [self._message(Turn("user", [Text("?")])), self._message(Turn("assistant", [Text("§")]))]
            )
        except RecordError as error:
            raise UserError(f"chat.template: {error}") from None
        found = self.special.search(text.rpartition("§")[2])
        tokens = list(dict.fromkeys(filter(None, [found and found[0], self.tokenizer.eos_token])))
        if "§" not in text or not tokens:
            raise UserError("chat.template: it must show the assistant's text, and the model needs an end token")
        return tokens, bool(found)

    def _earlier_end(self) -> list[str]:
        """The token after an answer that is not the last, where the template uses another."""
        turns = [Turn(role, [Text(text)]) for role, text in zip(["user", "assistant"] * 2, "?§¶!", strict=True)]
        with suppress(RecordError):
            return self.special.findall(
                self._apply(list(map(self._message, turns))).partition("§")[2].partition("¶")[0]
            )[:1]
        return []

    def _apply(self, messages: list[Any], tools: Sequence[Any] = (), prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                list(tools) or None,
                chat_template=self._undated,
                add_generation_prompt=prompt,
                tokenize=False,
                enable_thinking=False,  # or an empty thought would be trained on and scored
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RecordError(f"the chat template refuses it: {error}") from None

    def _hide(self, value: Any) -> Any:
        """Swap the first character of each special token's spelling, so that it is tokenised as ordinary text."""
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide(item) for item in value]
        if not isinstance(value, str):
            return value
        return self.special.sub(lambda m: m[0] if m[0] in self.kept else self._disguise[m[0][0]] + m[0][1:], value)

    def _message(self, turn: Turn) -> dict[str, Any]:
        """A template that knows nothing of tools gets calls as JSON text, and their results as user turns."""
        native = "tool_calls" in self.source
        parts = [Text(VIDEO) if isinstance(part, Video) else part for part in turn.parts]
        if turn.calls and not native:
            spoke = any(isinstance(part, Text) and part.text for part in parts)
            parts.append(
                Text("\n" * spoke + "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in turn.calls))
            )
        merged: list[str | None] = []  # None is an image; texts are joined first, lest a spelling span two
        for part in parts:
            if isinstance(part, Text) and merged and merged[-1] is not None:
                merged[-1] += part.text
            else:
                merged.append(None if isinstance(part, Image) else part.text)
        merged = self._hide(merged) or [""]
        if turn.role == "assistant":
            merged[-1] = f"{merged[-1]}{self._closing}"
        if self._moves_images and any(before and after is None for before, after in itertools.pairwise(merged)):
            merged = ["".join(f"{self.image_token}\n" if text is None else text for text in merged)]
        content: Any = "".join(str(self.image_token) if text is None else text for text in merged)
        if self._takes_parts:
            content = [{"type": "image"} if text is None else {"type": "text", "text": text} for text in merged]
        message = {"role": "user" if turn.role == "tool" and not native else self._hide(turn.role), "content": content}
        if turn.calls and native:
            message["tool_calls"] = self._hide(turn.calls)
        return message | self._hide(turn.extras)

    def _trained_texts(self, turns: Sequence[Turn], text: str) -> list[Span]:
        """Where the prompt's own texts that are to be learned stand. Each is looked for after the one before it."""
        parts = [part for turn in turns for part in turn.parts if isinstance(part, Text)]
        spans, after = [], 0
        for part in parts if any(part.trained for part in parts) else ():
            if (start := text.find(wanted := self._hide(part.text.strip()), after)) < 0:
                raise RecordError("the chat template rewrites its text, so what is to be learned cannot be found")
            after = start + len(wanted)
            spans += [(start, after, 1.0)] * part.trained
        return spans

    def _weighted_texts(self, turn: Turn, text: str, after: int, stop: int) -> list[Span]:
        """Where an answer's parts with weights of their own stand, each with the white space before it."""
        spans = []
        for part in turn.parts if any(part.weight != 1 for part in turn.parts) else ():
            if (start := text.find(wanted := self._hide(part.text.strip()), after, stop)) < 0:
                raise RecordError("the chat template rewrites an answer, so the parts with a weight cannot be found")
            start, after = max(len(text[:start].rstrip()), after), start + len(wanted)
            spans.append((start, after, turn.weight * part.weight))
        return spans

    def _notes(self, turns: Sequence[Turn], text: str) -> list[str]:
        thoughts = (self._hide(turn.extras.get("reasoning_content", "").strip()) for turn in turns)
        answers = (part.text for turn in turns if turn.role == "assistant" and turn.trained for part in turn.parts)
        notes = {
            "have reasoning that the chat template does not show, so it is not trained": any(
                thought not in text for thought in thoughts
            ),
            "spell a special token in an answer, which is trained as text; see `special_tokens`": any(
                self._hide(answer) != answer for answer in answers
            ),
        }
        return [note for note, applies in notes.items() if applies]

    def render(self, conversation: Conversation) -> Rendered:
        """A conversation that does not end with an answer is rendered as a prompt for one."""
        turns, tools = list(conversation.turns), conversation.tools
        if tools and "tools" not in self.source:
            listed = "You can call these tools:\n" + json.dumps(tools, ensure_ascii=False)
            said = [*turns.pop(0).parts, Text("\n\n")] if turns[0].role == "system" else []
            turns, tools = [Turn("system", [*said, Text(listed)]), *turns], []
        if turns[0].role == "system" and turns[1:] and turns[1].role == "user" and not self._shows("system"):
            turns[:2] = [Turn("user", [*turns[0].parts, Text("\n\n"), *turns[1].parts])]
        for role in {turn.role for turn in turns} - {"system", "user", "assistant", "tool"}:
            if not self._shows(role):
                raise RecordError(f"the chat template has no place for the role '{role}'")
        messages, tools = [self._message(turn) for turn in turns], self._hide(tools)
        if turns[-1].role != "assistant":
            text = self._apply(messages, tools, prompt=True)
            return Rendered(text, [], len(text), "")
        text, spans, parts = self._apply(messages, tools), [], []
        for at, turn in enumerate(turns):
            if turn.role != "assistant" or not turn.trained:
                continue
            if at == 0:
                raise RecordError("it begins with the assistant's turn")
            asked = self._apply(messages[:at], tools, prompt=True)
            start = len(os.path.commonprefix([asked, text]))
            if start < len(self._apply(messages[:at], tools).rstrip().removesuffix(self.end_tokens[-1])):
                why = "; it has two answers in a row, so join them" * (turns[at - 1].role == "assistant")
                raise RecordError(f"the chat template rewrites earlier turns, so its answers cannot be found{why}")
            answered = text if at == len(turns) - 1 else self._apply(messages[: at + 1], tools)
            end = self._end.search(text, start, len(answered) if text.startswith(answered) else len(text))
            if end is None and at == len(turns) - 1:  # without an end token a model never learns to stop
                text += self.end_tokens[0]
                end = self._end.search(text, start)
            spans.append((start, end.end() if end else len(answered), turn.weight))
            parts += self._weighted_texts(turn, text, *spans[-1][:2])
        start, stop, _ = spans[-1]
        target = self.reveal(self._end.sub("", text[start:stop])).strip()
        return Rendered(text, spans + parts + self._trained_texts(turns, text), start, target, self._notes(turns, text))
