"""The formats that say more of a prompt, or less, than its one answer: a pair, a labelled answer, a bare prompt."""

import copy
import itertools
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from raytune_vlm.data.fields import Fields, as_list, as_text
from raytune_vlm.data.unread import is_blank
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.tasks import feedback
from raytune_vlm.tasks.chat import columns
from raytune_vlm.tasks.chat.answers import read_answers, whole
from raytune_vlm.tasks.chat.exchanges import as_turns, conversation_of, history_of
from raytune_vlm.tasks.chat.turns import read_turns

PROMPT = ("prompt", "query", "question", "instruction", "problem", "input")
TURNS = ("messages", "conversations", "conversation")
CHOSEN = ("chosen", "chosen_messages", "chosen_response")
COMPLETION = ("completion", "response", "output")
_ANSWER = ("answer", "answers", "ground_truth", "solution")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_PRINTED_TURNS = re.compile(r"""\s*(\[\s*)?\{\s*['"](role|from|content|value)['"]""")
_GRADE = re.compile(r"(?=.*(chosen|rejected)).*(score|rating|reward|rank|model|source)")  # as in `score_chosen`
_COMMON_WORDS = "have no prompt, so the words that both texts begin with are taken as one"


class Given(NamedTuple):
    """What a record's prompt field holds."""

    prompt: list[Turn]
    answer: list[Turn]  # with which a list of `messages` may end
    is_text: bool = False


def _said(role: str, text: str) -> Turn:
    return Turn(role, [Text(text)])


def _content(turns: Sequence[Turn]) -> list[tuple[Any, ...]]:
    return [(turn.role, turn.parts, turn.calls, turn.extras) for turn in turns]


def _after_question(turns: Sequence[Turn]) -> int:
    return max((at for at, turn in enumerate(turns, 1) if turn.role == "user"), default=len(turns))


def _transcript(text: str) -> list[Turn] | None:
    """As in Anthropic's hh-rlhf, where a speaker may go on in a second turn."""
    before, *rest = _SPEAKER.split(text)
    if before or rest[:1] != ["Human"] or "Assistant" not in rest[::2]:
        return None
    speeches = itertools.groupby(zip(rest[::2], rest[1::2], strict=True), lambda pair: pair[0])
    joined = ((speaker, "\n\n".join(text.strip() for _, text in run).strip()) for speaker, run in speeches)
    return [_said("user" if speaker == "Human" else "assistant", text) for speaker, text in joined]


def _turns(value: Any, fields: Fields) -> list[Turn] | None:
    """Of a turn or a list of them, either in a table's cell, or a transcript. None for anything else."""
    if isinstance(value, str) and (printed := _PRINTED_TURNS.match(value)):
        parsed = as_list(text := value.strip() if printed[1] else f"[{value.strip()}]")
        if parsed == [text] and re.search(r"""['"](role|from)['"]\s*:""", text):
            raise RecordError(f"its turns are not valid JSON: {value!r:.60}")
        return as_turns(parsed, fields)
    return _transcript(as_text(value)) if isinstance(value, str) else as_turns(value, fields)


def _given(fields: Fields) -> Given:
    named = fields.source.prompt or ("prompt" in fields.renamed and "messages" not in fields.renamed)
    if not named and not is_blank(fields.values.get(fields.name(*TURNS))):
        turns = read_turns(fields.get(*TURNS), fields.source)
        end = _after_question(turns) if turns[-1].role == "assistant" else len(turns)
        return Given(turns[:end], turns[end:])
    value = columns.render(fields.source.prompt, fields) if fields.source.prompt else fields.get(*PROMPT)
    if is_blank(value):
        return Given([], [])
    if found := _turns(value, fields):
        is_open = _content(found[-1:]) == _content([_said("assistant", "")])  # a transcript's closing "Assistant:"
        return Given([*history_of(fields), *found[: len(found) - is_open]], [])
    is_alpaca = not fields.source.prompt and (fields.name(*PROMPT) == "instruction" or "input" in fields.renamed)
    texts = as_text(value), as_text(fields.get("input")) if is_alpaca else ""
    return Given([*history_of(fields), _said("user", "\n\n".join(filter(str.strip, texts)))], [], True)


