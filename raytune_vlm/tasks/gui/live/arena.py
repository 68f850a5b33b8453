"""Scores a model by its success on MiniWoB."""

import base64
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from statistics import fmean

from raytune_vlm.tasks.episodes import Arena, Episode, Line
from raytune_vlm.tasks.gui.live import miniwob
from raytune_vlm.tasks.gui.live.agent import Agent
from raytune_vlm.tasks.protocol import Direction
from raytune_vlm.tasks.view import Figure, Mark, Piece, View

VERSION = 1  # of a line; raise it too when the same answers would play out otherwise
_PICTURED = 4  # of each task's episodes keep their screenshots
_REPLAYS = 24


def _metric(task: str) -> str:
    return f"success_{task.replace('-', '_')}"


def metrics(tasks: Sequence[str]) -> dict[str, Direction]:
    higher: dict[str, Direction] = dict.fromkeys(["success", *map(_metric, tasks)], "max")
    return {**higher, "episodes_unusable": "min", "episodes_expired": "min"} if tasks else {}


def _replay(line: Line) -> View:
    figures = []
    for at, step in enumerate(line["steps"], 1):
        marks = [Mark("point", one["position"], "prediction") for one in step["actions"] if one["position"]]
        typed = "".join(f", types {one['value']!r:.40}" for one in step["actions"] if one["value"])
        figures.append(Figure(base64.b64decode(step["screenshot"]), marks, caption=f"Step {at}{typed}"))
    answers = "\n".join(f"{at}. {step['answer']}" for at, step in enumerate(line["steps"], 1))
    return View(
        figures, {"Task": [Piece(line["instruction"])], "Answers": [Piece(answers)]}, {"outcome": line["outcome"]}
    )


class MiniWobArena(Arena):
    def __init__(self, agent: Agent) -> None:
        self._agent, self._settings = agent, agent.options.miniwob
        self.count, self.at_once = len(self._settings.tasks) * self._settings.episodes, self._settings.browsers

    @contextmanager
    def environment(self) -> Iterator[Callable[[int], Episode]]:
        with miniwob.opened(self._settings.zoom, self._settings.seconds, self._settings.wait) as wob:
            yield functools.partial(self._episode, wob)

    def _episode(self, wob: miniwob.Wob, number: int) -> Episode:
        at, offset = divmod(number, self._settings.episodes)
        task, seed = self._settings.tasks[at], self._settings.first_seed + offset
        with miniwob.named(task, seed):
            played = yield from self._agent.play(wob, task, seed, self._settings.steps)
        steps = [
            {"answer": turn.answer, "actions": list(map(asdict, turn.actions))}
            | ({"screenshot": base64.b64encode(turn.screenshot).decode()} if offset < _PICTURED else {})
            for turn in played.turns
        ]
        about = {"version": VERSION, "task": task, "seed": seed, "instruction": played.instruction}
        return about | {"success": played.outcome == "success", "outcome": played.outcome, "steps": steps}

    def score(self, lines: Sequence[Line]) -> dict[str, float]:
        tasks = self._settings.tasks
        return {
            "success": fmean(line["success"] for line in lines),
            **{_metric(task): fmean(line["success"] for line in lines if line["task"] == task) for task in tasks},
            "episodes_unusable": fmean(line["outcome"] == "unusable answer" for line in lines),
            "episodes_expired": fmean(line["outcome"] == "expired" for line in lines),
        }

    def replays(self, lines: Sequence[Line]) -> dict[str, View]:
        """The first success and the first failure of each task, among the episodes that kept their screenshots."""
        chosen: dict[tuple[str, bool], Line] = {}
        for line in (line for line in lines if "screenshot" in line["steps"][0]):
            chosen.setdefault((line["task"], line["success"]), line)
        return {f"{line['task']}, seed {line['seed']}": _replay(line) for line in list(chosen.values())[:_REPLAYS]}
