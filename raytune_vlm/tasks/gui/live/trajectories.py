"""Collects successful MiniWoB episodes, and the elements of their screens."""

import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import Field

from raytune_vlm.settings import Settings
from raytune_vlm.tasks.episodes import Collection, Episode, Line
from raytune_vlm.tasks.gui.live import collected, miniwob, search
from raytune_vlm.tasks.gui.live.agent import Agent
from raytune_vlm.tasks.gui.records import Action
from raytune_vlm.tasks.gui.settings import LAST_SEED, MiniWob
from raytune_vlm.tasks.protocol import Sample

_USUAL = MiniWob()


class TrajectoryOptions(Settings):
    miniwob: list[str]
    hold_out: float = Field(0.1, ge=0, lt=1)
    zoom: float | None = Field(None, ge=0.5, le=4)
    episodes: int = Field(100, ge=1, le=100_000)
    first_seed: int = Field(0, ge=0, le=LAST_SEED)
    steps: int = Field(_USUAL.steps, ge=1, le=100)
    attempts: int = Field(20, ge=1, le=1000)


class Trajectories(Collection):
    def __init__(self, folder: str, options: TrajectoryOptions, agent: Agent | None) -> None:
        miniwob.require_tasks(options.miniwob, "--miniwob")
        self._folder, self._options, self._agent = folder, options, agent
        self._live = agent.options.miniwob if agent else _USUAL
        self._zoom = options.zoom or self._live.zoom
        self.count, self.at_once = len(options.miniwob) * options.episodes, self._live.browsers

    @contextmanager
    def environment(self) -> Iterator[Callable[[int], Episode]]:
        with miniwob.opened(self._zoom, self._live.seconds, self._live.wait) as wob:
            yield functools.partial(self._episode, wob)

    def _solve(self, wob: miniwob.Wob, task: str, seed: int) -> Generator[Sample, str, list[Action] | None]:
        steps, attempts = self._options.steps, self._options.attempts
        if not self._agent:
            return search.search(wob, task, seed, steps, attempts)
        for attempt in range(attempts):
            played = yield from self._agent.play(wob, task, seed, steps, attempt)
            if played.outcome == "success":
                return [action for turn in played.turns for action in turn.actions]
        return None

    def _episode(self, wob: miniwob.Wob, number: int) -> Episode:
        at, offset = divmod(number, self._options.episodes)
        task, seed = self._options.miniwob[at], self._options.first_seed + offset
        split = collected.split_of(str(seed), self._options.hold_out)  # tasks draw the same words from one seed
        line: Line = {"site": task, "page": str(seed), "split": split, "elements": [], "steps": [], "left_out": []}
        with miniwob.named(task, seed):
            if not (actions := (yield from self._solve(wob, task, seed))):
                wob.begin(task, seed)
                self._add_elements(line, wob.browser.screenshot(), *wob.browser.controls())
                return line | {"reject": f"no episode: none of up to {self._options.attempts} attempt(s) succeeded"}
            if not (found := search.recorded(wob, task, seed, search.shortened(wob, task, seed, actions))):
                return line | {"reject": "no episode: its success could not be repeated"}
        instruction, history = found[0], list[dict[str, Any]]()
        for step in found[1]:
            done = {
                "img_url": collected.save_image(self._folder, step.screenshot),
                "action_type": step.action.name.lower(),
                "action_meta": collected.rounded(step.box) if step.box else step.action.value,
            }
            line["steps"].append({"task": instruction, **done, "step_history": history})
            history = [*history, done]
        self._add_elements(line, found[1][0].screenshot, found[1][0].controls, found[1][0].faults)
        return line | {"reject": None}

    def _add_elements(self, line: Line, screenshot: bytes, *found: Any) -> None:
        elements, line["left_out"] = collected.elements_of(*found)
        if elements:
            line["elements"].append({"img_url": collected.save_image(self._folder, screenshot), "element": elements})

    def finish(self, lines: Sequence[Line]) -> dict[str, Any]:
        """Its recipe scores the tasks on seeds that were not collected."""
        options = self._options
        unseen = max(_USUAL.first_seed, options.first_seed + options.episodes)
        live = {"tasks": options.miniwob, "first_seed": unseen, "steps": options.steps, "zoom": self._zoom}
        about = options.model_dump(mode="json") | {"zoom": self._zoom, "by": "a model" if self._agent else "search"}
        scored = {"miniwob": live} if any(line["split"] == "validation" and line["steps"] for line in lines) else {}
        return collected.write(self._folder, lines, about | {"miniwob_release": miniwob.release()}, scored)