def _require_prompt(prompt: Sequence[Turn], fields: Fields) -> None:
    if not prompt and (name := fields.name(*PROMPT) or fields.name(*TURNS)):
        raise RecordError(f"its '{name}' is empty")
    if not prompt:
        raise RecordError(f"it has no 'prompt' or 'messages' to answer; its fields: {', '.join(fields.values)}"[:300])


def _reply(fields: Fields, *names: str) -> list[Turn]:
    """An answer, or a whole conversation. TRL's texts begin with the space that would follow their prompt."""
    if not as_text(value := fields.need(*names)).strip():
        raise RecordError(f"its '{fields.name(*names)}' is empty")
    text = re.sub(r"\A (?=\S)", "", whole(value, fields.source.answer_lists))
    return _turns(value, fields) or [_said("assistant", text)]


def _after(prompt: list[Turn], reply: list[Turn]) -> list[Turn]:
    """The whole conversation. A reply may repeat its prompt, of which the record may then give only one question."""
    if not prompt or reply[0].role not in ("user", "system"):
        return [*prompt, *reply]
    if _content(reply[: len(prompt)]) == _content(prompt):
        return reply
    if prompt[-1].role != "user":
        return [*prompt, *reply]
    texts = [part.text.strip() for turn in reply for part in turn.parts if isinstance(part, Text)]
    if not all(isinstance(part, Text) and part.text.strip() in texts for turn in prompt for part in turn.parts):
        raise RecordError("an answer of it is a conversation that does not hold its prompt")
    return reply


def _side(turns: Sequence[Turn], start: int, fields: Fields, given: Given) -> Conversation:
    """Only what follows the first `start` turns is trained."""
    own = [replace(turn, parts=list(turn.parts), trained=turn.trained and at >= start) for at, turn in enumerate(turns)]
    return conversation_of(own, fields, given.is_text and not fields.expects_images)


def _own_answer(fields: Fields, given: Given, *spellings: Sequence[str]) -> list[Turn]:
    """From the first of these fields that is filled, or else from the end of the record's turns."""
    names = next((names for names in spellings if not is_blank(fields.values.get(fields.name(*names)))), None)
    if names is None:
        is_missing = fields.labelled and not given.answer
        if is_missing and not fields.has(*spellings[0]) and (name := fields.name(*TURNS)):
            raise RecordError(f"it has no '{spellings[0][0]}', and its '{name}' does not end with the assistant's turn")
        return _reply(fields, *spellings[0]) if is_missing else given.answer
    reply = _reply(fields, *names)
    if given.answer and _content(reply[-len(given.answer) :]) != _content(given.answer):
        raise RecordError(f"its '{fields.name(*TURNS)}' ends with an answer that is not its '{fields.name(*names)}'")
    return reply


def _common_words(fields: Fields) -> tuple[list[Turn], list[Turn], list[Turn]]:
    """The prompt and the two answers of texts that each begin with the prompt. Both keep a word at least."""
    texts = [as_text(fields.get(*names)).strip() for names in (CHOSEN, feedback.REJECTED)]
    common = os.path.commonprefix(texts)
    end = max((gap.start() for gap in re.finditer(r"\s+", common)), default=0)
    if not end and not common.isascii():  # a script without spaces
        end = min(len(common), min(map(len, texts)) - 1)
    prompt = [_said("user", common[:end])] if end else []
    return prompt, [_said("assistant", texts[0][end:].lstrip())], [_said("assistant", texts[1][end:].lstrip())]


def _with_rejected_media(fields: Fields) -> Fields | None:
    """The record as its rejected side reads it, where that has images or clips of its own."""
    spellings = {kind: (f"rejected_{kind}s", f"rejected_{kind}") for kind in ("image", "video")}
    own = {kind: fields.name(*names) for kind, names in spellings.items() if not is_blank(fields.get(*names))}
    other = copy.copy(fields)
    other.renamed = fields.renamed | own
    return other if own else None


