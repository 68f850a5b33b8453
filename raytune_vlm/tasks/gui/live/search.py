"""Finds a short way to succeed at an episode without a model, by trying the page's controls."""

import heapq
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raytune_vlm.tasks.gui.geometry import Place, centre, clipped, inside
from raytune_vlm.tasks.gui.live.browser import Control
from raytune_vlm.tasks.gui.live.miniwob import Wob
from raytune_vlm.tasks.gui.records import Action


@dataclass(frozen=True)
class Shown:
    """A step of a successful episode."""

    screenshot: bytes
    controls: list[Control]
    faults: list[str]
    action: Action
    box: Place | None  # of a click, which is at its centre


def _mention(name: str, instruction: str) -> tuple[float, bool]:
    """Where the instruction first names it, and whether in another case. A quotation counts before other words."""
    word = re.escape(name)
    for pattern in (rf'(?<="){word}(?=")', rf'(?<![\w"]){word}(?![\w"])') if name else ():
        if found := re.search(pattern, instruction) or re.search(pattern, instruction, re.IGNORECASE):
            return found.start() - len(instruction) * pattern.startswith('(?<=")'), found[0] != name
    return math.inf, False


def choices(instruction: str, controls: Sequence[Control], done: Sequence[Action]) -> list[list[Action]]:
    """What is still untried, in the order in which the instruction speaks of it: clicks, and quoted text to type."""
    quoted = [found[1] for found in re.finditer(r'"([^"]+)"', instruction)]
    typed = [action.value for action in done]
    ranked = []
    for control in controls:
        if (click := Action("CLICK", None, centre(control.box))) in done:
            continue
        ranked.append(((*_mention("" if control.takes_text else control.name, instruction), 0), [click]))
        for text in quoted if control.takes_text else ():
            rank = (-0.5, False) if text in typed else _mention(text, instruction)  # as a password is typed again
            ranked.append(((*rank, 1), [click, Action("TYPE", text)]))
    return [actions for _, actions in sorted(ranked, key=lambda pair: pair[0])]


def search(wob: Wob, task: str, seed: int, steps: int, attempts: int) -> list[Action] | None:
    """Takes the first choice at every step, then departs from that once, at the earliest step first, then twice."""
    plans: list[tuple[int, int, tuple[int, ...]]] = [(0, 0, ())]
    for _ in range(attempts):
        if not plans:
            break
        departures, _, plan = heapq.heappop(plans)
        instruction, done, taken, outcome = wob.begin(task, seed), list[Action](), list[int](), None
        while not outcome:
            fitting = [one for one in choices(instruction, wob.browser.controls()[0], done) if len(done + one) <= steps]
            if (pick := plan[len(taken)] if len(taken) < len(plan) else 0) >= len(fitting):
                break
            for other in range(1, len(fitting)) if len(taken) >= len(plan) else ():
                heapq.heappush(plans, (departures + 1, len(taken), (*taken, other)))
            taken.append(pick)
            done += fitting[pick]
            outcome = wob.act_all(fitting[pick])
        if outcome == "success":
            return done
    return None


def _without_some(actions: list[Action]) -> Iterator[list[Action]]:
    """Only the last; then without one; then without two neighbours, as a box that was ticked and cleared."""
    yield from [actions[-1:]] * (len(actions) > 2)
    for size in (1, 2):
        yield from (actions[:at] + actions[at + size :] for at in range(len(actions) - size))


def shortened(wob: Wob, task: str, seed: int, actions: list[Action]) -> list[Action]:
    """Without the steps that the episode succeeds without."""

    def succeeds(fewer: list[Action]) -> bool:
        wob.begin(task, seed)
        return wob.act_all(fewer) == "success"

    while fewer := next(filter(succeeds, _without_some(actions)), None):
        actions = fewer
    return actions


def recorded(wob: Wob, task: str, seed: int, actions: Sequence[Action]) -> tuple[str, list[Shown]] | None:
    """The instruction and the steps, if they succeed again. Clicks move to their controls' centres where that works."""
    for centred in (True, False):
        instruction, steps, outcome = wob.begin(task, seed), [], None
        for action in actions:
            screenshot, (controls, faults), box = wob.browser.screenshot(), wob.browser.controls(), None
            if point := action.position:
                spot = clipped([share + offset for offset in (-0.01, 0.01) for share in point])
                box = next((one.box for one in controls if centred and inside(point, one.box)), spot)
                action = Action("CLICK", None, centre(box))
            steps.append(Shown(screenshot, controls, faults, action, box))
            if outcome := wob.act(action):
                break
        if outcome == "success":
            return instruction, steps
    return None
