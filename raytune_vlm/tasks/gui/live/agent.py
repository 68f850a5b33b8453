"""One episode as a model plays it: it sees a screenshot, and its action is carried out."""

import json
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace

from raytune_vlm.data.batches import Sample, number
from raytune_vlm.data.images import checked
from raytune_vlm.data.shards import Row
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.lm.thoughts import after_thought
from raytune_vlm.tasks.gui.actions import fault
from raytune_vlm.tasks.gui.answers import parse_actions
from raytune_vlm.tasks.gui.geometry import divided
from raytune_vlm.tasks.gui.live.miniwob import Wob, clicks_and_keys
from raytune_vlm.tasks.gui.records import Action, Move, Past
from raytune_vlm.tasks.gui.settings import GuiOptions


@dataclass
class Turn:
    screenshot: bytes
    answer: str
    actions: list[Action] = field(default_factory=list)  # the clicks and keys that it was read as


@dataclass
class Played:
    instruction: str
    turns: list[Turn]
    outcome: str


@dataclass(frozen=True)
class Agent:
    """`row_of` is the reader's own last stage, so that a live step is worded as one in the training data."""

    options: GuiOptions
    row_of: Callable[[Move], Row]

    def _sample(self, move: Move, name: str) -> Sample:
        try:
            row = self.row_of(move)
        except RecordError as error:
            raise UserError(f"MiniWoB's {name} cannot be shown to the model: {error}") from None
        pictures = {one.key: one.content for one in row.images}
        envelope = {"id": name, "group": number(row.group), "images": [one.key for one in row.images]}
        return Sample(row.columns | envelope, (0,) * 4, pictures.__getitem__)

    def _actions(self, answer: str, sample: Sample) -> list[Action]:
        """None at all unless each is in the action space and can be carried out."""
        span = json.loads(sample.row["reference"])["span"]
        uses = self.options.prompts.spaces()[self.options.miniwob.action_space]
        actions = [
            replace(one, name=one.name.upper(), position=one.position and divided(one.position, span))
            for one in parse_actions(after_thought(answer)) or ()
        ]
        usable = all(one.name in uses and not fault(one, uses[one.name]) and clicks_and_keys(one) for one in actions)
        return actions if usable else []

    def play(self, wob: Wob, task: str, seed: int, steps: int, attempt: int = 0) -> Generator[Sample, str, Played]:
        """An unusable answer ends the episode, since nothing changes and the model would be asked the same again."""
        instruction, turns, history = wob.begin(task, seed), list[Turn](), list[Past]()
        space, shown = self.options.miniwob.action_space, self.options.history.steps
        for step in range(steps):
            screenshot = wob.browser.screenshot()
            move = Move(checked(screenshot), instruction, space, [], history[-shown:] if shown else [])
            sample = self._sample(move, f"{task}/{seed}/{attempt}/{step}")
            actions = self._actions(answer := (yield sample), sample)
            turns.append(Turn(screenshot, answer, [part for one in actions for part in clicks_and_keys(one) or ()]))
            history.append(Past(screenshot, actions))
            if outcome := wob.act_all(turns[-1].actions) if actions else "unusable answer":
                return Played(instruction, turns, outcome)
        return Played(instruction, turns, "out of steps")
