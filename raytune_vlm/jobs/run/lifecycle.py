"""The frame around a run or a sweep: its folder, signals, result and trackers."""

import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from raytune_vlm import storage
from raytune_vlm.credentials import without_secrets
from raytune_vlm.data import claims
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.events import NoteEvent, Sink, WarningEvent
from raytune_vlm.jobs.prepare.splits import Splits, read_splits, training_plan
from raytune_vlm.jobs.prepare.task import check_trials, checked_task
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.jobs.ray.spec import TrainingSpec
from raytune_vlm.jobs.run.longer import is_longer, length_keys
from raytune_vlm.jobs.run.overwrite import remove_run, require_overwritable
from raytune_vlm.recipe import Recipe
from raytune_vlm.reporting.examples import Scored
from raytune_vlm.reporting.report import STAGES, write_report
from raytune_vlm.reporting.terminal import Terminal, quiet
from raytune_vlm.reporting.tracking import Follower
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.protocol import Task
from raytune_vlm.training.folder import SCHEDULE, RunFolder
from raytune_vlm.training.journal import read_metrics
from raytune_vlm.training.layout import Layout
from raytune_vlm.training.leases import LeaseLost, lease_over, require_lease


@contextmanager
def stop_on_signals(sink: Sink) -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event. A second Ctrl-C does not wait."""
    stop = threading.Event()

    def handle(number: int, _: Any) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()
        text = "Stopping after a checkpoint. Press Ctrl-C again to stop at once."
        threading.Thread(target=sink, args=(NoteEvent(text),)).start()  # a handler may not take locks

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def recorded(
    folder: RunFolder, records: dict[str, int], scored: Callable[[], Scored | None] = lambda: None
) -> Iterator[dict[str, Any]]:
    """A result to fill in. However the block ends, result.json and report.html say so."""
    result: dict[str, Any] = {"status": "failed", "records": records, "before": None, "after": None, "test": None}
    started, earlier = time.monotonic(), {line["time"] for line in read_metrics(folder.uri)}

    def write() -> None:
        require_lease(lease_over(folder.uri))
        lines = read_metrics(folder.uri)
        result.setdefault("steps", max((line["step"] for line in lines), default=0))
        result["seconds"] = round(time.monotonic() - started, 1)
        if resumed := max((line["step"] for line in lines if line["time"] in earlier), default=0):
            result["resumed_from"] = resumed
        write_report(folder, result, scored())
        folder.write_result(result)

    try:
        yield result
    except LeaseLost:
        raise
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            result["status"] = "interrupted"
        else:
            result |= {"status": "failed", "error": without_secrets(str(error))}
        with suppress(OSError):
            write()
        raise
    write()


def deliver(follower: Follower, folder: RunFolder) -> dict[str, Any]:
    tracking = follower.finish()
    require_lease(lease_over(folder.uri))
    result = (folder.result() or {}) | {"tracking": tracking}
    with suppress(OSError):  # the results are in the trackers; only this note of it is lost
        if "status" in result:
            folder.write_result(result)
    return result


def show_outputs(terminal: Terminal, folder: RunFolder, result: dict[str, Any]) -> None:
    if result.get("weights"):
        terminal.say(f"Weights: {folder.path(result['weights'])}")
    terminal.say(f"Report:  {folder.path('report.html')}")
    if uri := result.get("tracking", {}).get("uri"):
        command = f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
        terminal.say(f"MLflow:  {command if uri.startswith('sqlite') else uri}")


def inputs_of(task: Task, splits: Splits) -> dict[str, str]:
    """Fingerprints of what a run starts from, whatever the paths."""
    return {"model": task.model_key(), **splits.fingerprints()}


def training_spec(recipe: Recipe, task: Task, splits: Splits, layout: Layout) -> TrainingSpec:
    """The scores before training, and the references' log-probabilities, are cached under all that they depend on."""
    scoring, cache = recipe.eval.model_dump(include={"generate", "max_new_tokens", "max_samples"}), recipe.data.cache
    model = recipe.model.model_dump(exclude={"name", "revision", "init_from", "parts", "freeze_layers"})
    start, data = (recipe.task, task.model_key(), model, layout.precision), splits.sets["validation"]
    key = fingerprint(*start, scoring, [one.fingerprint() for one in data], *task.scores_key())
    untuned, plan = storage.join(cache, "scores-v2", f"{key}.json"), training_plan(recipe, task, splits)
    references = storage.join(cache, "references-v1", fingerprint(*start, splits.fingerprints()))
    claims.hold(references)
    claims.note(untuned)
    settings = recipe.train, recipe.eval, recipe.scale
    spec = TrainingSpec(task, *settings, layout, plan, splits.sets, recipe.output, untuned, references=references)
    return replace(spec, lease=lease_over(recipe.output))


