"""`validation_share`: which side a record is on, and that stored runs keep theirs."""

import json
import shutil

import pyarrow as pa
import pytest

from raytune_vlm.data.shards import Row, SampleSet, read_rows, write_shard
from raytune_vlm.data.split import hold_out
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.run.lifecycle import begin
from raytune_vlm.jobs.run.saved import as_started, checkpoint_of, with_its_split
from raytune_vlm.jobs.sweep.trials import Sweep
from raytune_vlm.jobs.verbs.evaluate import _differences
from raytune_vlm.recipe import load_recipe
from raytune_vlm.training.folder import RunFolder
from tests import graphs
from tests.harness import ROOT, ready_for


def held(folder, prompts, share=0.1, seed=0):
    shard = write_shard(str(folder), [Row({}, 1, prompt, id=prompt) for prompt in prompts], pa.schema([]))
    (part,) = hold_out([SampleSet((shard,))], share, seed)[1][0].shards
    return set(read_rows(part.uri).take(part.rows())["id"].to_pylist())


def test_a_records_side_depends_on_no_other_record(tmp_path):
    prompts = [f"question {at}" for at in range(1000)]
    first = held(tmp_path, prompts)
    assert len(first) == 88  # fixed for good, as stored runs depend on the draw
    assert len(first & held(tmp_path, prompts, seed=1)) < 25
    for others in (["question 0!", *prompts[1:]], prompts[::-2], [*prompts, *map(str, range(500))]):
        assert held(tmp_path, others) & {*prompts} == first & {*others}
    assert first < held(tmp_path, prompts, 0.2)


@pytest.mark.parametrize("share", [0.001, 0.999])
def test_a_small_set_has_both_sides_or_a_message(tmp_path, share):
    assert len(held(tmp_path, "abc", share)) == (1 if share < 0.5 else 2)
    with pytest.raises(UserError, match="none can be held out"):
        held(tmp_path, "aa", share)


def test_a_run_from_before_split_method_keeps_its_split(recipe_for, tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "v1")
    began = json.loads((folder / "run/run.json").read_text())["inputs"]
    own = load_recipe(folder / "recipe.yaml")
    resumed = ready_for(as_started(own))
    assert resumed.inputs() == began != ready_for(own, f"output={tmp_path}/new").inputs()
    assert load_recipe(checkpoint_of(folder / "run", 2)[0]).data.split_method == "rank"
    sweep = Sweep(as_started(load_recipe(own, ["tune.space={train.lr: {choice: [0.1]}}"])))
    assert sweep.recipe.with_params({"output": str(tmp_path / "trial")}).data.split_method == "rank"
    later = load_recipe(own, [f"model.init_from={folder}/run", f"output={tmp_path}/new"])
    assert [with_its_split(one, resuming=False).data.split_method for one in (later, own)] == ["rank", None]
    begin(resumed.recipe, resumed.task, resumed.splits)
    assert ready_for(own).inputs() == began
    with pytest.raises(UserError, match="not those that it began with"):
        ready_for(own, "data.split_method=hash").require_same_run()


@pytest.mark.parametrize("drawn", [True, False])
def test_evaluate_warns_of_other_samples_though_they_are_as_many(recipe, tmp_path, drawn):
    records = [{"prompt": "red " * (1 + at), "response": "top"} for at in range(10)]
    source = [{"path": str(graphs.write_lines(tmp_path / "t.jsonl", records)), "format": "pairs"}]
    recipe["data"] = recipe["data"] | {"train": source, "validation": [] if drawn else source}
    recipe["data"]["validation_share"] = 0.3 * drawn
    then, folder = ready_for(recipe), RunFolder(recipe["output"])
    begin(then.recipe, then.task, then.splits)
    assert not list(_differences(folder, then.recipe, ready_for(recipe).splits, None))
    graphs.write_lines(tmp_path / "t.jsonl", [one | {"response": "red"} for one in records])
    (text,) = _differences(folder, then.recipe, (now := ready_for(recipe)).splits, None)
    assert now.counts() == then.counts() and ("may have trained on" if drawn else "not comparable") in text
