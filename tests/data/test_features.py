"""The feature cache's blobs, on a disk and in a store, and beside the files of version 1."""

import numpy as np
import pyarrow as pa
import pytest

import raytune_vlm
from raytune_vlm import storage
from raytune_vlm.data import blobs
from raytune_vlm.data.features import FeatureStore
from raytune_vlm.data.images import Picture
from raytune_vlm.data.shards import Row, ShardImages, write_shard
from raytune_vlm.errors import RunError
from raytune_vlm.settings import fingerprint
from tests.harness import ROOT
from tests.test_storage import bucket, server  # noqa: F401

KEYS = [fingerprint(number) for number in range(12)]


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def cache(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path / "cache")


def shard_of(cache, keys):
    rows = [Row({}, 1, "g", images=[Picture(key, key.encode(), 1, 1)], id=key) for key in keys]
    return write_shard(storage.join(cache, "shards-v1"), rows, pa.schema([]))


def encoded(key):
    return {"features": np.full((10, 25), int(key[:4], 16), np.float32)}


def build(store, shards):
    """Returns the images that had to be encoded."""
    missing = [shard for shard in shards if shard.digest in store.uncovered(shards)]
    writer, lacking = blobs.BlobWriter(store.blobs), [key for _, keys in store.lacking(missing) for key in keys]
    for key in lacking:
        writer.add({key: blobs.entry_of(key, encoded(key))})
    writer.flush()
    store.cover(missing)
    assert not store.uncovered(shards)
    return lacking


def read_all(store, shards):
    for shard in shards:
        for key in ShardImages(shard.uri).keys:
            np.testing.assert_equal(store.get(key, shard), encoded(key))


def test_images_are_encoded_once_into_few_files_and_read_one_at_a_time(cache, monkeypatch):
    monkeypatch.setattr(blobs, "BLOB_BYTES", 4000)
    store, shards = FeatureStore.of(cache, "e"), [shard_of(cache, KEYS[at : at + 6]) for at in (0, 3, 6)]
    assert build(store, shards[:2]) == KEYS[:9] and build(store, shards) == KEYS[9:] and not store.uncovered(shards)
    assert len(storage.glob(f"{store.folder}/blobs/*.bin")) == 4
    sizes, read_range = [], storage.read_range
    monkeypatch.setattr(storage, "read_range", lambda *given: sizes.append(len(part := read_range(*given))) or part)
    monkeypatch.setattr(storage, "listing", None)
    read_all(store, shards)
    assert len(sizes) == 18 and max(sizes) < 1300


@pytest.mark.parametrize("harm", ["cut", "swapped", "deleted"])
def test_one_failure_mends_every_shard_that_a_blob_served(cache, monkeypatch, harm):
    monkeypatch.setattr(blobs, "BLOB_BYTES", 4000)
    store, shards = FeatureStore.of(cache, "e"), [shard_of(cache, KEYS[at : at + 2]) for at in range(0, 12, 2)]
    build(store, shards)
    first, second, _ = sorted(storage.glob(f"{store.folder}/blobs/*.bin"))
    storage.write(first, b"x" if harm == "cut" else storage.read(second))
    if harm == "deleted":
        storage.delete(first)
    with pytest.raises(RunError, match=f"{storage.name(first)} is damaged or gone"):
        store.get(KEYS[1], shards[0])
    assert build(store, shards) == KEYS[:4]
    read_all(store, shards)


def test_a_blob_without_its_index_counts_for_nothing_and_is_pruned(cache):
    store, shards = FeatureStore.of(cache, "e"), [shard_of(cache, KEYS[:2])]
    store.put(KEYS[0], encoded(KEYS[0]))
    assert store.has(KEYS[0]) and not store.has(KEYS[1])
    storage.delete(storage.glob(f"{store.folder}/blobs/*.json")[0])
    assert build(store, shards) == KEYS[:2]
    assert raytune_vlm.cache(cache, max_size="0")["bytes"] == 0 and not storage.listing(store.folder, recursive=True)


def test_features_of_version_1_stay_where_they_are_unless_a_shard_has_new_images_too(cache):
    storage.copy_folder(str(stored := ROOT / "tests/stored/9fc075d/cache/features-v1"), f"{cache}/features-v1")
    (encoder,), old = storage.listing(str(stored)), sorted(file.stem for file in stored.glob("*/*/*.safetensors"))
    store, same, mixed = FeatureStore.of(cache, encoder), shard_of(cache, old), shard_of(cache, [old[0], KEYS[0]])
    expected = store.get(old[0], same)
    assert build(store, [same, mixed]) == KEYS[:1] and [key for key, _ in store.blobs.places()] == [old[0], KEYS[0]]
    storage.write(f"{cache}/features-v1/{encoder}/{old[0][:2]}/{old[0]}.safetensors", b"x")
    np.testing.assert_equal(store.get(old[0], mixed), expected)
    storage.write(f"{cache}/features-v1/{encoder}/{old[1][:2]}/{old[1]}.safetensors", b"x")
    with pytest.raises(RunError, match=f"{old[1]}.safetensors is damaged"):
        store.get(old[1], same)
    assert build(store, [same]) == old[1:2]
    for blob in storage.glob(f"{store.folder}/blobs/*.bin"):
        storage.write(blob, b"x")
    assert store.get(old[2], same)


def test_blobs_without_a_manifest_serve_from_a_cache_that_is_only_read(tmp_path, monkeypatch):
    store, shards = FeatureStore.of(str(tmp_path), "e"), [shard_of(str(tmp_path), KEYS[:2])]
    store.blobs.write({key: blobs.entry_of(key, encoded(key)) for key in KEYS[:2]})

    def refuse(uri, content):
        raise PermissionError(uri)

    monkeypatch.setattr(storage, "write", refuse)
    assert not store.uncovered(shards)
    read_all(store, shards)
