"""Picks the live episodes that a page replays."""

import json
from collections.abc import Mapping, Sequence

from raytune_vlm import storage
from raytune_vlm.reporting.examples import Scored
from raytune_vlm.reporting.pages import write_page
from raytune_vlm.tasks.episodes import Arena, Line
from raytune_vlm.tasks.view import View


def choose_replays(file: str, scored: Scored | None) -> Mapping[str, View]:
    if not (scored and (arena := scored.task.arena()) and storage.exists(file)):
        return {}
    return arena.replays([json.loads(line) for line in storage.read(file).splitlines()])


def write_episodes(uri: str, arena: Arena, lines: Sequence[Line]) -> None:
    """As a page that replays them if the name ends in .html, and otherwise as JSONL."""
    if uri.lower().endswith(".html"):
        write_page(uri, "episodes", uri.rpartition(".")[0], scores=arena.score(lines), replays=arena.replays(lines))
    else:
        storage.write_lines(uri, lines)
