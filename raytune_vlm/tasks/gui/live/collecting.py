"""Reads the options of `collect` into one of its two kinds."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from raytune_vlm.errors import UserError
from raytune_vlm.settings import explain
from raytune_vlm.tasks.episodes import Collection
from raytune_vlm.tasks.gui.live.agent import Agent
from raytune_vlm.tasks.gui.live.sites import SiteOptions, Sites
from raytune_vlm.tasks.gui.live.trajectories import Trajectories, TrajectoryOptions


def collection(folder: str, options: Mapping[str, Any], agent: Agent | None) -> Collection:
    if (live := "miniwob" in options) == ("html" in options or "unseen" in options):
        raise UserError("give either folders of pages, by --html and --unseen, or tasks, by --miniwob")
    known = (TrajectoryOptions if live else SiteOptions).model_fields
    for name in [*(name for name in options if name not in known), *["model"] * bool(agent and not live)]:
        raise UserError(f"--{name.replace('_', '-')} is for {'--html' if live else '--miniwob'}")
    try:
        if live:
            return Trajectories(folder, TrajectoryOptions(**options), agent)
        return Sites(folder, SiteOptions(**options))
    except ValidationError as error:
        raise explain(error) from None
