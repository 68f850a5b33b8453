"""Takes text out of a conversation's prompts: bodies first, and then always the longest text."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from raytune_vlm.lm.conversation import Conversation, Text

_KEEP_CHARACTERS = 64  # of a text that is not a body
_MERGES = 4  # by so many tokens, a cut may save more inside a template than it does in the text alone


def _cut(part: Text, starts: Sequence[int], excess: int) -> str:
    """`starts` are those of its tokens."""
    starts, text = [*starts, len(part.text)], part.text
    kept = max(len(starts) - 1 - excess, 0)
    if part.body:
        return text[: min(starts[kept], len(text) - 1)]
    # The instruction is usually at one end and the question at the other.
    head = min(max(starts[kept // 2], _KEEP_CHARACTERS // 2), len(text) - _KEEP_CHARACTERS // 2 - 2)
    tail = min(starts[-1 - (kept - kept // 2)], len(text) - _KEEP_CHARACTERS // 2)
    return text[:head] + " " + text[max(tail, head + 2) :]


def _prompt_texts(conversation: Conversation, before: int) -> list[tuple[int, int, Text]]:
    turns = ((at, turn) for at, turn in enumerate(conversation.turns[:before]) if turn.role != "assistant")
    return [(at, place, part) for at, turn in turns for place, part in enumerate(turn.parts) if isinstance(part, Text)]


def _with_texts(conversation: Conversation, texts: dict[tuple[int, int], str]) -> Conversation:
    turns = [replace(turn, parts=list(turn.parts)) for turn in conversation.turns]
    for (at, place), text in texts.items():
        turns[at].parts[place] = replace(turns[at].parts[place], text=text)
    return replace(conversation, turns=turns)


def shortened(
    conversation: Conversation, before: int, excess: int, starts_of: Callable[[str], Sequence[int]]
) -> Conversation | None:
    """In the turns `before` an answer. It cuts one text, and with it those that would have to go whole after it."""
    if conversation.rejected:  # only in the prompt that its sides have in common, and so alike
        before = min(side.prompt_turns() for side in conversation.sides())
        sides = (replace(side, rejected=None) for side in conversation.sides())
        chosen, rejected = (shortened(side, before, excess, starts_of) for side in sides)
        return chosen and rejected and replace(chosen, rejected=rejected)
    found = _prompt_texts(conversation, before)
    found = [one for one in found if len(one[2].text) > (0 if one[2].body else _KEEP_CHARACTERS + 1)]
    texts: dict[tuple[int, int], str] = {}
    for at, place, part in sorted(found, key=lambda one: (one[2].body, len(one[2].text), *one[:2]), reverse=True):
        if len(starts := starts_of(part.text)) > excess and texts:
            break
        texts[at, place] = text = _cut(part, starts, excess)
        if len(starts) > excess:
            break
        excess -= len(starts) - len(starts_of(text)) + _MERGES
    return _with_texts(conversation, texts) if texts else None


def within(conversation: Conversation, characters: int) -> Conversation:
    """With no more than so many at either end of any prompt's text. What lies between need never be tokenised."""
    texts = {
        (at, place): part.text[:characters] + part.text[-characters:]
        for at, place, part in _prompt_texts(conversation, len(conversation.turns))
        if len(part.text) > 2 * characters
    }
    rejected = conversation.rejected and within(conversation.rejected, characters)
    return replace(_with_texts(conversation, texts), rejected=rejected)


def last_answer_only(conversation: Conversation) -> Conversation:
    """It has the same length, and renders in time that grows only as its turns do."""
    return replace(
        conversation, turns=[*(replace(t, trained=False) for t in conversation.turns[:-1]), conversation.turns[-1]]
    )