def _parting(chosen: list[Turn], rejected: list[Turn]) -> int:
    """How many turns two whole conversations have in common before their answers."""
    pairs = zip(_content(chosen[:-1]), _content(rejected[:-1]), strict=False)
    count = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    if any(side[count].role != "assistant" for side in (chosen, rejected)):
        raise RecordError(f"the prompts of its chosen and rejected answers differ, in turn {count + 1}")
    return count


def read_preference(fields: Fields) -> list[Conversation]:
    for name in filter(_GRADE.match, fields.values):
        fields.metadata(name)
    given, other = _given(fields), _with_rejected_media(fields)
    if is_blank(fields.get(*feedback.REJECTED)) and not fields.labelled:
        return _labelled(fields, given, _own_answer(fields, given, CHOSEN, COMPLETION))
    if not (other or fields.has(*feedback.REJECTED)):
        raise RecordError(feedback.lacking("rejected", fields))
    prompt, chosen = given.prompt, _own_answer(fields, given, CHOSEN, COMPLETION)
    rejected = chosen if other and is_blank(fields.get(*feedback.REJECTED)) else _reply(fields, *feedback.REJECTED)
    are_answers = all(side[0].role == "assistant" for side in (chosen or rejected, rejected))
    has_prompt = prompt or fields.has(*PROMPT) or "prompt" in fields.renamed  # an empty one is a fault
    is_implicit = not has_prompt and are_answers and isinstance(fields.get(*CHOSEN), str)
    if is_implicit:
        prompt, chosen, rejected = _common_words(fields)
        given = given._replace(is_text=True)
    if are_answers:
        _require_prompt(prompt, fields)
    chosen, rejected = _after(prompt, chosen), _after(prompt, rejected)
    start = len(prompt) if are_answers or not chosen[1:] else _parting(chosen, rejected)
    first, second = _side(chosen, start, fields, given), _side(rejected, start, other or fields, given)
    return [replace(first, rejected=second if fields.labelled else None, notes=[_COMMON_WORDS] * is_implicit)]


def _labelled(fields: Fields, given: Given, reply: list[Turn], **more: Any) -> list[Conversation]:
    is_answer = not reply or reply[0].role == "assistant"
    if is_answer:
        _require_prompt(given.prompt, fields)
    turns = _after(given.prompt, reply) if reply else given.prompt
    return [replace(_side(turns, len(given.prompt) if is_answer else _after_question(turns), fields, given), **more)]


def read_unpaired(fields: Fields) -> list[Conversation]:
    desirable, given = feedback.verdict(fields), _given(fields)
    reply = _own_answer(fields, given, (*COMPLETION, "answer"))
    return _labelled(fields, given, reply, desirable=desirable if reply else None)


def _ground_truth(fields: Fields) -> list[str]:
    """verl keeps it in `reward_model`, which a table's cell holds as JSON."""
    holder = copy.copy(fields)
    if is_blank(fields.get(*_ANSWER)) and not is_blank(model := fields.get("reward_model")):
        with suppress(ValueError):
            model = json.loads(model) if isinstance(model, str) else model
        (holder := Fields(as_list(f"[{model}]")[0] if isinstance(model, str) else model)).metadata()
        holder.source = fields.source
    holder.labelled = False
    return read_answers(holder, *_ANSWER)


def read_prompt(fields: Fields) -> list[Conversation]:
    """A record may lack its answer, even in training."""
    fields.metadata("data_source", "ability", "extra_info", "reward_model", *_ANSWER)
    given, template = _given(fields), fields.source.answer
    if not template:
        answers = _ground_truth(fields)
    else:
        is_known = all(map(fields.has, columns.variables(template)))
        answers = list(filter(str.strip, [columns.render(template, fields)])) if is_known else []
    notes = ["end with an answer, which is left out for their ground truth"] * bool(answers and given.answer)
    reply = [_said("assistant", answer) for answer in answers[:1]] or given.answer
    return _labelled(fields, given, reply, also_right=answers[1:], notes=notes)
