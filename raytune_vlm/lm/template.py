"""Renders a conversation with a chat template: each answer, after the prompt that would ask for it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.lm import saved_template, thoughts
from raytune_vlm.lm.conversation import Conversation, Image, Text, Turn, Video
from raytune_vlm.lm.dialect import Dialect, Message, apply
from raytune_vlm.lm.special_tokens import VIDEO, SpecialTokens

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
Span = tuple[int, int, float]  # characters, and the weight of their loss


@dataclass
class Rendered:
    """A prompt and its answer, up to the answer's end token."""

    text: str  # with special tokens in users' text still disguised
    spans: list[Span]  # a later one takes the place of what it overlaps
    prompt_end: int
    target: str
    notes: Sequence[str] = ()
    turn: int = 0  # how many turns the prompt has
    earlier: Sequence["Rendered"] = ()  # of the last answer: the others that are trained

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
        self,
        processor: Any,
        override: str | None,
        close_turns: bool = False,
        kept: Sequence[str] = (),
        thinking: bool | None = None,
    ) -> None:
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.image_token: str | None = getattr(processor, "image_token", None)
        source = VICUNA if override == "vicuna" else override or processor.chat_template or self.tokenizer.chat_template
        if not source:
            raise UserError("the model has no chat template; set chat.template to `vicuna` or to a Jinja file")
        source, thought = saved_template.original(source["default"] if isinstance(source, dict) else source)
        self.thinking = True if thinking is None and thought else thinking
        self._specials = specials = SpecialTokens(self.tokenizer, self.image_token, kept)
        self.special, self.kept, self.reveal = specials.pattern, specials.kept, specials.reveal
        self.dialect = Dialect(self.tokenizer, source, self.image_token, self.special, bool(self.thinking))
        self.source, self.end_tokens = saved_template.saved(self.dialect, close_turns), self.dialect.end_tokens
        self._end = re.compile("|".join(map(re.escape, self.end_tokens)))
        for token in self.kept - (specials.all - {*self.end_tokens, self.image_token}):
            raise UserError(f"special_tokens: '{token}' is not one of the model's, or marks an image or a turn's end")

    def message(self, turn: Turn) -> Message:
        merged: list[str | None] = []  # None is an image; texts are joined first, lest a spelling span two
        for part in (Text(VIDEO) if isinstance(part, Video) else part for part in turn.parts):
            if isinstance(part, Text) and merged and merged[-1] is not None:
                merged[-1] += part.text
            else:
                merged.append(None if isinstance(part, Image) else part.text)
        content: Any = [{"type": "image"} if text is None else {"type": "text", "text": text} for text in merged]
        if None not in merged and (not self.dialect.takes_parts or turn.role == "tool" or not any(merged)):
            content = merged[0] if merged else ""
        calls = {"tool_calls": turn.calls} if turn.calls else {}
        return self._specials.hide({"role": turn.role, "content": content, **calls, **turn.extras})

    def _with_thought(self, turn: Turn) -> Turn:
        """With its reasoning in the field for it, or in its text where the template passes that on as it is."""
        dialect = self.dialect
        if turn.role != "assistant":
            return turn
        opens = bool(turn.parts) and turn.parts[0].text.startswith(thoughts.OPEN)
        if self.thinking is not None or not dialect.keeps_written_thoughts or (dialect.marks.prompted and not opens):
            return thoughts.taken_out(turn)
        return turn

    def _without_unused_thoughts(self, turns: list[Turn]) -> tuple[list[Turn], list[str]]:
        """And a note, where reasoning that would be trained is left out."""
        if self.thinking is not False and self.dialect.thinks:
            return turns, []
        lost = any(turn.extras.get(thoughts.KEY) for turn in turns if turn.role == "assistant" and turn.trained)
        if lost and self.thinking is None and self.dialect.switched_off:
            raise RecordError(
                "it has reasoning, and the model is prompted not to think; "
                "set `thinking` to true to train on reasoning, or to false to leave it out"
            )
        turns = [replace(one, extras={k: v for k, v in one.extras.items() if k != thoughts.KEY}) for one in turns]
        return turns, ["have reasoning that is left out; `thinking: true` trains on it"] * lost

    def _require_places(self, turns: Sequence[Turn]) -> None:
        """Reject what the template would drop."""
        dialect = self.dialect
        for at, turn in enumerate(turns):
            if turn.calls[1:] and dialect.drops_parallel_calls:
                raise RecordError("the chat template has no place for several tool calls in one turn")
            if turn.role == "tool":
                called = at and (turns[at - 1].calls or turns[at - 1].role == "tool")
                if dialect.shows_results and not called and not dialect.shows("tool", True):
                    raise RecordError("the chat template has no place for a tool's result that follows no call")
            elif turn.role == "system":
                if at and not dialect.shows("system", True):
                    raise RecordError("the chat template has no place for a system message after the first turn")
            elif turn.role not in ("user", "assistant") and not dialect.shows(turn.role, False):
                raise RecordError(f"the chat template has no place for the role '{turn.role}'")

    def _trained_texts(self, turns: Sequence[Turn], text: str) -> list[Span]:
        """Where the prompt's own texts that are to be learned stand. Each is looked for after the one before it."""
        parts = [part for turn in turns for part in turn.parts if isinstance(part, Text)]
        spans, after = [], 0
        for part in parts if any(part.trained for part in parts) else ():
            if (start := text.find(wanted := self._specials.hide(part.text.strip()), after)) < 0:
                raise RecordError("the chat template rewrites its text, so what is to be learned cannot be found")
            after = start + len(wanted)
            spans += [(start, after, 1.0)] * part.trained
        return spans

    def _thought(self, turn: Turn) -> str:
        return self._specials.hide(turn.extras.get(thoughts.KEY, "").strip())

    def _weighted_texts(self, given: Turn, turn: Turn, text: str, after: int) -> list[Span]:
        """Where an answer's parts with weights of their own stand, each with the white space before it."""
        if all(part.weight == 1 for part in given.parts):
            return []
        spans = []
        if thought := self._thought(turn):
            start, closing = after, self.dialect.marks.closing.strip()
            after = text.find(closing, text.find(thought, after) + len(thought)) + len(closing)
            if thoughts.KEY not in given.extras:  # it was written in the first part
                spans.append((start, after, turn.weight * given.parts[0].weight))
        for part in turn.parts:
            if (start := text.find(wanted := self._specials.hide(part.text.strip()), after)) < 0:
                raise RecordError("the chat template rewrites an answer, so the parts with a weight cannot be found")
            start, after = max(len(text[:start].rstrip()), after), start + len(wanted)
            spans.append((start, after, turn.weight * part.weight))
        return spans

    def _notes(self, turns: Sequence[Turn], answers: Sequence[Rendered]) -> list[str]:
        texts = [(part.text, turns[one.turn]) for one in answers for part in turns[one.turn].parts]
        notes = {
            "have reasoning that the chat template does not show as it is": any(
                self._thought(turns[one.turn]) not in one.text[one.prompt_end :] for one in answers
            ),
            "spell a special token in an answer, which is trained as text; see `special_tokens`": any(
                self._specials.hide(text) != text for text, _ in texts
            ),
            "have text beside a tool call, which the chat template leaves out": self.dialect.drops_text_of_calls
            and any(text.strip() and turn.calls for text, turn in texts),
        }
        return [note for note, applies in notes.items() if applies]

    def _answer(self, messages: list[Message], tools: Any, weight: float) -> Rendered:
        """The last of these messages."""
        if not messages[1:]:
            raise RecordError("it begins with the assistant's turn")
        asked = apply(self.tokenizer, self.source, messages[:-1], tools, True)
        text = apply(self.tokenizer, self.source, messages, tools, False)
        if not text.startswith(asked):
            why = "; it has two answers in a row, so join them" * (messages[-2]["role"] == "assistant")
            raise RecordError(f"the chat template does not put an answer after the prompt that it gives for one{why}")
        if not (end := self._end.search(text, len(asked))):
            raise RecordError("the chat template gives an answer no end token")
        target = self.reveal(self.dialect.marks.readable(text[len(asked) : end.start()]))
        return Rendered(text[: end.end()], [(len(asked), end.end(), weight)], len(asked), target, (), len(messages) - 1)

    def render(self, conversation: Conversation) -> Rendered:
        """A conversation that does not end with an answer is rendered as a prompt for one."""
        given, tools = conversation.turns, self._specials.hide(conversation.tools)
        turns, is_prompt = list(map(self._with_thought, given)), given[-1].role != "assistant"
        self._require_places(turns)
        turns, notes = self._without_unused_thoughts([replace(t, trained=False) for t in turns] if is_prompt else turns)
        messages, answers = list(map(self.message, turns)), []
        if is_prompt:
            text = apply(self.tokenizer, self.source, messages, tools, True)
            return Rendered(text, [], len(text), "", turn=len(turns))
        for at, turn in enumerate(turns):
            if turn.role == "assistant" and turn.trained:
                if not turn.calls and not any(part.text.strip() for part in turn.parts):
                    raise RecordError("an assistant turn has reasoning, but no answer")
                answers.append(answer := self._answer(messages[: at + 1], tools, turn.weight))
                answer.spans += self._weighted_texts(given[at], turn, answer.text, answer.prompt_end)
        if not answers:
            raise RecordError("it has no assistant turn to learn from")
        *earlier, last = answers
        last.spans += self._trained_texts(turns, last.text)
        return replace(last, notes=notes + self._notes(turns, answers), earlier=earlier)
