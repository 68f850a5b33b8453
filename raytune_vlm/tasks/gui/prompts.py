"""Every sentence that a GUI model is prompted with. A recipe can replace each."""

import re
from typing import Self

from pydantic import Field, model_validator

from raytune_vlm.settings import Settings

_LOCATE = [
    "Find the element that I describe on this screenshot.",
    "I will name something on the screen. Say where it is.",
    "Locate the part of the interface that matches my description.",
    "Where on this screen is the element described?",
    "Look at the screenshot and point out the control that I ask for.",
    "Give the place of the described item in this interface.",
    "From my description, work out which element I mean and where it lies.",
    "Show me where to find this on the screen.",
]
_DESCRIBE = [
    "Describe the element at the place that I give on this screenshot.",
    "I will give a place on the screen. Say what is there.",
    "Name the part of the interface found at these coordinates.",
    "What is on this screen at the given place?",
    "Look at the screenshot and tell me which control these coordinates mark.",
    "Give a short description of the item at this place in the interface.",
    "From the coordinates, work out which element I mean and describe it.",
    "Tell me what I would find here on the screen.",
]
_NAVIGATION = """\
You operate a screen to carry out a task. These actions are open to you:
{actions}
Answer with the next action, written as {'action': NAME, 'value': text or None, 'position': [x, y] or None}.{several} \
{units}
Task: {task}
"""
_POINTING = {"CLICK": "click at the position."}
_SELECTING = {"SELECT": "choose the option named by the value in the list at the position."}
_TYPING = {"TYPE": "type the value into the field at the position."}
_ENTERING = {
    "INPUT": "type the value, into the field at the position if one is given.",
    "ANSWER": "reply to the user with the value.",
    "ENTER": "press the Enter key.",
}
ACTION_SPACES = {
    "web": {
        **_POINTING,
        **_ENTERING,
        **_SELECTING,
        "HOVER": "rest the pointer at the position.",
        "SCROLL": "scroll the page as the value says.",
        "SELECT_TEXT": "select the text between two positions, [[x1, y1], [x2, y2]].",
        "COPY": "copy the value.",
    },
    "phone": {
        "TAP": "tap at the position.",
        "SWIPE": "swipe between two positions, [[x1, y1], [x2, y2]].",
        **_ENTERING,
    },
    "mind2web": _POINTING | _TYPING | _SELECTING,
    "miniwob": {**_POINTING, "TYPE": "type the value."},
    "aitw": {
        "CLICK": "tap at the position.",
        "TYPE": "type the value.",
        **{f"SCROLL {way}": f"scroll {way.lower()}." for way in ("UP", "DOWN", "LEFT", "RIGHT")},
        **{f"PRESS {key}": f"press the {key.title()} key." for key in ("BACK", "HOME", "ENTER")},
        "STATUS TASK COMPLETE": "report that the task is done.",
        "STATUS TASK IMPOSSIBLE": "report that the task cannot be done.",
    },
    "desktop": {
        "CLICK": "click at the position; the value names the button if it is not the left one.",
        "DOUBLE_CLICK": "click twice at the position.",
        "MOVE": "move the pointer to the position.",
        "DRAG": "drag from where the pointer is to the position.",
        "DOWN": "hold a mouse button down.",
        "UP": "let a mouse button go.",
        "SCROLL_UP": "scroll up, as many times as the value says.",
        "SCROLL_DOWN": "scroll down, as many times as the value says.",
        "TEXT": "type the value.",
        "PRESS": "press the keys named by the value.",
        "WAIT": "wait for as many seconds as the value says.",
    },
}


class Prompts(Settings):
    locate: list[str] = Field(_LOCATE, min_length=1)
    """Wordings of `text2point` and `text2bbox`. Default: eight."""
    describe: list[str] = Field(_DESCRIBE, min_length=1)
    """Wordings of `point2text` and `bbox2text`. Default: eight."""
    point: str = "A place is a point, [x, y]. {units}"
    """Follows the wording of a task about points."""
    box: str = "A place is a box, [left, top, right, bottom]. {units}"
    """Follows the wording of a task about boxes."""
    relative: str = "Coordinates run from 0 to 1."
    """`{units}` under `relative` coordinates."""
    thousandths: str = "Coordinates run from 0 to 1000."
    """`{units}` under `thousandths`."""
    pixels: str = "Coordinates count pixels."
    """`{units}` under `pixels`."""
    navigation: str = _NAVIGATION
    """The start of a navigation prompt. Default: a role, `{actions}`, the format, `{several}`, `{units}`, `{task}`."""
    several: str = " Separate several actions with commas."
    """`{several}`, which is empty for `mind2web`, `aitw`, `miniwob` and `phone`: their steps are single actions."""
    action_spaces: dict[str, dict[str, str]] = {}
    """Action spaces to add or replace, by name: each action and what it does."""

    @model_validator(mode="after")
    def _shows_the_task(self) -> Self:
        if "{task}" not in self.navigation:
            raise ValueError("navigation must hold {task}")
        return self

    def spaces(self) -> dict[str, dict[str, str]]:
        return ACTION_SPACES | self.action_spaces

    def grounding(self, task: str, wording: int, units: str) -> str:
        wordings = self.locate if task.startswith("text") else self.describe
        form = fill(self.point if "point" in task else self.box, units=getattr(self, units))
        return f"{wordings[wording % len(wordings)]} {form}".strip()

    def opening(self, task: str, space: str, units: str) -> str:
        actions = "\n".join(f"{at}. {name}: {use}" for at, (name, use) in enumerate(self.spaces()[space].items(), 1))
        several = "" if space in ("mind2web", "aitw", "miniwob", "phone") else self.several
        return fill(self.navigation, actions=actions, several=several, units=getattr(self, units), task=task)


def fill(template: str, **values: str) -> str:
    """Only the known names are replaced, and only once, so other braces and users' text stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), template)
