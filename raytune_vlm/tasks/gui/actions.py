"""Holds an action to what its action space says of it."""

import re

from raytune_vlm.tasks.gui.records import Action

POINTING = re.compile(r"(\w+[_ ])?(CLICK|TAP)|HOVER|LONG[_ ]PRESS")
_TYPING = ("TYPE", "INPUT")
_OPTIONAL = re.compile(r"\b(if|unless|not|no|none|optional(ly)?|may|or|as many times)\b")


def fault(action: Action, use: str) -> str | None:
    """`use` is the action's line in the prompt. What that names without a condition is needed."""
    use, count = use.lower(), len(action.position or ())
    needed = " ".join(clause for clause in re.split(r"[,;.] ", use) if not _OPTIONAL.search(clause))
    points = bool(POINTING.fullmatch(action.name))
    if "two positions" in needed and count != 4:
        return f"{action.name} needs a `position` of two points"
    if not count and ("the position" in needed or (points and not action.value)):
        return f"{action.name} has no `position`"
    if count == 4 and (points or re.search(r"\b(at|to) the position\b", use)) and "two positions" not in use:
        return f"{action.name} takes one point, and its `position` has four numbers; for a box, give its centre"
    if not action.value and ("the value" in needed or action.name in _TYPING):
        return f"{action.name} has no `value`"
    return None
