"""Stopping, damage and failed saves, on real DeepSpeed without Ray."""

import errno
import json

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

import raytune_vlm
from raytune_vlm import storage
from raytune_vlm.errors import RunError, UserError
from raytune_vlm.jobs.run.saved import checkpoint_of
from raytune_vlm.training.loop import Signal
from tests.harness import Run, fit, make_loop, on_two_ranks, read_run, said, scores_of, stop_at

pytestmark = pytest.mark.slow

EVERYTHING = "lora.dropout=0.2", "train.ema=0.5", "train.best_metric=loss", "eval.every=2", "train.weight_decay=0.1"


def saved_steps(folder):
    return [int(file.parent.name[5:]) for file in sorted(folder.glob("checkpoints/*/manifest.json"))]


@pytest.mark.parametrize("layout", ["scale.zero=0", "scale.zero=2", "scale.zero=3", "train.precision=bf16"])
@pytest.mark.parametrize("step", [1, 3])
def test_a_stopped_run_ends_as_an_unbroken_one(recipe, layout, step):
    whole = fit(recipe, *EVERYTHING, layout)
    stopped = fit(recipe, *EVERYTHING, layout, signal=stop_at(step))
    assert (stopped.result["status"], stopped.result["steps"]) == ("interrupted", step)
    resumed = fit(recipe, *EVERYTHING, layout, f"output={stopped.folder}")
    assert [one.done for one in resumed.events if getattr(one, "name", "") == "Training"] == list(range(step + 1, 7))
    assert (resumed.curve(), resumed.outcome()) == (whole.curve(), whole.outcome())
    assert [line["step"] for line in resumed.lines("validation")] == [0, 2, 4, 6]
    torch.testing.assert_close(resumed.weights(), whole.weights(), atol=0, rtol=0)


def test_a_stop_during_an_evaluation_loses_no_step(recipe):
    whole, asked = fit(recipe, *EVERYTHING), iter([False, True])
    stopped = fit(recipe, *EVERYTHING, stopping=lambda: next(asked))
    assert (stopped.result["status"], saved_steps(stopped.folder)) == ("interrupted", [2, 4])
    resumed = fit(recipe, *EVERYTHING, f"output={stopped.folder}")
    assert (resumed.curve(), resumed.curve("validation")) == (whole.curve(), whole.curve("validation"))


def test_checkpoints_move_between_worker_counts_and_stages(recipe, tmp_path):
    options = "train.ema=0.5", "lora.rank=3", "model.parts.projector=full"
    whole = fit(recipe, *options)
    up = fit(recipe, *options, "scale.zero=1", signal=stop_at(2)).folder
    jobs = [
        (recipe, [*options, "scale.zero=3", f"output={out}"], stop)
        for out, stop in [(up, None), (tmp_path / "down", 2)]
    ]
    on_two_ranks(tmp_path, jobs)
    for run in (read_run(up), fit(recipe, *options, "scale.zero=1", f"output={tmp_path}/down")):
        assert run.curve() == approx(whole.curve(), abs=1e-4)
        torch.testing.assert_close(run.weights(), whole.weights(), atol=1e-4, rtol=1e-3)


def test_a_checkpoint_holds_only_what_trains(recipe):
    run = fit(recipe, "scale.zero=3", "train.checkpoint_every=1")
    assert saved_steps(run.folder) == [5, 6]
    tensors = load_file(run.folder / "checkpoints/step-00000006/tensors-000.safetensors")
    assert len(tensors) == 3 * 42 and all(".lora_" in name and tensor.numel() >= 64 for name, tensor in tensors.items())


@pytest.mark.parametrize("more", [[], ["train.ema=0.5", "scale.zero=3"], ["lora.rank=0"]])
def test_each_kept_checkpoint_scores_as_the_run_did_at_its_step(recipe, more):
    run = fit(recipe, "train.best_metric=loss", "train.keep_best=9", "eval.every=1", *more, signal=stop_at(4))
    logged = {line["step"]: line["validation"] for line in run.lines("validation") if line["step"]}
    assert saved_steps(run.folder) == list(logged) == [1, 2, 3, 4]
    for step, expected in logged.items():
        start, checkpoint = checkpoint_of(run.folder, step)
        assert scores_of(start, checkpoint=checkpoint) == approx(expected, abs=3e-5)


