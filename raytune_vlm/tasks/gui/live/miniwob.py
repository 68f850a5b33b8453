"""The tasks of the `miniwob` package, in our browser."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from raytune_vlm.errors import RunError, UserError
from raytune_vlm.settings import suggest
from raytune_vlm.tasks.gui.live.browser import Browser, PageError, programs
from raytune_vlm.tasks.gui.records import Action
from raytune_vlm.tasks.sources import require_extra

SIZE, _WINDOW = (160, 210), (500, 240)
CLICKS, TYPES = ("CLICK", "TAP"), ("TYPE", "INPUT")
# After the end, a click on the cover would start another episode.
_BEGIN = """
const [seed, milliseconds] = arguments;
if (window.jQuery) jQuery.fx.off = true;
core.cover_div.onclick = null;
core.EPISODE_MAX_TIME = milliseconds;
Math.seedrandom(seed);
core.setDataMode("train");
core.startEpisodeReal();
return (async () => {
  while (!WOB_TASK_READY) await new Promise(done => setTimeout(done, 20));
  const asked = core.getUtterance();
  return asked.utterance ?? asked;
})();
"""
_STATE = (
    "return window.core ? {done: WOB_DONE_GLOBAL, raw_reward: WOB_RAW_REWARD_GLOBAL, why: WOB_REWARD_REASON} : null"
)


def _folder() -> Path:
    require_extra("browser", "miniwob", "MiniWoB")
    import miniwob

    return Path(miniwob.__file__).parent / "html/miniwob"


def release() -> str:
    import miniwob

    return miniwob.__version__


def require_tasks(tasks: Sequence[str], key: str) -> None:
    known = sorted(file.stem for file in _folder().glob("*.html"))
    for task in tasks:
        if task not in known:
            raise UserError(f"{key}: MiniWoB has no task '{task}'; {suggest(task, known)}")
        if tasks.count(task) > 1:
            raise UserError(f"{key}: '{task}' is listed twice")
    programs()


def clicks_and_keys(action: Action) -> list[Action] | None:
    """An action as MiniWoB's own CLICK and TYPE, or None where it cannot be carried out."""
    point = action.position
    if point and (len(point) != 2 or not all(0 <= share <= 1 for share in point)):
        return None
    click = [Action("CLICK", None, point)] if point else []
    if action.name in TYPES:
        return [*click, Action("TYPE", action.value)] if action.value else None
    return [Action("TYPE", "\n")] if action.name == "ENTER" else (click or None) if action.name in CLICKS else None


class Wob:
    def __init__(self, browser: Browser, seconds: float, wait: float) -> None:
        self.browser, self._seconds, self._wait = browser, seconds, wait

    def begin(self, task: str, seed: int) -> str:
        """The instruction. The page is loaded anew, since several tasks keep state from one episode to the next."""
        self.browser.open(_folder() / f"{task}.html")
        instruction = self.browser.run(_BEGIN, seed, 1000 * self._seconds)
        time.sleep(self._wait)
        return instruction

    def act(self, action: Action) -> str | None:
        """Carry out a CLICK or a TYPE. Returns the outcome, if the episode is over."""
        if action.position:
            self.browser.click(action.position)
        else:
            self.browser.type(action.value or "")
        time.sleep(self._wait)
        return self.outcome()

    def act_all(self, actions: Sequence[Action]) -> str | None:
        """In turn, until one ends the episode."""
        return next(filter(None, map(self.act, actions)), None)

    def outcome(self) -> str | None:
        from miniwob.reward import get_binary_reward

        if not (state := self.browser.run(_STATE)):
            return "left the page"
        if not state["done"]:
            return None
        return "success" if get_binary_reward(state) == 1 else "expired" if state["why"] == "timed out" else "wrong"


@contextmanager
def opened(zoom: float, seconds: float, wait: float) -> Iterator[Wob]:
    with Browser(SIZE, zoom, _WINDOW) as browser:
        yield Wob(browser, seconds, wait)


@contextmanager
def named(task: str, seed: int) -> Iterator[None]:
    """A browser's failure is not the model's, so it is no score."""
    try:
        yield
    except PageError as error:
        raise RunError(f"the browser failed in MiniWoB's {task}, seed {seed}: {error}") from None