def require_same_settings(recipe: Recipe, sweep: bool = False) -> None:
    """Trials are compared at equal lengths and evaluations. A single run's lengths are judged once it has its data."""
    values, chosen = (recipe.identity(changed_only, sweep) for changed_only in (False, True))
    free = [] if sweep else ["eval.every", "eval.every_epochs", *length_keys(values)]
    RunFolder(recipe.output).refuse_another("settings", values, chosen, recipe.free_keys() + free)


def require_same_inputs(recipe: Recipe, task: Task, splits: Splits, sink: Sink) -> None:
    """Samples change with the files, and also where a release reads or renders the same records better."""
    folder, inputs = RunFolder(recipe.output), inputs_of(task, splits)
    folder.refuse_another("inputs", inputs, {"model": inputs["model"]}, free=["data"])
    began = (folder.record() or {}).get("inputs", inputs)
    if not (changed := sorted(key for key in {*began, *inputs} if began.get(key) != inputs.get(key))):
        return
    what = f"the samples of {', '.join(changed)} are not those that it began with"
    if not recipe.data.resume_if_changed:
        raise UserError(
            f"{folder.uri} holds a different run: {what}. Either the files have changed, or this release reads them "
            "otherwise. Go on with today's samples by data.resume_if_changed=true; or choose another output, where "
            "model.init_from can name this one; or start anew with --overwrite."
        )
    sink(WarningEvent(f"The run goes on from its checkpoint, although {what}."))


def begin(recipe: Recipe, task: Task, splits: Splits, sweep: bool = False, schedule: int = SCHEDULE) -> None:
    saved = recipe.with_revision(task.revision).to_yaml()
    RunFolder(recipe.output).begin(recipe.identity(sweep=sweep), inputs_of(task, splits), saved, schedule)


def run_in_folder(
    recipe: Recipe,
    runtime: Runtime,
    body: Callable[[Task, Splits, Terminal], None],
    has_trials_left: Callable[[], bool] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """What a run and a sweep share: check, take the folder, have `body` write result.json, track and report."""
    folder, sweep = RunFolder(recipe.output), has_trials_left is not None
    if overwrite := overwrite and folder.holds_a_run():
        require_overwritable(recipe)
    else:
        require_same_settings(recipe, sweep)
    with quiet() as (terminal, log), claims.claimed(recipe.data.cache, recipe.output, terminal), runtime:
        runtime.expect_model(training=True)
        task = checked_task(recipe, runtime.device(), terminal, resuming=not overwrite)
        if sweep:
            check_trials(recipe, task, runtime.device())
        runtime.require_shared(recipe, output=True)
        follower = Follower(recipe.tracking, folder.uri, terminal)
        with folder.lease():
            splits = read_splits(task, recipe.data, runtime, terminal)
            if splits.faults:
                splits.accept(terminal, None if folder.holds_a_run() else folder.path("rejects.jsonl"))
            plan = training_plan(recipe, task, splits, recipe.tune.metric if sweep else None)
            if overwrite:  # only now, when nothing is left to refuse
                runtime.require_room()
                remove_run(folder)
                folder.replace_record(recipe.identity(sweep=sweep), inputs_of(task, splits))
            require_same_inputs(recipe, task, splits, terminal)
            longer, result = is_longer(recipe, plan, terminal), folder.result() or {}
            if longer or result.get("status") != "finished" or (has_trials_left and has_trials_left()):
                runtime.require_room()
                splits.accept(terminal, folder.path("rejects.jsonl"))
                begin(recipe, task, splits, sweep)
                log.move_to(folder.path("train.log"))
                follower.start()
                try:
                    body(task, splits, terminal)
                except RunError as error:
                    raise RunError(f"{error}\nThe log is {folder.path('train.log')}") from None
                finally:
                    terminal.end()
                    runtime.stop()
                    follower.stop()
                    require_lease(lease_over(folder.uri))
                    result = deliver(follower, folder)
            else:
                terminal.say(f"{folder.uri} has already finished; there is nothing to do.")
                if not result.get("tracking", {}).get("delivered"):
                    result = deliver(follower, folder)
        if result["status"] == "finished":
            terminal.scores({stage: result.get(stage) for stage in STAGES})
            show_outputs(terminal, folder, result)
        else:
            where = "" if sweep else f" at step {result['steps']}"
            terminal.say(f"Interrupted{where}. Run the same command{' without --overwrite' * overwrite} to resume.")
    return result