def test_a_checkpoint_that_cannot_be_scored_is_explained(recipe):
    folder = fit(recipe, "train.checkpoint_every=1", signal=stop_at(3)).folder
    with pytest.raises(UserError, match="no checkpoint of step 1; it has 2, 3"):
        raytune_vlm.evaluate(folder, step=1)
    with pytest.raises(UserError, match="needs a run's folder"):
        raytune_vlm.evaluate(folder / "recipe.yaml", step=2)
    with pytest.raises(UserError, match="weights that this model lacks"):
        scores_of(recipe, "lora.last=1", checkpoint=(str(folder), 2))
    with pytest.raises(UserError, match="weights that this model lacks"):
        scores_of(recipe, "lora.rank=3", checkpoint=(str(folder), 2))
    (folder / "checkpoints/step-00000002/tensors-000.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match="damaged"):
        scores_of(recipe, checkpoint=(str(folder), 2))


def test_a_preemption_notice_saves_and_goes_on(recipe):
    signals = iter([Signal.NONE] * 4 + [Signal.SAVE, Signal.NONE])
    run = fit(recipe, signal=lambda: next(signals))
    assert (run.result["status"], saved_steps(run.folder)) == ("finished", [4, 6])


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "manifest", "edit"])
def test_a_damaged_checkpoint_falls_back_with_a_warning(recipe, damage):
    folder = fit(recipe, "train.checkpoint_every=2", "eval.every=2", signal=stop_at(4)).folder
    tensors, manifest = (folder / "checkpoints/step-00000004" / n for n in ("tensors-000.safetensors", "manifest.json"))
    content = tensors.read_bytes()
    {
        "flip": lambda: tensors.write_bytes(content[:-1] + bytes([content[-1] ^ 1])),
        "truncate": lambda: tensors.write_bytes(content[:100]),
        "delete": tensors.unlink,
        "manifest": lambda: manifest.write_text("{"),
        "edit": lambda: manifest.write_text(manifest.read_text().replace('"updates": 4', '"updates": 5')),
    }[damage]()
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    resumed = fit(recipe, f"output={folder}")
    texts = [text for text in said(resumed.events).splitlines() if "have no image" not in text]
    assert texts == ["The checkpoint of step 4 is damaged; falling back to the one before.", "Resuming from step 2."]
    assert resumed.curve() == fit(recipe).curve()


def test_a_checkpoint_of_a_later_release_is_refused(recipe):
    folder = fit(recipe, signal=stop_at(2)).folder
    manifest = folder / "checkpoints/step-00000002/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="later release"):
        fit(recipe, f"output={folder}")


def test_a_failed_save_is_an_error_and_loses_nothing(recipe, tmp_path, monkeypatch):
    write = storage.write

    def full(uri, content):
        if "step-00000004" in uri:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(uri, content)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"checkpoint of step 4 failed.*No space"):
        patch.setattr(storage, "write", full)
        make_loop(recipe, "train.checkpoint_every=2").fit()
    assert saved_steps(tmp_path / "run") == [2, 3]
    assert fit(recipe, f"output={tmp_path}/run").curve() == fit(recipe).curve()


@pytest.mark.parametrize("zero", [0, 2])
def test_nan_stops_the_run_and_names_the_step_and_records(recipe, tmp_path, zero):
    calls = iter(range(9))

    def spoil():
        if next(calls) == 3:
            loop.engine.model.net.model.text_model.norm.weight.data.fill_(torch.nan)
        return Signal.NONE

    loop = make_loop(recipe, "train.checkpoint_every=1", f"scale.zero={zero}", signal=spoil)
    with pytest.raises(RunError, match=r"at step 4, on the records train-\d+, .*step 3 is kept"):
        loop.fit()
    assert saved_steps(tmp_path / "run") == [2, 3]
    assert len(Run(tmp_path / "run", {}).curve()) == 3
