"""A model's reasoning before its answer: how it is marked in data, in a template and in a prediction."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from raytune_vlm.lm.conversation import Text, Turn

OPEN, CLOSE = "<think>", "</think>"  # in data, targets and predictions, whatever the model's own marks are
KEY = "reasoning_content"
MARKS = {f"{OPEN}\n": f"\n{CLOSE}\n\n", "<|channel>thought\n": "\n<channel|>"}  # for a template that writes none itself


@dataclass(frozen=True)
class Marks:
    """How a model writes a thought."""

    opening: str
    closing: str
    prompted: bool = False  # the prompt ends with the opening
    lead: str = ""  # stands before an answer's text, as gpt-oss's final channel does
    trail: str = ""  # and after it, before the end token

    def readable(self, written: str, cut_off: bool = False) -> str:
        """What the model wrote, with `<think>` marks around its thought, and without them around an empty one."""
        opening, closing, text = self.opening.strip(), self.closing.strip(), written.strip()
        text = text.removesuffix(self.trail)
        opened = bool(opening) and text.startswith(opening)
        thought, closed, answer = text.removeprefix(opening).partition(closing) if closing else (text, "", "")
        if closed and (opened or any(closing == mark.strip() for mark in MARKS.values())):
            answer = answer.strip().removeprefix(self.lead) if self.lead else answer
            return f"{OPEN * opened}{thought}{CLOSE}{answer}" if thought.strip() else answer.strip()
        if closing and (opened or (self.prompted and cut_off)):
            return OPEN + thought
        return text.removeprefix(self.lead).strip()


def after_thought(text: str) -> str:
    """The answer alone. A thought that never ends has none."""
    _, closed, answer = text.partition(CLOSE)
    return answer.strip() if closed else "" if text.lstrip().startswith(OPEN) else text


def without_thoughts(prediction: Mapping[str, Any]) -> dict[str, Any]:
    """A line of predictions.jsonl as it is scored."""
    texts = {key: after_thought(prediction[key]) for key in ("prediction", "target") if prediction.get(key)}
    others = {"also_right": list(map(after_thought, prediction["also_right"]))} if "also_right" in prediction else {}
    return {**prediction, **texts, **others}


def taken_out(turn: Turn) -> Turn:
    """With a thought that is written in its text moved to the field for reasoning."""
    at = next((at for at, part in enumerate(turn.parts) if isinstance(part, Text) and CLOSE in part.text), None)
    if at is None or turn.extras.get(KEY):
        return turn
    end, _, rest = turn.parts[at].text.partition(CLOSE)
    thought = ("".join(part.text for part in turn.parts[:at]) + end).strip().removeprefix(OPEN).strip()
    parts = [replace(turn.parts[at], text=rest), *turn.parts[at + 1 :]]
    while parts[1:] and not parts[0].text.strip():
        parts.pop(0)
    parts[0] = replace(parts[0], text=parts[0].text.lstrip())
    return replace(turn, parts=parts, extras=turn.extras | ({KEY: thought} if thought else {}))
