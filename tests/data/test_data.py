"""The cache, the split, the plan and packing."""

import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytune_vlm.data import tables
from raytune_vlm.data.fields import Fields
from raytune_vlm.data.packing import pack
from raytune_vlm.data.plan import PhasePlan, Plan, balance
from raytune_vlm.data.shards import Row, SampleSet, read_rows, write_shard
from raytune_vlm.data.split import hold_out
from raytune_vlm.jobs.prepare import features
from raytune_vlm.tasks.reading import plan_readings
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.tasks.text_scores import score
from tests import tiny
from tests.harness import cache_features, cached_images, ready_for


@pytest.fixture
def own(recipe, tmp_path):
    """A recipe whose data and cache this test may change."""
    path = tiny.write_chats(tmp_path / "data", "train", 12)
    return recipe | {"data": {"train": [{"path": path, "format": "messages"}], "cache": str(tmp_path / "cache")}}


def is_current(ready):
    return all(r.is_current() for r in plan_readings(ready.task, ready.recipe.data.train[0], ready.recipe.data.cache))


@pytest.mark.parametrize("change", ["image", "record", "shard"])
def test_shards_are_reused_until_something_changes(own, tmp_path, change):
    ready = ready_for(own)
    cache_features(ready)
    assert is_current(ready) and ready.sets["train"][0].features
    if change == "image":
        tiny.picture(tmp_path / "data/train-0.png", 99)
    elif change == "record":
        file = tmp_path / "data/train.jsonl"
        file.write_text(file.read_text().replace("red", "top"))
    else:
        next(tmp_path.glob("cache/shards-v1/*.images.parquet")).unlink()
    assert not is_current(ready)
    earlier = set(cached_images(tmp_path / "cache"))
    cache_features(again := ready_for(own))
    assert is_current(again) and (again.inputs() == ready.inputs()) == (change == "shard")
    assert len(set(cached_images(tmp_path / "cache")) - earlier) == (change == "image")


def test_fingerprints_ignore_paths_and_follow_the_processor(own, tmp_path):
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    os.rename(tmp_path / "moved/train.jsonl", tmp_path / "moved/other.jsonl")
    ready, one_tile = ready_for(own), ready_for(own, "model.processor.do_image_splitting=false")
    assert ready_for(own, f"data.train.0.path={tmp_path}/moved/other.jsonl").inputs() == ready.inputs()
    assert one_tile.inputs() != ready.inputs()
    assert len({ready.task.encoder_key("fp32"), ready.task.encoder_key("bf16"), one_tile.task.encoder_key("fp32")}) == 3


def test_jobs_that_build_one_cache_at_once_agree(own):
    expected = ready_for(own).inputs()
    shutil.rmtree(own["data"]["cache"])
    with ThreadPoolExecutor(4) as pool:
        assert [ready.inputs() for ready in pool.map(ready_for, [own] * 4)] == [expected] * 4
    assert is_current(ready_for(own))


@pytest.mark.parametrize(
    ("overrides", "why"), [(["train.max_steps=1", "train.global_batch_size=2"], "seen only once"), ([], "GB")]
)
def test_features_are_skipped_saying_why(own, monkeypatch, overrides, why):
    monkeypatch.setattr(features, "free_bytes", lambda _: 10 if why == "GB" else 1e12)
    events = []
    ready = ready_for(own, *overrides, sink=events.append)
    cache_features(ready)
    assert why in events[-1].text and ready.sets["train"][0].features is None


def test_each_fast_path_does_less_work(recipe_for, tmp_path):
    tiny.picture(tmp_path / "a.png", 0, (112, 84))
    rows = [{"image": "a.png", "question": "what " * n, "answer": "red"} for n in range(1, 9)]
    (tmp_path / "qa.json").write_text(json.dumps(rows))

    def batches(*overrides):
        ready = ready_for(recipe_for("qwen2vl"), f"data.train=[{{path: {tmp_path}/qa.json, format: qa}}]", *overrides)
        cache_features(ready)
        return StepMaker(ready.task, ready.plan(), 0, 1, 1024, training=True)(1).batches[0]

    fast, packed, padded = (
        batches(),
        batches("fast.shared_prefix=false"),
        batches("fast.shared_prefix=false", "fast.packing=false"),
    )
    assert 2 * fast.arrays["ids"].size < packed.arrays["ids"].size == packed.tokens < padded.arrays["ids"].size
    assert len(fast.arrays["features"]) == 12 and not fast.encodes and batches("fast.features=false").encodes


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Two sets, of 20 and 3 shards, whose rows come in groups of up to seven."""
    folder = str(tmp_path_factory.mktemp("shards"))

    def shard(source, number):
        rows = [
            Row({}, 10 + n, f"{source}-{number}-{n // (1 + number % 7)}", 5, id=f"{source}-{number}-{n}")
            for n in range(14)
        ]
        return write_shard(folder, rows, pa.schema([]))

    return [SampleSet(tuple(shard(source, n) for n in range(count))) for source, count in enumerate((20, 3))]


def make_plan(sets, batch, group=4, seed=0):
    quotas = tuple(one.count for one in sets)
    return Plan(sets, [PhasePlan(quotas, batch, 2 * -(-sum(quotas) // batch), group)], seed)


@given(batch=st.integers(1, 70), group=st.integers(1, 9), seed=st.integers(0, 99), count=st.integers(1, 2))
def test_an_epoch_holds_every_sample_once_and_any_step_can_be_sought(sets, batch, group, seed, count):
    plan = make_plan(sets[:count], batch, group, seed)
    steps = [plan.draws(step) for step in range(1, plan.steps + 1)]
    epochs = [
        [draw[:3] for step in half for draw in step] for half in (steps[: plan.steps // 2], steps[plan.steps // 2 :])
    ]
    assert all(len(set(epoch)) == len(epoch) == sum(one.count for one in sets[:count]) for epoch in epochs)
    assert epochs[0] != epochs[1] and all(len(step) == batch for step in steps[: plan.steps // 2 - 1])
    assert make_plan(sets[:count], batch, group, seed).draws(plan.steps - 1) == steps[-2]
    assert len({draw.seed for step in steps for draw in step}) == 2 * len(epochs[0])


def test_grouping_keeps_an_images_samples_in_one_step(sets):
    def prefixes(group):
        plan = make_plan(sets[:1], 16, group)
        return sum(len({draw.group for draw in plan.draws(step)}) for step in range(1, plan.steps // 2 + 1))

    groups = len({g for shard in sets[0].shards for g in read_rows(shard.uri, ["group"])[0].to_pylist()})
    assert prefixes(8) <= groups + 4 and prefixes(1) > 1.8 * groups


def test_the_order_of_samples_is_fixed_for_good(sets):
    """A checkpoint's step number means a place in this order."""
    assert [draw[:3] for draw in make_plan(sets, 6).draws(40)] == [
        (0, 11, 5),
        (0, 1, 3),
        (0, 1, 2),
        (0, 8, 3),
        (0, 8, 2),
        (1, 1, 8),
    ]


