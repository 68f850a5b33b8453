"""Fills in a page. Each is one file without scripts, in which users' text is escaped."""

from typing import Any

import jinja2

from raytune_vlm import storage
from raytune_vlm.reporting.figures import draw
from raytune_vlm.reporting.text import duration, number, without_secrets

_LONGEST_TEXT = 3000


def _shortened(text: Any) -> str:
    text, half = text if isinstance(text, str) else number(text), _LONGEST_TEXT // 2
    left_out = len(text) - _LONGEST_TEXT
    return f"{text[:half]} [… {left_out:,} characters not shown …] {text[-half:]}" if left_out > 100 else text


def _folded(text: str) -> tuple[str, str, str]:
    """Its beginning, the middle that opens on a click, and its end. A short text has only the first."""
    text = _shortened(text)
    head = "".join(text[:120].splitlines(keepends=True)[:5])
    tail = "".join(text[len(head) :][-240:].splitlines(keepends=True)[-6:])
    middle = text[len(head) : len(text) - len(tail)]
    return (head, middle, tail) if len(middle) > 100 or middle.count("\n") > 2 else (text, "", "")


_pages = jinja2.Environment(loader=jinja2.PackageLoader("raytune_vlm.reporting"), autoescape=True, trim_blocks=True)
_pages.filters |= {
    "number": number,
    "count": "{:,}".format,
    "duration": duration,
    "shortened": _shortened,
    "folded": _folded,
    "without_secrets": without_secrets,
    "draw": draw,
}


def write_page(uri: str, template: str, run: str, **values: Any) -> None:
    """The page is named for the folder `run` and its parent, since many a run is just called `run`."""
    name = f"{storage.name(storage.parent(run))}/{storage.name(run)}"
    page = _pages.get_template(f"{template}.html.jinja").render(values, name=name)
    storage.write(uri, page.encode(errors="replace"))
