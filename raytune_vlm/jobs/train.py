"""The verb `train`."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raytune_vlm.errors import RunError
from raytune_vlm.jobs.prepare import Preparation
from raytune_vlm.jobs.runtime import Runtime
from raytune_vlm.jobs.work import Work
from raytune_vlm.recipe import RecipeLike, load_recipe
from raytune_vlm.reporting.report import write_report
from raytune_vlm.reporting.terminal import Terminal, quiet, without_secrets
from raytune_vlm.reporting.tracking import Follower
from raytune_vlm.training.folder import RunFolder
from raytune_vlm.training.journal import Sink, read_metrics


@contextmanager
def stop_on_signals(sink: Sink) -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event. A second Ctrl-C does not wait."""
    stop = threading.Event()

    def handle(number: int, _: Any) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()
        text = "Stopping after a checkpoint. Press Ctrl-C again to stop at once."
        threading.Thread(target=sink, args=({"kind": "note", "text": text},)).start()  # a handler may not take locks

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def claim(ready: Preparation, folder: RunFolder) -> bool:
    """Read the data and make the folder this run's. Returns False if it is that already, and finished."""
    recipe = ready.recipe
    ready.require_shared(output=True)
    ready.read()
    if ready.faults:
        ready.accept(None if folder.record() else folder.path("rejects.jsonl"))
    ready.plan()
    folder.refuse_another("inputs", ready.inputs(), ready.inputs())
    if (folder.result() or {}).get("status") == "finished":
        return False
    ready.runtime.require_room()
    ready.accept(folder.path("rejects.jsonl"))
    folder.begin(recipe.identity(), ready.inputs(), recipe.to_yaml())
    return True


@contextmanager
def recorded(folder: RunFolder, records: dict[str, int]) -> Iterator[dict[str, Any]]:
    """A result to fill in. However the block ends, result.json says so."""
    result: dict[str, Any] = {"status": "failed", "records": records, "before": None, "after": None, "test": None}
    started = time.monotonic()

    def write() -> None:
        result.setdefault("steps", max((line["step"] for line in read_metrics(folder.uri)), default=0))
        result["seconds"] = round(time.monotonic() - started, 1)
        write_report(folder, result)
        folder.write_result(result)

    try:
        yield result
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            result["status"] = "stopped" if result["status"] == "stopped" else "interrupted"
        else:
            result |= {"status": "failed", "error": without_secrets(str(error))}
        with suppress(OSError):
            write()
        raise
    write()


def deliver(follower: Follower, folder: RunFolder) -> dict[str, Any]:
    tracking = follower.finish()
    result = (folder.result() or {}) | {"tracking": tracking}
    if "status" in result:
        folder.write_result(result)
    return result


def show_outputs(terminal: Terminal, folder: RunFolder, result: dict[str, Any]) -> None:
    if result.get("weights"):
        terminal.say(f"Weights: {folder.path(result['weights'])}")
    terminal.say(f"Report:  {folder.path('report.html')}")
    if uri := result.get("tracking", {}).get("uri"):
        terminal.say(f"MLflow:  {f'mlflow ui --backend-store-uri {uri}' if uri.startswith('sqlite') else uri}")


def train(recipe: RecipeLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Prepare what is missing, train and evaluate; or resume. Returns what result.json holds."""
    loaded = load_recipe(recipe, overrides)
    folder = RunFolder(loaded.output)
    folder.refuse_another("settings", loaded.identity(), loaded.identity(changed_only=True))
    with quiet() as (terminal, log), Runtime(loaded.scale) as runtime:
        ready = Preparation(loaded, runtime, terminal)
        follower = Follower(loaded.tracking, folder.uri, terminal)
        with folder.lease():
            if claim(ready, folder):
                log.move_to(folder.path("train.log"))
                follower.start()
                try:
                    _train(ready, folder, terminal)
                finally:
                    terminal.end()
                    runtime.stop()
                    result = deliver(follower, folder)
            else:
                terminal.say(f"{folder.uri} has already finished; there is nothing to do.")
                result = folder.result() or {}
                if not result.get("tracking", {}).get("delivered"):
                    result = deliver(follower, folder)
        if result["status"] == "finished":
            terminal.scores({stage: result[stage] for stage in ("before", "after", "test")})
            show_outputs(terminal, folder, result)
        else:
            terminal.say(f"Interrupted at step {result['steps']}. Run the same command to resume.")
    return result


def _train(ready: Preparation, folder: RunFolder, terminal: Terminal) -> None:
    from raytune_vlm.jobs.trainer import fit

    counts, layout, runtime = ready.counts(), ready.layout(), ready.runtime
    terminal.say(
        f"{counts['train']} training and {counts['validation']} validation samples; {ready.plan().steps} steps "
        f"on {layout.device.upper()} in {layout.precision}."
    )
    with recorded(folder, counts) as result:
        result |= {"device": layout.device, "precision": layout.precision}
        ready.encode(ready.visits())
        result["encoding_seconds"] = ready.encoding_seconds
        with stop_on_signals(terminal) as stop:
            try:
                result |= fit(Work.of(ready), runtime.worker_resources(), runtime.local, terminal, stop)
            except RunError as error:
                raise RunError(f"{error}\nThe log is {folder.path('train.log')}") from None