@given(batch=st.integers(1, 40), world=st.integers(1, 9))
def test_ranks_share_a_step_exactly(sets, batch, world):
    ranks = balance(make_plan(sets, batch).draws(1), world)
    assert sorted(place for rank in ranks for place in rank) == list(range(batch))
    assert sum(map(bool, ranks)) == min(batch, world)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=12),
    st.integers(1, 40),
    st.booleans(),
    st.booleans(),
)
def test_a_pack_gives_back_every_sequence(sequences, budget, share, mix):
    packs = pack([np.array(s) for s in sequences], [s[0] for s in sequences], budget, share, mix)
    assert sorted(member for one in packs for member in one.members) == list(range(len(sequences)))
    for one in packs:
        prefix_at = {}
        for member, path in zip(one.members, one.paths, strict=True):
            for depth, place in enumerate(path):
                assert prefix_at.setdefault(place, sequences[member][: depth + 1]) == sequences[member][: depth + 1]
        assert sorted(prefix_at) == list(range(one.size))
        assert one.size <= max(budget, max(one.reused) + budget // 2) or len(one.members) == 1


@given(share=st.floats(0.05, 0.95), seed=st.integers(0, 20))
def test_a_split_never_parts_linked_records(home, share, seed):
    rows = [
        Row({}, 1, "g", links=[str(n // 3), *([str(n // 3 + 1)] if n % 12 == 0 else [])], id=str(n)) for n in range(60)
    ]
    whole = [SampleSet((write_shard(str(home / "split"), part, pa.schema([])),)) for part in (rows[::2], rows[1::2])]
    sides = [
        Counter(
            link
            for one in side
            for s in one.shards
            for row in read_rows(s.uri).take(s.rows()).to_pylist()
            for link in row["links"]
        )
        for side in hold_out(whole, share, seed)
    ]
    assert sides[0] and sides[1] and not sides[0].keys() & sides[1].keys() and (sides[0] + sides[1]).total() == 65


def test_a_fifth_of_the_public_images_is_held_out(recipe, shared):
    folder = Path(shared, "data/visual-chat/vqa-rad")
    source = {
        "path": str(folder / "VQA_RAD Dataset Public.json"),
        "format": "qa",
        "images": str(folder / "VQA_RAD Image Folder"),
    }
    data = {"train": [source], "validation_share": 0.2, "split_method": "rank", "cache": recipe["data"]["cache"]}
    ready = ready_for(recipe | {"data": data})
    train, held = (
        {
            key
            for s in ready.sets[split][0].shards
            for keys in read_rows(s.uri).take(s.rows())["images"].to_pylist()
            for key in keys
        }
        for split in ("train", "validation")
    )
    assert (len(train), len(held), train & held) == (53, 13, set())
    assert ready.counts()["train"] + ready.counts()["validation"] == 461


def test_scores():
    pairs = [(" YES ", "yes"), ("lefl", "left"), ("ab", "ax"), ("", "a")]
    predictions = [{"prediction": p, "target": t} for p, t in pairs] + [
        {"prediction": "b", "target": "a", "also_right": ["B"]}
    ]
    assert score(predictions) == pytest.approx({"exact_match": 2 / 5, "anls": 2.75 / 5})


@pytest.mark.parametrize("heading", ["image_path", "Image Path", "image-path"])
def test_a_needed_column_is_found_under_a_spreadsheets_heading(tmp_path, heading):
    (tmp_path / "t.csv").write_text(f"Clicks, by hand\n{heading};Instruction\na.png;Save\n")
    (unit,) = tables.units(str(tmp_path / "t.csv"), [["image", "image_path"], ["instruction"]])
    assert [(line, Fields(row).text("image", "image_path")) for line, row in unit.read()] == [(3, "a.png")]
