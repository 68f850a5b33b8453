"""Optional: episodes in a live environment, where what the model is asked next depends on its answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from raytune_vlm.data.batches import Sample
from raytune_vlm.tasks.view import View

Line = dict[str, Any]  # JSON values that say how an episode went
Episode = Generator[Sample, str, Line]  # yields a sample that the task can collate, and is sent the model's answer


class Episodes(ABC):
    """Numbered from 0. Each depends only on its number and on the answers. It is pickled to reach workers."""

    count: int
    at_once = 1  # a worker plays this many side by side, so that the model answers in batches

    @abstractmethod
    def environment(self) -> AbstractContextManager[Callable[[int], Episode]]:
        """Something that plays one episode after another."""


class Arena(Episodes):
    """Episodes that score a model."""

    @abstractmethod
    def score(self, lines: Sequence[Line]) -> dict[str, float]:
        """The metrics of all the episodes."""

    @abstractmethod
    def replays(self, lines: Sequence[Line]) -> Mapping[str, View]:
        """Those that a page shows, by title."""


class Collection(Episodes):
    """Episodes that make a data set."""

    @abstractmethod
    def finish(self, lines: Sequence[Line]) -> dict[str, Any]:
        """Write it. Returns the `counts` of each file, what was `left_out` by reason, and `warnings`."""


class Player:
    """Plays its share of the episodes a move at a time: `answer` the samples in `asked` until there are none."""

    def __init__(self, episodes: Episodes, numbers: Iterable[int]) -> None:
        self._episodes, self._waiting, self._stack = episodes, list(numbers)[::-1], ExitStack()
        self._playing: list[tuple[Callable[[int], Episode], int, Episode]] = []
        self.asked: list[Sample] = []
        self.lines: list[Line] = []  # of the finished ones, each with its `number`

    def __enter__(self) -> "Player":
        with ExitStack() as stack:
            while self._waiting and len(self._playing) < self._episodes.at_once:
                self._begin(stack.enter_context(self._episodes.environment()))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def answer(self, texts: Sequence[str]) -> None:
        playing, self._playing, self.asked = self._playing, [], []
        for (start, number, episode), text in zip(playing, texts, strict=True):
            if not self._goes_on(start, number, episode, text):
                self._begin(start)

    def _begin(self, start: Callable[[int], Episode]) -> None:
        while self._waiting:
            if self._goes_on(start, number := self._waiting.pop(), start(number), None):
                return

    def _goes_on(self, start: Callable[[int], Episode], number: int, episode: Episode, text: str | None) -> bool:
        try:
            self.asked.append(next(episode) if text is None else episode.send(text))
        except StopIteration as ended:
            self.lines.append({"number": number, **ended.value})
            return False
        self._playing.append((start, number, episode))
        return True


def in_order(lines: Iterable[Line]) -> list[Line]:
    """One line for each episode, even where Ray ran a part again."""
    return [line for _, line in sorted({line["number"]: line for line in lines}.items())]
