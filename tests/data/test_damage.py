"""Damage to any file of the cache is noticed, and the file is made again."""

import os
import shutil

import pyarrow as pa
import pytest

from raytune_vlm import storage
from raytune_vlm.data import shards
from raytune_vlm.data.blobs import Blobs
from raytune_vlm.data.features import FeatureStore
from raytune_vlm.data.images import Picture
from raytune_vlm.errors import RunError
from raytune_vlm.storage import checksums
from raytune_vlm.tasks.graph.cache import store
from raytune_vlm.tasks.reading import Reading
from tests import graphs, tiny
from tests.harness import ROOT, cache_features, fit, ready_for


def flipped(content, at=None):
    at = len(content) // 2 if at is None else at
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:-64] + bytes(64),
    "flipped": flipped,
}


def spoil_unseen(file):
    """As a failing disk does: the size and the time stay."""
    before = file.stat()
    file.write_bytes(flipped(file.read_bytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def own(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("raytune_vlm.data.tables.UNIT_RECORDS", 6)
    source = {"path": tiny.write_chats(tmp_path / "data", "train", 12), "format": "messages"}
    data = {"train": [source], "validation_share": 0.3, "cache": str(tmp_path / "cache")}
    return recipe | {
        "data": data,
        "train": recipe["train"] | {"epochs": 1},
        "fast": {"features": True},
    }


def prepared(recipe):
    cache_features(ready := ready_for(recipe))
    return ready


def features_of(sets):
    return {
        key: FeatureStore(one.features).get(key, shard)["features"].tobytes()
        for one in (*sets["train"], *sets["validation"])
        for shard in one.shards
        for key in shards.ShardImages(shard.uri).keys
    }


def contents(folder, pattern):
    return {file: file.read_bytes() for file in folder.rglob(pattern)}


@pytest.mark.parametrize("damage", DAMAGE)
def test_each_kind_of_file_is_rebuilt_at_the_start(own, tmp_path, damage):
    sets, cache = prepared(own).sets, tmp_path / "cache"
    features = features_of(sets)
    sound = contents(cache, "*.parquet") | contents(cache, "splits-v2/*")
    for patterns in ("*.rows.parquet *.bin", "*.images.parquet splits-v2/* blobs/*.json", "manifests/* shards/*"):
        for pattern in patterns.split():
            found = contents(cache, pattern)
            assert found
            for file, content in found.items():
                file.write_bytes(DAMAGE[damage](content))
        assert prepared(own).sets == sets and sound == {file: file.read_bytes() for file in sound}
        assert features_of(sets) == features


def test_a_run_on_damaged_features_and_untuned_scores_has_the_same_results(own, tmp_path):
    first = fit(own, "eval.generate=false")
    for file, content in (contents(tmp_path / "cache", "*.bin")).items():
        file.write_bytes(DAMAGE["zeroed"](content))
    (scores,) = tmp_path.glob("cache/scores-v2/*")
    scores.write_text(scores.read_text().replace('"loss":', '"loss":1'))
    again = fit(own, "eval.generate=false")
    assert again.curve() == first.curve() and again.result["before"] == first.result["before"]


def test_damage_that_leaves_size_and_time_stops_the_reader_and_is_rebuilt_next(own, tmp_path):
    sets = prepared(own).sets
    uri = sets["train"][0].shards[0].uri
    keys = shards.ShardImages(uri).keys
    for pattern, read in {
        f"{storage.name(uri)}.rows.parquet": lambda: shards.read_rows(uri),
        f"{storage.name(uri)}.images.parquet": lambda: list(map(shards.ShardImages(uri).read, keys)),
        next(tmp_path.rglob("*.bin")).name: lambda: features_of(sets),
    }.items():
        expected = read()
        spoil_unseen(next(tmp_path.rglob(pattern)))
        with pytest.raises(RunError, match=f"{pattern} is damaged or gone; run the command again"):
            read()
        prepared(own)
        assert read() == expected


def test_no_flipped_bit_changes_what_a_shard_gives(tmp_path):
    rows = [shards.Row({}, 1, "g", images=[Picture(key, key.encode() * 9, 1, 1)], id=key) for key in "ab"]
    shard = shards.write_shard(str(tmp_path), rows, pa.schema([]))
    reads = {"rows": lambda: shards.read_rows(shard.uri).to_pylist()}
    reads["images"] = lambda: [
        (key, images.read(key)) for images in [shards.ShardImages(shard.uri)] for key in images.keys
    ]
    for part, read in reads.items():
        ((file, content),), expected, noticed = contents(tmp_path, f"*.{part}.parquet").items(), read(), 0
        for at in range(0, len(content), 1 if part == "images" else 7):
            file.write_bytes(flipped(content, at))
            try:
                assert read() == expected
            except RunError:
                noticed += 1
        assert noticed > 100


def test_a_copied_cache_is_verified_once_and_a_warm_start_reads_no_shard_or_feature(own, tmp_path, monkeypatch):
    prepared(own)
    own["data"]["cache"] = str(shutil.copytree(tmp_path / "cache", tmp_path / "copy", copy_function=shutil.copy))
    monkeypatch.setattr(Reading, "run", None)
    monkeypatch.setattr(Blobs, "write", None)
    opened, open_file = [], storage.open_file
    monkeypatch.setattr(storage, "open_file", lambda uri: opened.append(uri) or open_file(uri))
    for verified in ({"parquet", "bin"}, set()):
        opened.clear()
        assert prepared(own).sets["train"][0].features
        assert {uri.rpartition(".")[2] for uri in opened if "/copy/" in uri} & {"parquet", "bin"} == verified


def test_files_of_earlier_releases_are_read_without_checksums(own, tmp_path, monkeypatch):
    cache = shutil.copytree(ROOT / "tests/stored/9fc075d/cache", tmp_path / "earlier")
    features = FeatureStore(str(next(cache.glob("features-v1/*"))))
    for file in cache.glob("shards-v1/*.rows.parquet"):
        keys = shards.read_rows(uri := str(file).removesuffix(".rows.parquet"))["images"].combine_chunks().values
        assert len(keys) and all(shards.ShardImages(uri).read(key) and features.get(key) for key in keys.to_pylist())
    sets = ready_for(own).sets
    for file in tmp_path.glob("cache/shards-v1/manifests/*"):
        entry = {key: value for key, value in checksums.read_json(str(file)).items() if key != "stored"}
        file.unlink() if "entries" in entry else storage.write_json(str(file), entry)
    monkeypatch.setattr(Reading, "run", None)
    assert ready_for(own).sets == sets


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_stored_graph_is_rebuilt(tmp_path, damage):
    recipe = graphs.recipe_on(tmp_path, graphs.write_club(tmp_path / "club"), "edge_list", ["train"], level="node")
    inputs, folder = ready_for(recipe).inputs(), tmp_path / "cache/graphs-v1"
    sound = contents(folder, "*.*")
    for pattern in ("0.npy", "manifest.json", "surveys-v2/*"):
        file = next(folder.rglob(pattern))
        file.write_bytes(DAMAGE[damage](sound[file]))
        assert ready_for(recipe).inputs() == inputs and contents(folder, "*.*") == sound
    spoil_unseen(file := next(folder.rglob("0.npy")))
    store._opened.clear()  # as in a loader's process
    with pytest.raises(RunError, match="is damaged or gone"):
        store.open_stored(recipe["data"]["cache"], file.parent.name)
