"""Whether an objective can learn from a source."""

from raytune_vlm.errors import UserError
from raytune_vlm.objectives.settings import OBJECTIVES, Feedback, Objective

_HOLDS = {
    "answers": "one answer to each prompt",
    "pairs": "chosen and rejected answers",
    "labels": "answers labelled good or bad",
    "prompts": "prompts that need have no answer",
}


def require_feedback(objective: Objective, feedback: Feedback, source: str) -> None:
    if feedback not in objective.takes:
        names = " or ".join(name for name, kind in OBJECTIVES.items() if feedback in kind.takes)
        raise UserError(
            f"{source} is read as {_HOLDS[feedback]}, but the objective {objective.name} needs "
            f"{_HOLDS[objective.takes[0]]}. Set `objective` to {names}, or see docs/reference/objectives.md#data."
        )
