"""How values are worded, in the terminal, in logs and on pages."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from raytune_vlm.credentials import without_secrets as without_secrets
from raytune_vlm.objectives.settings import Grpo, Objective


def printable(text: str) -> str:
    """With no secret, and no code that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", without_secrets(text))


def number(value: Any) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _objective(one: Objective) -> str:
    rewards = f" (rewards: {', '.join(reward.name for reward in one.rewards)})" if isinstance(one, Grpo) else ""
    return ("SimPO" if one.name == "simpo" else one.name.upper()) + rewards


def objective_names(objectives: Sequence[Objective], lead: str = "") -> str:
    """Such as "SFT, then DPO", after `lead`. Supervised tuning alone goes without saying."""
    names = [name for name, _ in itertools.groupby(map(_objective, objectives))]
    return lead + ", then ".join(names) if set(names) - {"SFT"} else ""


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
