"""Keeps trackers up to date from a thread of the driver. A tracker that fails never stops training."""

import threading
import time
from typing import Any, Protocol

from raytune_vlm import storage
from raytune_vlm.events import Sink, WarningEvent
from raytune_vlm.reporting.extra_trackers import TensorBoardSync, WandbSync, require_extras
from raytune_vlm.reporting.mlflow_sync import MlflowSync
from raytune_vlm.reporting.settings import TrackingSettings
from raytune_vlm.training.folder import RunFolder

_FIRST_SECONDS = 30  # importing a tracker would slow the workers' start
_POLL_SECONDS = 10
_LAST_TRIES = 4


class Tracker(Protocol):
    name: str

    def sync(self, folder: RunFolder, record: dict[str, Any], result: dict[str, Any] | None) -> None:
        """Deliver what is new in the folder; with a result, close the run. It may be called again after failing."""


class Follower:
    """Follows a run's folder and, for a sweep, those of its trials."""

    def __init__(self, settings: TrackingSettings, output: str, sink: Sink) -> None:
        self.output, self.sink = output, sink
        self.mlflow = MlflowSync(settings, output) if settings.mlflow else None
        self._trackers: list[Tracker] = [self.mlflow] if self.mlflow else []
        require_extras(settings)
        self._trackers += [TensorBoardSync(settings, output)] if settings.tensorboard else []
        self._trackers += [WandbSync(settings, output)] if settings.wandb else []
        self._closed: dict[tuple[str, str], Any] = {}
        self._failing: set[str] = set()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _follow(self) -> None:
        self._done.wait(_FIRST_SECONDS - _POLL_SECONDS)
        while not self._done.wait(_POLL_SECONDS):
            self._deliver()

    def _deliver(self) -> None:
        for tracker in self._trackers:
            try:
                trials = storage.join(self.output, "trials")
                for uri in (self.output, *(storage.join(trials, name) for name in storage.listing(trials))):
                    self._deliver_run(tracker, RunFolder(uri))
                self._failing.discard(tracker.name)
            except Exception as error:  # whatever a tracker's library raises
                if tracker.name not in self._failing:
                    text = f"{tracker.name} is not taking results ({str(error)[:200]}). They are kept for later."
                    self.sink(WarningEvent(text))
                self._failing.add(tracker.name)

    def _deliver_run(self, tracker: Tracker, folder: RunFolder) -> None:
        result = folder.result()
        if result and self._closed.get((tracker.name, folder.uri)) == result:
            return
        if (record := folder.record()) and storage.exists(folder.path("recipe.yaml")):
            tracker.sync(folder, record, result)
            self._closed[tracker.name, folder.uri] = result

    def finish(self) -> dict[str, Any]:
        """Deliver the rest, and return what result.json says of tracking."""
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
        for attempt in range(_LAST_TRIES):
            time.sleep(2 * attempt)
            self._deliver()
            if not self._failing:
                break
        else:
            self.sink(WarningEvent("Run the same command again to deliver the results."))
        return {"delivered": not self._failing, **(self.mlflow.where() if self.mlflow else {})}
