"""Keeps trackers up to date from a thread of the driver. A tracker that fails never stops training."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from raytune_vlm import storage
from raytune_vlm.credentials import without_secrets
from raytune_vlm.events import Sink, WarningEvent
from raytune_vlm.reporting.extra_trackers import TensorBoardSync, WandbSync, require_extras
from raytune_vlm.reporting.mlflow_sync import MlflowSync
from raytune_vlm.reporting.settings import TrackingSettings
from raytune_vlm.training.folder import RunFolder

_POLL_SECONDS = 10  # also before the first delivery, so that a tracker is imported while the workers import theirs
_LAST_TRIES = 4
_PATIENCE_SECONDS = 90  # at a run's end, for each request; a timeout alone lets a server drip its answer for ever
_SLOWEST_UPLOAD = 250_000  # bytes a second


class Tracker(Protocol):
    name: str
    expect: Callable[[int], None]  # it calls this before each request, with the bytes that it will send

    def sync(self, folder: RunFolder, record: dict[str, Any], result: dict[str, Any] | None) -> None:
        """Deliver what is new in the folder; with a result, close the run. It may be called again after failing."""


class Follower:
    """Follows a run's folder and, for a sweep, those of its trials."""

    def __init__(self, settings: TrackingSettings, output: str, sink: Sink) -> None:
        self.output, self.sink = output, sink
        self.mlflow = MlflowSync(settings, output, settings.mlflow_in_output) if settings.mlflow else None
        self._trackers: list[Tracker] = [self.mlflow] if self.mlflow else []
        require_extras(settings)
        self._trackers += [TensorBoardSync(settings, output)] if settings.tensorboard else []
        self._trackers += [WandbSync(settings, output)] if settings.wandb else []
        self._closed: dict[tuple[str, str], Any] = {}
        self._failing: set[str] = set()
        self._done, self._due, self._busy, self._given_up = threading.Event(), 0.0, "", False
        for tracker in self._trackers:
            tracker.expect = self._expect
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Begin no more deliveries until `finish`."""
        self._done.set()

    def _expect(self, size: int) -> None:
        if self._given_up:
            raise SystemExit  # ends the thread that was left behind
        self._due = time.monotonic() + _PATIENCE_SECONDS + size / _SLOWEST_UPLOAD

    def _follow(self) -> None:
        while not self._done.wait(_POLL_SECONDS):
            self._deliver()

    def _deliver(self) -> None:
        for tracker in self._trackers:
            try:
                self._busy = tracker.name
                trials = storage.join(self.output, "trials")
                for uri in (self.output, *(storage.join(trials, name) for name in storage.listing(trials))):
                    self._deliver_run(tracker, RunFolder(uri))
                self._failing.discard(tracker.name)
            except Exception as error:  # whatever a tracker's library raises
                if tracker.name not in self._failing and not self._given_up:
                    self._warn(tracker.name, without_secrets(str(error))[:200])
                self._failing.add(tracker.name)

    def _warn(self, name: str, reason: str) -> None:
        self.sink(WarningEvent(f"{name} is not taking results ({reason}). They are kept for later."))

    def _deliver_run(self, tracker: Tracker, folder: RunFolder) -> None:
        self._expect(0)
        result = folder.result()
        if result and self._closed.get((tracker.name, folder.uri)) == result:
            return
        if (record := folder.record()) and storage.exists(folder.path("recipe.yaml")):
            tracker.sync(folder, record, result)
            self._closed[tracker.name, folder.uri] = result

    def _deliver_the_rest(self) -> None:
        with suppress(SystemExit):
            if self._thread.is_alive():
                self._thread.join()
            for attempt in range(_LAST_TRIES):
                time.sleep(2 * attempt)
                self._deliver()
                if not self._failing:
                    break

    def finish(self) -> dict[str, Any]:
        """Deliver the rest, and return what result.json says of tracking."""
        self.stop()
        self._due = max(self._due, time.monotonic() + _PATIENCE_SECONDS)
        (last := threading.Thread(target=self._deliver_the_rest, daemon=True)).start()
        while last.is_alive() and time.monotonic() < self._due:
            last.join(1)
        if last.is_alive():
            self._given_up = True
            self._warn(self._busy, f"no answer in {_PATIENCE_SECONDS} s")
        if not (delivered := not (self._failing or self._given_up)):
            self.sink(WarningEvent("Run the same command again to deliver the results."))
        return {"delivered": delivered, **(self.mlflow.where() if self.mlflow else {})}
