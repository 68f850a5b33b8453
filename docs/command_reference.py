"""The reference page of the commands, from the command line's own help."""

from typing import Any

import typer

from raytune_vlm.cli import app

INTRODUCTION = """\
# Commands

Run them as `raytune-vlm` or `python -m raytune_vlm`. Each is also a function of the package `raytune_vlm`. `KEY=VALUE`
changes any [recipe key](recipe.md). The exit status is 0 when done, 2 when the recipe or the data is at fault, and 1
otherwise. `python docs/generate.py` writes this page.
"""


def _row(option: Any) -> str:
    shown = f" Default: {option.default}." if option.default not in (None, False) and not option.is_flag else ""
    names = ", ".join(f"`{name}`" for name in (*option.opts, *option.secondary_opts))
    return f"| {names if option.param_type_name == 'option' else f'`{option.name.upper()}`'} | {option.help}{shown} |"


def _section(name: str, command: Any) -> str:
    arguments = [one.name for one in command.params if one.param_type_name == "argument"]
    usage = " ".join("[KEY=VALUE ...]" if one == "overrides" else one.upper() for one in arguments)
    rows = [_row(one) for one in command.params if one.name not in ("overrides", "recipe")]
    table = "\n".join(["", "| Argument | Meaning |", "|---|---|", *rows, ""]) if rows else ""
    return f"## {name}\n\n`raytune-vlm {name} {usage}`\n\n{command.help}\n{table}"


def commands() -> str:
    group: Any = typer.main.get_command(app)
    return "\n".join([INTRODUCTION, *(_section(name, command) for name, command in group.commands.items())])
