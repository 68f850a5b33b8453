"""TensorBoard and Weights & Biases. Like MLflow, they follow the run's folder."""

import importlib.util
import io
import os
from collections.abc import Callable
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.reporting.settings import TrackingSettings
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.training.journal import GrowingFile, Tail, curves, line_order


def require_extras(settings: TrackingSettings) -> None:
    for extra in ("tensorboard", "wandb"):
        if getattr(settings, extra) and not importlib.util.find_spec(extra):
            raise UserError(f"tracking.{extra} needs the extra: pip install '.[{extra}]'")


class TensorBoardSync:
    """Writes one event file for a run, anew when the run goes back to a checkpoint, so that no step is in it twice."""

    name = "TensorBoard"

    def __init__(self, settings: TrackingSettings | None = None, output: str = "") -> None:
        self.settings, self.output = settings or TrackingSettings(), output
        self.expect: Callable[[int], None] = lambda size: None
        self._open: dict[str, tuple[Tail, GrowingFile]] = {}

    def _place(self, folder: RunFolder) -> str:
        if not self.settings.tensorboard_folder:
            return folder.path("tensorboard")
        trial = [] if folder.uri == self.output else [storage.name(folder.uri)]
        return storage.join(self.settings.tensorboard_folder, self.settings.name or storage.name(self.output), *trial)

    def sync(self, folder: RunFolder, record: dict[str, Any], result: dict[str, Any] | None) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        tail, file = self._open.pop(folder.uri, None) or (Tail(folder.uri, self.settings.every), None)
        (lines, from_first), writer = tail.read(), RecordWriter(content := io.BytesIO())
        if from_first:
            writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for line in lines:
            self.expect(0)
            values = [{"tag": name, "simple_value": value} for name, value in curves(line).items()]
            writer.write(
                Event(wall_time=line["time"], step=line["step"], summary={"value": values}).SerializeToString()
            )
        if file and not from_first:
            file.append(content.getvalue())
        else:
            file = GrowingFile(storage.join(self._place(folder), "events.out.tfevents.0"), content.getvalue())
        if result:
            file.flush()
        else:
            self._open[folder.uri] = tail, file


class WandbSync:
    name = "Weights & Biases"

    def __init__(self, settings: TrackingSettings, output: str) -> None:
        self.settings, self.output = settings, output
        self.expect: Callable[[int], None] = lambda size: None
        self._runs: dict[str, Any] = {}
        self._tails: dict[str, Tail] = {}

    def sync(self, folder: RunFolder, record: dict[str, Any], result: dict[str, Any] | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if folder.uri not in self._runs:
            top = folder.uri == self.output
            self._runs[folder.uri] = wandb.init(
                project=self.settings.experiment,
                id=record["id"],
                name=(top and self.settings.name) or storage.name(folder.uri),
                group=None if top else storage.name(self.output),
                config=record["settings"],
                dir=os.environ.get("WANDB_DIR") or storage.user_cache(),  # its files do not belong in a run's folder
                resume="allow",
                allow_val_change=True,  # a run may have been lengthened
                reinit="create_new",
                settings=wandb.Settings(console="off", silent=True, x_disable_stats=True, x_disable_meta=True),
            )
            self._runs[folder.uri].define_metric("*", step_metric="step")
        run = self._runs[folder.uri]
        delivered = run.step  # its own counter stands for the line, and survives a resume
        tail = self._tails.pop(folder.uri, None) or Tail(folder.uri, self.settings.every)  # a failure starts over
        for line in tail.read()[0]:
            self.expect(0)
            if line_order(line) >= delivered:
                run.log({"step": line["step"], **curves(line)}, step=line_order(line), commit=True)
        self._tails[folder.uri] = tail
        if result:
            self.expect(storage.info(folder.path("metrics.jsonl")).size or 0)
            run.summary.update({key: result.get(key) for key in ("status", "before", "after", "test")})
            self._runs.pop(folder.uri).finish(exit_code=int(result["status"] == "failed"))
