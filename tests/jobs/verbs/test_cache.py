"""Listing and pruning a cache, alone and beside jobs."""

import errno
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

import raytune_vlm
from raytune_vlm import UserError, storage
from raytune_vlm.data import claims
from raytune_vlm.data.features import FeatureStore
from raytune_vlm.data.shards import ShardImages
from raytune_vlm.storage import checksums, owners
from raytune_vlm.tasks.reading import Reading
from tests import graphs, tiny
from tests.harness import cache_features, command, fit, ready_for, write_recipe
from tests.objectives.conftest import with_feedback
from tests.test_storage import bucket, server  # noqa: F401


@pytest.fixture
def folder(request, tmp_path):
    return request.getfixturevalue("bucket") if getattr(request, "param", "") == "s3" else str(tmp_path / "cache")


everywhere = pytest.mark.parametrize("folder", ["disk", pytest.param("s3", marks=pytest.mark.slow)], indirect=True)


@pytest.fixture
def recipes(recipe, folder, tmp_path):
    """Two that share a cache. The second has the first's records, and more."""
    first = tiny.write_chats(tmp_path / "data", "train", 6)
    more = tiny.write_chats(tmp_path / "more", "more", 9)
    lines = open(first).read() + open(more).read().replace('"more-', '"../more/more-')  # noqa: SIM115
    (second := tmp_path / "data/second.jsonl").write_text(lines)
    sources = {"first": first, "second": str(second)}
    return {
        name: recipe | {"data": {"train": [{"path": path, "format": "messages"}], "cache": folder}}
        for name, path in sources.items()
    }


@contextmanager
def job(recipe, name):
    with claims.claimed(recipe["data"]["cache"], name, print):
        cache_features(ready := ready_for(recipe))
        yield ready


def ran(recipes, *names):
    for name in names:
        with job(recipes[name], name) as ready:
            pass
    return ready


def on_disk(folder):
    names = [name for name in storage.listing(folder, recursive=True) if not name.startswith(claims.FOLDER)]
    return sum(storage.info(storage.join(folder, name)).size for name in names)


def is_whole(ready):
    store = FeatureStore(ready.sets["train"][0].features)
    shards = ready.splits.shards("train")
    return not store.uncovered(shards) and all(store.has(key) for one in shards for key in ShardImages(one.uri).keys)


@everywhere
def test_the_list_says_who_last_used_each_byte(recipes, folder):
    ran(recipes, "first", "second")
    listed = raytune_vlm.cache(folder)
    assert listed["bytes"] == on_disk(folder) and listed["freed"] == 0
    assert {(one["job"], one["kind"]) for one in listed["entries"]} == {
        (name, kind) for name in recipes for kind in ("shards", "features")
    }


@everywhere
def test_a_cap_takes_the_longest_unused_and_spares_the_images_that_another_shares(recipes, folder, monkeypatch):
    second = ran(recipes, "first", "second")
    first = ran(recipes, "first")
    needed = sum(one["bytes"] for one in raytune_vlm.cache(folder)["entries"] if one["job"] == "first")
    before, tried = on_disk(folder), raytune_vlm.cache(folder, max_size=f"{needed}B", dry_run=True)
    assert on_disk(folder) == before
    pruned = raytune_vlm.cache(folder, max_size=f"{needed}B")
    assert pruned == tried and (pruned["bytes"], pruned["freed"]) == (on_disk(folder), before - needed)
    assert len(storage.glob(f"{folder}/features-v2/*/shards/*")) == 1
    with monkeypatch.context() as patched:
        patched.setattr(Reading, "run", None)
        assert is_whole(first) and ready_for(recipes["first"]).inputs() == first.inputs()
    assert is_whole(again := ran(recipes, "second")) and again.inputs() == second.inputs()


@everywhere
def test_a_running_job_keeps_what_it_needs(recipes, folder, capsys):
    ran(recipes, "second")
    with job(recipes["first"], "first") as ready:
        pruned = raytune_vlm.cache(folder, max_size="0")
        assert pruned["freed"] and all(one["in_use"] for one in pruned["entries"])
        assert is_whole(ready) and "in use by running jobs" in capsys.readouterr().out
    assert raytune_vlm.cache(folder, max_size="0")["bytes"] == 0
    assert storage.listing(folder, recursive=True) == []


def test_pruning_at_every_step_changes_no_loss(recipes, folder):
    from raytune_vlm.training.loop import Signal

    def prune():
        raytune_vlm.cache(folder, max_size="0")
        return Signal.NONE

    with claims.claimed(folder, "run", print):
        disturbed = fit(recipes["second"], signal=prune)
    raytune_vlm.cache(folder, max_size="0")
    assert disturbed.curve() == fit(recipes["second"]).curve()


def test_all_that_a_preference_run_leaves_can_be_pruned(recipe, folder):
    source = with_feedback(recipe["data"]["train"][0], "preference")
    recipe["data"] = {"train": [source], "cache": folder, "validation_share": 0.3}
    fit(recipe, "objective=dpo", "train.max_steps=1")
    kinds = {one["kind"] for one in raytune_vlm.cache(folder)["entries"]}
    assert kinds == {"shards", "features", "references", "scores", "splits"}
    raytune_vlm.cache(folder, max_size="0")
    assert storage.listing(folder, recursive=True) == []


def test_a_full_disk_can_be_pruned(recipes, folder, monkeypatch):
    ran(recipes, "first")
    full, write = on_disk(folder), storage.write

    def write_if_room(uri, content):
        if on_disk(folder) == full:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(uri, content)

    monkeypatch.setattr(storage, "write", write_if_room)
    assert raytune_vlm.cache(folder, max_size="0")["freed"] == full and on_disk(folder) == 0


