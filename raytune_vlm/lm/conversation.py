"""The one shape that every chat format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raytune_vlm.data.fields import Fields, as_list, as_text

__all__ = ["Conversation", "Fields", "Image", "Text", "Turn", "Video", "as_list", "as_text"]  # what a format needs


@dataclass(frozen=True)
class Text:
    text: str
    body: bool = False  # a long text whose end is the first thing to go when the sample is too long
    trained: bool = False  # in a turn that is not the assistant's: learn this text too
    weight: float = 1.0  # in the assistant's: multiplies this text's loss, and 0 leaves it unlearned


@dataclass(frozen=True)
class Image:
    reference: Any  # whatever ImageReader.load takes


@dataclass(frozen=True)
class Video:
    reference: Any  # a file, or a list of frames


Part = Text | Image | Video


@dataclass
class Turn:
    role: str
    parts: list[Any]  # of Part
    calls: list[dict[str, Any]] = field(default_factory=list)  # tool calls in OpenAI's shape, arguments parsed
    trained: bool = True  # only ever matters for the assistant
    extras: dict[str, Any] = field(default_factory=dict)  # more that a template may read, such as `tool_call_id`
    weight: float = 1.0  # multiplies the loss of a trained turn

    def message(self) -> dict[str, Any]:
        """In transformers' shape: its content is one text, unless it shows something."""
        parts = [
            {"type": "text", "text": part.text} if isinstance(part, Text) else {"type": type(part).__name__.lower()}
            for part in self.parts
        ]
        content = "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
        return {"role": self.role, "content": content, **({"tool_calls": self.calls} if self.calls else {})}


@dataclass
class Conversation:
    turns: list[Turn]
    tools: list[Any] = field(default_factory=list)
    also_right: Sequence[str] = ()  # other correct forms of the last answer
    notes: Sequence[str] = ()  # counted in the summary, each as in "3 sample(s) ..."
    rejected: "Conversation | None" = None  # of a pair: the same prompt, with the answer that is not preferred
    desirable: bool | None = None  # where the answer is labelled good or bad

    def sides(self) -> list["Conversation"]:
        return [self, self.rejected] if self.rejected else [self]

    def prompt_turns(self) -> int:
        """How many turns come before the first answer that is trained."""
        answers = (at for at, turn in enumerate(self.turns) if turn.role == "assistant" and turn.trained)
        return next(answers, len(self.turns))

    def opening(self) -> str:
        """The first question's text, as a key. Stored rows are grouped and split by this spelling, so it is fixed."""
        if (first := next((turn for turn in self.turns if turn.role == "user"), None)) is None:
            return ""
        texts = (f"Text(text={part.text!r}, body={part.body})" for part in first.parts if isinstance(part, Text))
        return f"[{', '.join(texts)}]"
