"""Words a screen or a move as a conversation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raytune_vlm.lm.conversation import Conversation, Image, Text, Turn
from raytune_vlm.tasks.gui.geometry import Frame, centre
from raytune_vlm.tasks.gui.records import Action, Element

_IMAGE = Image(None)


@dataclass(frozen=True)
class Asking:
    """How a screenshot's elements are asked about."""

    task: str
    instruction: str
    image_position: str


def exchange(element: Element, task: str, frame: Frame) -> tuple[str, str | None]:
    """The query and its answer."""
    if element.box is None:
        return element.instruction, None
    place = str(frame.write(element.box if "bbox" in task else element.point or centre(element.box)))
    return (element.instruction, place) if task.startswith("text") else (place, element.instruction)


def grounding(elements: Sequence[Element], asking: Asking, frame: Frame) -> Conversation:
    """Only the first turn holds the instruction and the screenshot."""
    turns: list[Turn] = []
    for element in elements:
        query, answer = exchange(element, asking.task, frame)
        parts: list[Text | Image] = [Text(query)]
        if not turns:
            apart = "\n" if asking.instruction and asking.image_position != "middle" else ""
            parts = [Text(asking.instruction + apart), *parts]
            parts.insert(("first", "middle", "last").index(asking.image_position), _IMAGE)
        turns += [Turn("user", parts), *([Turn("assistant", [Text(answer)])] if answer else [])]
    return Conversation(turns)


def rejected_text(element: Element, task: str, frame: Frame) -> str:
    return (
        str(frame.write(element.rejected if "bbox" in task else centre(element.rejected))) if element.rejected else ""
    )


def with_feedback(conversation: Conversation, rejected: str, desirable: bool | None) -> Conversation:
    """Of a conversation with one question. `rejected` is its only answer, if it has no other."""
    if not rejected:
        return replace(conversation, desirable=desirable) if conversation.turns[1:] else conversation
    worse = Conversation([conversation.turns[0], Turn("assistant", [Text(rejected)])])
    return replace(conversation, rejected=worse) if conversation.turns[1:] else replace(worse, desirable=False)


def action_text(actions: Sequence[Action], frame: Frame) -> str:
    def written(action: Action) -> str:
        numbers = frame.write(action.position or [])
        position = [numbers[:2], numbers[2:]] if len(numbers) == 4 else numbers or None
        return repr({"action": action.name, "value": action.value, "position": position})

    return ", ".join(map(written, actions))


def navigation(opening: str, earlier: Sequence[str], answer: str, mode: str, supervised: bool) -> Conversation:
    """One user turn: the opening, the earlier steps' actions and screenshots as `mode` orders them, and this one."""
    kinds: dict[str, list[Text | Image]] = {
        "t": [Text(f"{text}\n", trained=supervised) for text in earlier],
        "v": [_IMAGE] * len(earlier),
    }
    if mode in ("vtvt", "tvtv"):
        history = [part for pair in zip(kinds[mode[0]], kinds[mode[1]], strict=True) for part in pair]
    else:
        history = [part for kind in dict.fromkeys(mode) for part in kinds[kind]]
    turns = [Turn("user", [Text(opening), *history, _IMAGE])]
    return Conversation([*turns, Turn("assistant", [Text(answer)])] if answer else turns)
