"""ShowUI's own prompts, read from the Python in its model card. Nothing in the card is run."""

import ast
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data.tables import read_text
from raytune_vlm.errors import UserError
from raytune_vlm.models.files import ModelFiles
from raytune_vlm.tasks.gui.prompts import Prompts, fill

_KEY = "gui.prompts_from"
_LARGEST = 1 << 20
_FENCED = re.compile(r"^[ \t]*```[^\n]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_TEXTS, _ACTIONS = ("_SYSTEM", "_NAV_SYSTEM", "_NAV_FORMAT"), "action_map"
_UNREADABLE = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)


class CardPrompts(Prompts):
    """The card's wording for `text2point` and for navigation, where it has them, and ours for the rest."""

    card: dict[str, Any]

    def grounding(self, task: str, wording: int, units: str) -> str:
        own = self.card.get("_SYSTEM") if task == "text2point" else None
        return own or super().grounding(task, wording, units)

    def opening(self, task: str, space: str, units: str) -> str:
        if "_NAV_SYSTEM" not in self.card:
            return super().opening(task, space, units)
        listed = "".join(f"\n{at}. `{name}`: {use}" for at, (name, use) in enumerate(self.spaces()[space].items(), 1))
        theirs = None if space in self.action_spaces else self.card.get(_ACTIONS, {}).get(space)
        role = fill(self.card["_NAV_SYSTEM"], _APP=space, _ACTION_SPACE=theirs or f"{listed}\n")
        return f"{role}{self.card.get('_NAV_FORMAT', '')}Task: {task}"


def _assignments(text: str) -> Iterator[tuple[str, ast.expr]]:
    for code in _FENCED.findall(text) or [text]:
        with suppress(*_UNREADABLE):  # a block of shell commands, say
            for node in ast.parse(textwrap.dedent(code)).body:
                if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                    yield node.targets[0].id, node.value


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def read(file: str) -> dict[str, Any]:
    """From Markdown with blocks of Python, or from Python. The first value of each name counts."""
    file = storage.join(file, "README.md") if storage.is_folder(file) else file
    if not storage.exists(file):
        raise UserError(f"{_KEY}: there is no file {file}")
    if (storage.info(file).size or 0) > _LARGEST:
        raise UserError(f"{_KEY}: {file} is over 1 MiB, which no model card is")
    card: dict[str, Any] = {}
    for name, node in _assignments(re.sub(r"\r\n?", "\n", read_text(file))):
        if name in (*_TEXTS, _ACTIONS) and name not in card:
            with suppress(*_UNREADABLE):
                card[name] = ast.literal_eval(node)
            value = card.get(name)
            is_table = isinstance(value, dict) and all(map(_is_text, [*value, *value.values()]))
            if not (is_table if name == _ACTIONS else _is_text(value)):
                kind = "a dictionary of plain strings" if name == _ACTIONS else "a plain string"
                raise UserError(f"{_KEY}: in {file}, `{name}` must be {kind}")
    if card.keys() & {"_NAV_FORMAT", _ACTIONS, "_NAV_SYSTEM"} and "{_ACTION_SPACE}" not in card.get("_NAV_SYSTEM", ""):
        raise UserError(f"{_KEY}: {file} has prompts for navigation, but no `_NAV_SYSTEM` with {{_ACTION_SPACE}} in it")
    if not card:
        raise UserError(
            f"{_KEY}: {file} has no valid Python that sets `_SYSTEM` or `_NAV_SYSTEM`, as ShowUI's card does"
        )
    return card


def _of_model(files: ModelFiles) -> str:
    if not files.commit:
        return files.name
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(files.name, "README.md", revision=files.commit)
    except Exception as error:  # the hub's own, and those of its HTTP client
        raise UserError(f"{_KEY}: the card of {files.name} cannot be had ({error!s:.200}); give a file") from None


def find(given: str | None, files: ModelFiles, saved: dict[str, Any] | None) -> dict[str, Any] | None:
    """`saved` is what the weights were trained with here, which stands in for a card that is no longer at hand."""
    if not given or given == "recipe":
        return None if given else saved
    if saved and (given == "model" or not storage.exists(given)):
        return saved
    return read(_of_model(files) if given == "model" else given)


def notes(card: dict[str, Any]) -> list[str]:
    parts = {"_SYSTEM": "text2point", "_NAV_SYSTEM": "navigation"}
    return [
        f"{_KEY} has no `{name}`, so {use} is worded by gui.prompts." for name, use in parts.items() if name not in card
    ]
