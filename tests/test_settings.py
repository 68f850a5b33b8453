"""What each setting declares of itself: whether it may change on a resume, and whether it keys the shards."""

from typing import Annotated

import pytest
from pytest import approx

from raytune_vlm import UserError, check, kuberay, load_recipe, tune
from raytune_vlm.data.settings import Source
from raytune_vlm.jobs.run.lifecycle import require_same_settings
from raytune_vlm.settings import NO_RESULT, PATH
from raytune_vlm.tasks.reading import plan_readings
from tests.gui_data import SHORT, write_showui
from tests.harness import fit, ready_for, stop_at


def test_settings_that_change_no_result_may_change_on_a_resume(recipe):
    stopped = fit(recipe, signal=stop_at(2))
    free = "train.checkpoint_every=1", "fast.packing=false", "fast.features=false", "model.attention=eager"
    free += "data.max_rejected=0.5", f"output={stopped.folder}"
    ready_for(recipe, *free).require_same_run()
    assert fit(recipe, *free).curve() == approx(fit(recipe).curve(), abs=1e-5)
    for key in ("train.group_size=2", "chat.max_length=999", "data.train.0.repeat=2", "model.parts.projector=full"):
        with pytest.raises(UserError, match=key.partition("=")[0]):
            require_same_settings(load_recipe(recipe, [*free, key]))


def test_a_subclass_inherits_declarations_and_makes_its_own():
    class Own(Source):
        path: str = "here"
        threads: Annotated[int, NO_RESULT] = 1

    source = Own(format="x")
    assert source.declared(PATH) == {"path": True, "images": True}
    assert source.for_shards() == {"format": "x", "images": None, "split": None}


@pytest.mark.parametrize(
    ("override", "same"),
    [
        ("gui.crop=[0.5,1.5]", True),
        ("gui.vary_prompts=false", True),
        ("gui.tasks={text2point: 2, bbox2text: 1}", True),
        ("gui.selection={ratio: 0.9, layers: all, pick: random}", True),
        ("data.train.0.repeat=3", True),
        ("gui.tasks={text2bbox: 1}", False),
        ("gui.selection.ratio=0", False),
        ("gui.selection.threshold=500", False),
        ("gui.image_position=last", False),
    ],
)
def test_only_what_changes_the_rows_keys_the_shards(recipe_for, tmp_path, override, same):
    source = write_showui(tmp_path, "train", 2)
    recipe = recipe_for("qwen2vl") | {"task": "gui", "gui": {"prompts": SHORT, "selection": {"ratio": 0.5}}}

    def keys(cache, *overrides):
        ready = ready_for(recipe | {"data": {"train": [source], "cache": str(tmp_path / cache)}}, *overrides)
        (reading,) = plan_readings(ready.task, ready.recipe.data.train[0], ready.recipe.data.cache)
        return reading.key, ready.splits.fingerprints()

    (key, rows), (other_key, other_rows) = keys("a"), keys("b", override)
    assert (key == other_key) == same and (rows == other_rows or not same)


def test_only_a_sweep_needs_what_its_space_does(recipe, capfd):
    alone = "tune.space.train.lr={choice: [0.01]}", "data.validation=[]"
    assert fit(recipe, *alone, "tune.metric=anls", "eval.generate=false").result["status"] == "finished"
    assert ready_for(recipe, "tune.space.train.precision={grid: [fp16]}").counts()["train"] == 22
    assert check(recipe, alone)["steps"] == 6 and "`tune` needs data.validation" in capfd.readouterr().out
    for verb in (tune, kuberay):
        with pytest.raises(UserError, match=r"tune\.metric needs data\.validation"):
            verb(recipe, alone)
    with pytest.raises(UserError, match="did you mean 'anls'"):
        check(recipe, [alone[0], "tune.metric=anl"])


def test_a_runs_saved_recipe_finds_the_shards_that_it_trained_on(recipe_for, tmp_path):
    source = write_showui(tmp_path, "train", 2)
    recipe = load_recipe(recipe_for("qwen2vl") | {"task": "gui", "data": {"train": [source]}})
    assert len({one.make_task().reader_key(one.data.train[0]) for one in (recipe, load_recipe(recipe))}) == 1
