"""The terminal, which shows our progress and results and nothing that libraries print."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from raytune_vlm.events import EvaluationEvent, Event, NoteEvent, ProgressEvent, TrialEndEvent, WarningEvent
from raytune_vlm.reporting.log import Log
from raytune_vlm.reporting.text import number, printable

_LINE_SECONDS = 15  # between progress lines where there is no terminal to draw bars on


class Terminal:
    """An event sink. Users' text is never read as markup."""

    def __init__(self, stream: TextIO) -> None:
        self.console = Console(file=stream, markup=False, highlight=False, emoji=False)
        if not self.console.is_terminal:
            self.console.width = 200
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
        texts = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[detail]}", markup=False)
        self._bars = Progress(
            texts[0],
            *columns,
            texts[1],
            console=self.console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._open: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._last_line = time.monotonic()

    def __call__(self, event: Event) -> None:
        prefix = f"{event.trial}: " * bool(event.trial)
        match event:
            case WarningEvent(text):
                self.say(f"Warning: {prefix}{text}", style="yellow")
            case NoteEvent(text):
                if isinstance(event, TrialEndEvent):
                    self.end(prefix)
                self.say(prefix + text)
            case ProgressEvent(name, done, total, loss, reward):
                figure, value = ("loss", loss) if reward is None else ("reward", reward)
                self.progress(prefix + name, done, total, "" if value is None else f"{figure} {number(value)}")
            case EvaluationEvent(step, _, validation):
                scores = ", ".join(f"{name} {number(value)}" for name, value in validation.items())
                self.say(f"{prefix}Validation at step {step}: {scores or 'no scores'}")

    def say(self, text: str, style: str | None = None) -> None:
        self.console.print(printable(text), style=style, soft_wrap=True)

    def progress(self, name: str, done: int, total: int, detail: str = "") -> None:
        with self._lock:
            first = name not in self._open
            if first:
                self._open[name] = self._bars.add_task(name, total=total, completed=done, detail=detail)
            self._bars.update(self._open[name], completed=done, detail=detail)
            if self.console.is_terminal:
                self._bars.start()
            elif (first and detail) or time.monotonic() - self._last_line > _LINE_SECONDS:
                left = next(task for task in self._bars.tasks if task.id == self._open[name]).time_remaining
                rest = "" if left is None else f"{int(left) // 60}:{int(left) % 60:02d} left"
                self.say(", ".join(filter(None, [f"{name}: {done}/{total}", detail, rest])))
                self._last_line = time.monotonic()
            if done >= total:
                self.end(name)

    def end(self, prefix: str = "") -> None:
        """Take down the bars whose names begin so."""
        with self._lock:
            for name in [name for name in self._open if name.startswith(prefix)]:
                self._bars.remove_task(self._open.pop(name))
            if not self._open and self.console.is_terminal:
                self._bars.stop()

    def table(self, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        table = Table(box=None, pad_edge=False)
        for at, name in enumerate(header):
            table.add_column(Text(name), justify="right" if at else "left", overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(number(cell))) for cell in row))
        self.console.print(table)

    def scores(self, columns: Mapping[str, Mapping[str, Any] | None]) -> None:
        if shown := {name: metrics for name, metrics in columns.items() if metrics}:
            names = dict.fromkeys(name for metrics in shown.values() for name in metrics)
            self.table(["", *shown], [[name, *(metrics.get(name) for metrics in shown.values())] for name in names])


@contextmanager
def quiet(to_stderr: bool = False) -> Iterator[tuple[Terminal, Log]]:
    """Send this process's output, and its children's, to a log. Only the terminal writes where it used to go."""
    ours = sys.stderr if to_stderr else sys.stdout
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(saved[1 + to_stderr], "w", errors="replace", closefd=False) as real:
        terminal, log = Terminal(real if ours in (sys.__stdout__, sys.__stderr__) else ours), Log()
        try:
            with redirect_stdout(sys.__stderr__), redirect_stderr(sys.__stderr__):
                yield terminal, log
        finally:
            terminal.end()
            log.close()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
    for original in saved.values():
        os.close(original)
