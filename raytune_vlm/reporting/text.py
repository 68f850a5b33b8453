"""How values are worded, in the terminal, in logs and on pages."""

import re
from typing import Any


def without_secrets(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s@]+@", "***@", text)


def number(value: Any) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