def test_a_stored_graph_is_held_and_then_deleted_whole(tmp_path):
    recipe = graphs.recipe_on(tmp_path, graphs.write_club(tmp_path / "club"), "edge_list", ["train"], level="node")
    folder = recipe["data"]["cache"]
    with claims.claimed(folder, "club", print):
        inputs, arrays = ready_for(recipe).inputs(), storage.glob(f"{folder}/graphs-v1/*/*.npy")
        raytune_vlm.cache(folder, max_size="0")
        assert arrays and all(map(storage.exists, arrays))
    raytune_vlm.cache(folder, max_size="0")
    assert storage.listing(folder, recursive=True) == [] and ready_for(recipe).inputs() == inputs


def test_age_counts_from_the_last_use_and_only_the_caches_own_files_go(recipes, folder, tmp_path):
    ran(recipes, "first", "second")
    names = "mlflow.db", "splits-v1/train.json", f"features-v1/{'a' * 32}.npy", f"shards-v1/.{'b' * 32}.part"
    others = [tmp_path / "cache" / name for name in names]
    for file in [*others[:3], old_draft := tmp_path / f"cache/shards-v1/.{'c' * 32}.part"]:
        storage.write(str(file), b"x")
    storage.delete(f"{folder}/{claims.FOLDER}")  # as an earlier release left it
    for file in (tmp_path / "cache").rglob("*"):
        os.utime(file, (time.time() - 40 * 86400,) * 2)
    others[3].write_bytes(b"x")
    first = ran(recipes, "first")
    assert raytune_vlm.cache(folder, older_than="6w")["freed"] == 0
    pruned = raytune_vlm.cache(folder, older_than="30d")
    assert {one["job"] for one in pruned["entries"] if not one["in_use"]} == {"first"} and pruned["freed"]
    assert is_whole(first) and not old_draft.exists()
    raytune_vlm.cache(folder, max_size="0")
    assert all(file.exists() for file in others)


@pytest.mark.parametrize("folder", [pytest.param("s3", marks=pytest.mark.slow)], indirect=True)
def test_an_encoder_whose_markers_name_no_images_goes_whole(recipes, folder):
    first = ran(recipes, "second", "first")
    time.sleep(1.1)  # S3 dates files by the second, and the features must be the last to go
    for marker in storage.glob(f"{folder}/features-v2/*/shards/*"):
        storage.write(marker, b"")
    sizes = {(one["job"], one["kind"]): one["bytes"] for one in raytune_vlm.cache(folder)["entries"]}
    raytune_vlm.cache(folder, max_size=f"{sizes['first', 'features'] - 1}B")
    assert storage.listing(first.sets["train"][0].features, recursive=True) == []


@pytest.mark.parametrize(("owner", "holds"), [("dead", False), ("expired", False), ("renewed", True)])
def test_a_claim_lasts_as_long_as_its_process(recipes, folder, owner, holds):
    ran(recipes, "first")
    (ended := subprocess.Popen([sys.executable, "-c", ""])).wait()
    elsewhere = {"host": "another", "expires": time.time() + (60 if holds else -1)}
    claim = {"job": "j", "time": 0, "used": [], "held": ["shards-v1"], "owner": owners.this_process()}
    claim["owner"] |= {"pid": ended.pid} if owner == "dead" else elsewhere
    checksums.write_json(f"{folder}/{claims.FOLDER}/running-1.json", claim)
    assert bool(raytune_vlm.cache(folder, max_size="0")["bytes"]) == holds


def test_a_job_waits_for_pruning_to_end_before_it_looks(recipes, folder):
    (pruning := claims.Claim(folder, "cache", print, claims.PRUNING)).write()
    waiting = threading.Event()

    def read():
        with claims.claimed(folder, "first", lambda event: waiting.set()):
            ready_for(recipes["first"])

    (reader := threading.Thread(target=read)).start()
    assert waiting.wait(60) and not storage.exists(f"{folder}/shards-v1")
    pruning.end()
    reader.join()
    assert storage.glob(f"{folder}/shards-v1/*.rows.parquet")


def test_a_cache_inside_the_data_is_no_data(recipe, tmp_path):
    tiny.write_chats(tmp_path / "data", "train", 6)
    source = {"path": str(tmp_path / "data"), "format": "messages"}
    recipe["data"] = {"train": [source], "cache": str(tmp_path / "data/cache")}
    assert raytune_vlm.check(recipe)["splits"] == raytune_vlm.check(recipe)["splits"]
    assert storage.listing(f"{tmp_path}/data/cache/{claims.FOLDER}")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_size": "50"}, "--max-size: cannot read '50'"),
        ({"max_size": "-1GB"}, "--max-size: cannot read"),
        ({"older_than": "1m"}, "--older-than: cannot read '1m'"),
        ({"dry_run": True}, "goes with"),
        ({"folder": "absent", "max_size": "0"}, "there is no .*absent"),
        ({"folder": ".", "max_size": "0"}, "is no cache"),
    ],
)
def test_what_cannot_be_meant_is_refused(given, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match=message):
        raytune_vlm.cache(**given)


@pytest.mark.slow
def test_the_command_finds_a_recipes_cache(recipes, folder, tmp_path):
    raytune_vlm.check(recipes["first"])
    file = write_recipe(recipes["first"], tmp_path / "r.yaml")
    assert recipes["first"]["output"] in command("cache", file)
    assert f"0 B in {folder}" in command("cache", file, "--max-size", "0 GiB")
