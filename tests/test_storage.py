"""One list of tests for a disk and for S3, and the requests that S3 is spared."""

import io
import json
import os
import re
import tracemalloc
import urllib.request
import uuid
from contextlib import contextmanager

import pytest
from PIL import Image

from raytune_vlm import storage
from raytune_vlm.data.split import hold_out
from raytune_vlm.errors import UserError
from raytune_vlm.storage import join, listings, publishing, s3
from raytune_vlm.tasks import manifests, reading
from tests import services
from tests.harness import cache_features, ready_for

slow = pytest.mark.slow
STORES = ["disk", *(pytest.param(kind, marks=slow) for kind in ("s3", "s3 with options", "s3 without boto3"))]
TREE = [
    "1.jsonl",
    "a/test/1.jsonl",
    "a/train/1.jsonl",
    "a/train/22.jsonl",
    "a/train/.3.jsonl",
    "a/train/deep/4.jsonl",
    "a/train-2/5.jsonl",
    "b/c/train/6.jsonl",
    ".hidden/train/7.jsonl",
    "split=train/8 é+%.csv",
    "train/9.jsonl",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    process, variables = services.start_s3(folder)
    yield variables, folder / "s3.log"
    process.stop()


@pytest.fixture
def bucket(server, monkeypatch):
    for name, value in server[0].items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def requests(server):
    """Gives a list that holds the block's requests once it ends."""

    @contextmanager
    def during():
        made, start = [], server[1].stat().st_size
        yield made
        made += re.findall(r"((?:GET|HEAD|PUT|POST|DELETE) \S+) HTTP", server[1].read_bytes()[start:].decode())

    return during


@pytest.fixture(params=STORES)
def root(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return str(tmp_path / "root")
    uri = request.getfixturevalue("bucket")
    if request.param == "s3 with options":
        uri += f"?endpoint_override={os.environ['AWS_ENDPOINT_URL'].removeprefix('http://')}&scheme=http"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{services.free_port()}")  # where lost options lead
    if request.param == "s3 without boto3":
        monkeypatch.setattr(s3, "_bucket", lambda store: None)
    return uri


def put(root, names):
    storage.for_each(lambda name: storage.write(join(root, name), name.encode()), names)
    return [join(root, name) for name in names]


GLOBS = {
    "*.jsonl": ["1.jsonl"],
    "**/train/*.jsonl": ["a/train/1.jsonl", "a/train/22.jsonl", "b/c/train/6.jsonl", "train/9.jsonl"],
    "*/train/*.jsonl": ["a/train/1.jsonl", "a/train/22.jsonl"],
    "a/train/**/*.jsonl": ["a/train/1.jsonl", "a/train/22.jsonl", "a/train/deep/4.jsonl"],
    "**/**/1.jsonl": ["1.jsonl", "a/test/1.jsonl", "a/train/1.jsonl"],
    "a/t*/?.jsonl": ["a/test/1.jsonl", "a/train-2/5.jsonl", "a/train/1.jsonl"],
    "a/*/[!1]*.jsonl": ["a/train-2/5.jsonl", "a/train/22.jsonl"],
    "a/train/.*": ["a/train/.3.jsonl"],
    ".hidden/**/*.jsonl": [".hidden/train/7.jsonl"],
    "**/.h*/*/*": [".hidden/train/7.jsonl"],
    "b/**": ["b", "b/c", "b/c/train", "b/c/train/6.jsonl"],
    "[1t]*/**": ["train", "train/9.jsonl"],
    "a/tr*": ["a/train", "a/train-2"],
    "**.jsonl": ["1.jsonl"],
    "s*=tr?in/*.csv": ["split=train/8 é+%.csv"],
    "train/9.jsonl": ["train/9.jsonl"],
    "?/c/*=*": [],
    "*.JSONL": [],
    "1.jsonl/*": [],
    "absent/**": [],
}


def test_globs(root, monkeypatch):
    put(root, TREE)
    for few in (32, 0):  # folder by folder, and from one listing
        monkeypatch.setattr(listings, "_FEW_FOLDERS", few)
        found = {pattern: storage.glob(join(root, pattern)) for pattern in GLOBS}
        assert found == {pattern: [join(root, name) for name in names] for pattern, names in GLOBS.items()}


def test_a_folder_that_exists_is_no_pattern(root):
    uris = put(root, ["exp[1]/a.jsonl", "exp1/b.jsonl"])
    assert [storage.glob(join(root, folder, "*.jsonl")) for folder in ("exp[1]", "exp[12]")] == [uris[:1], uris[1:]]


def test_listings_and_folder_copies_leave_out_hidden_files(root, tmp_path):
    put(root, TREE)
    shown = sorted(name for name in TREE if "/." not in f"/{name}")
    assert storage.listing(root) == ["1.jsonl", "a", "b", "split=train", "train"]
    assert storage.listing(root, recursive=True) == shown
    assert storage.listing(join(root, "a/train/")) == ["1.jsonl", "22.jsonl", "deep"]
    assert storage.listing(join(root, ".hidden"), recursive=True) == ["train/7.jsonl"]
    storage.copy_folder(root, str(tmp_path / "copy"))
    files = [file for file in (tmp_path / "copy").rglob("*") if file.is_file()]
    assert sorted(file.read_text() for file in files) == shown


def test_every_name_leads_to_its_file(root):
    uris = put(root, TREE)
    assert [storage.read(uri).decode() for uri in uris] == TREE
    assert [size for size, _ in storage.stamps(uris)] == [len(name.encode()) for name in TREE]
    assert storage.stamps(uris) == [storage.stamps([uri])[0] for uri in uris]
    assert storage.name(uris[-2]) == "8 é+%.csv" and storage.parent(uris[-2]) == join(root, "split=train")
    for detour in ("a/../1.jsonl", "./1.jsonl", "a//test/../../1.jsonl"):
        with storage.open_file(uri := join(root, detour)) as file:
            assert file.read() == storage.read(uri) == b"1.jsonl"
        assert storage.stamps([uri, uris[0]]) == storage.stamps(uris[:1]) * 2


@pytest.mark.parametrize("name", ["absent", "absent/file", "folder/file/below", "fold", "folder"])
def test_what_is_not_a_file(root, name):
    (file,), uri, folder = put(root, ["folder/file"]), join(root, name), name == "folder"
    assert storage.exists(uri) == storage.is_folder(uri) == folder
    assert storage.read_json(uri) is None and storage.listing(uri) == ["file"] * folder and not storage.listing(file)
    assert storage.stamps([uri]) == storage.stamps([uri, file])[:1] == [[None, None]]
    for reader in (storage.read, storage.open_file, storage.digest, lambda source: storage.copy(source, file)):
        with pytest.raises(FileNotFoundError):
            reader(uri)
    assert storage.read(file) == b"folder/file"


def test_a_delete_takes_a_file_or_a_whole_folder_and_nothing_else(root):
    uris = put(root, TREE)
    for name in ("a/train", "train/9.jsonl", "absent", "a/tes", "1.jsonl/below"):
        storage.delete(join(root, name))
    gone = [name.startswith(("a/train/", "train/")) for name in TREE]
    assert [not storage.exists(uri) for uri in uris] == gone
    assert storage.listing(join(root, "a")) == ["test", "train-2"] and storage.is_folder(join(root, "train"))


class Breaking(io.BytesIO):
    """A source that fails in its last quarter."""

    def __init__(self, size, error):
        super().__init__(bytes(size))
        self.limit, self.error = size * 3 // 4, error

    def read(self, size=-1):
        if size < 0 or self.tell() + size > self.limit:
            raise self.error
        return super().read(size)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_write_or_copy_publishes_nothing(root, monkeypatch, error):
    def lines():
        yield {"line": 1}
        raise error

    (earlier,) = put(root, ["earlier"])
    for uri in (earlier, join(root, "new")):
        with pytest.raises(error):
            storage.write_lines(uri, lines())
        for size in (100, 2 * publishing.BLOCK):
            with pytest.raises(error), monkeypatch.context() as patch:
                patch.setattr(storage, "open_file", lambda _, size=size: Breaking(size, error))
                storage.copy("source", uri)
    assert storage.read(earlier) == b"earlier"
    assert storage.glob(join(root, "*")) + storage.glob(join(root, ".*")) == [earlier]
    if not storage.is_local(root) and s3.find(root) and "?" not in root:
        with urllib.request.urlopen(f"{os.environ['AWS_ENDPOINT_URL']}/bucket?uploads") as unfinished:
            assert b"<Upload>" not in unfinished.read()


def test_a_large_file_is_written_and_copied_whole(root):
    first, second = put(root, ["first", "second"])
    storage.write_lines(first, (str(digit) * (publishing.BLOCK // 8) for digit in range(9)))
    storage.copy(first, second)
    assert [json.loads(line)[-1] for line in storage.read(second).splitlines()] == list("012345678")
    assert storage.digest(first) == storage.digest(second) and not storage.glob(join(root, ".*"))
    storage.write(first, b"")
    assert storage.read(first) == b"" and storage.stamps([first])[0][0] == 0


@slow
def test_an_upload_holds_only_part_of_its_file_in_memory(bucket, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(size := 192 << 20)
    tracemalloc.start()
    try:
        storage.copy(file.name, bucket)
        assert tracemalloc.get_traced_memory()[1] < 0.7 * size == 0.7 * storage.info(bucket).size
    finally:
        tracemalloc.stop()
        storage.delete(bucket)


@slow
def test_a_write_that_cannot_be_whole_or_has_no_bucket_says_so(bucket, monkeypatch):
    with pytest.raises(OSError, match=r"s3://absent/file.*bucket does not exist"):
        storage.write("s3://absent/file", b"")
    monkeypatch.setattr(s3, "_bucket", lambda store: None)
    monkeypatch.setattr(publishing, "_MOVE_LIMIT", 1)
    with pytest.raises(UserError, match="needs boto3"):
        storage.write(bucket, b"12")
    assert not storage.exists(bucket)


@slow
def test_stamps_cost_what_the_files_do_and_not_what_lies_around_them(bucket, requests, monkeypatch):
    monkeypatch.setattr(s3, "_PAGE_KEYS", 10)
    uris = put(bucket, [f"{number:03}" + "x" * (number % 3) for number in range(300)])
    expected = dict(zip(uris, storage.stamps(uris), strict=True))
    assert [size for size, _ in expected.values()] == [3, 4, 5] * 100
    for some, most in [(uris, 31), (uris[200:230], 4), (uris[::100], 3), ([*uris[:20], *uris[-20:]], 6)]:
        with requests() as made:
            assert storage.stamps(some) == [expected[uri] for uri in some]
        assert 0 < len(made) <= most
    with requests() as made:
        assert storage.stamps(uris[::5]) == [expected[uri] for uri in uris[::5]]
    assert sum("list-type" in one for one in made) <= 4
    with requests() as made, storage.looking_ahead():
        assert [storage.stamps([uri])[0] for uri in uris[::-10]] == [expected[uri] for uri in uris[::-10]]
    assert sum("list-type" in one for one in made) <= 4
    with requests() as made:
        assert len(storage.glob(join(storage.parent(bucket), "*.jsonl"))) == 0
    assert all("delimiter" in one for one in made if "list-type" in one)


@slow
def test_a_bucket_that_may_not_be_listed_is_asked_file_by_file(bucket, monkeypatch):
    from botocore.exceptions import ClientError

    def refuse(**_):
        raise ClientError({"ResponseMetadata": {"HTTPStatusCode": 403}}, "ListObjectsV2")

    expected = storage.stamps(uris := put(bucket, TREE))
    monkeypatch.setattr(s3.find(bucket)[0]._client, "list_objects_v2", refuse)
    assert storage.stamps(uris) == expected


def image(side):
    Image.new("RGB", (side, side), side).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def job(recipe, root, monkeypatch, count):
    """Units of two records, each with an image of its own. The last image is missing."""
    monkeypatch.setattr("raytune_vlm.data.tables.UNIT_RECORDS", 2)
    storage.for_each(lambda at: storage.write(join(root, f"images/{at:02}.bmp"), image(8 + at)), range(count - 1))
    records = [{"prompt": "red", "response": "top", "images": [f"images/{at:02}.bmp"]} for at in range(count)]
    storage.write_lines(file := join(root, "train.jsonl"), records)
    data = {"train": [{"path": file, "format": "pairs"}], "cache": join(root, "cache"), "max_rejected": 0.5}
    return recipe | {"data": data, "fast": {"features": True}}


@slow
def test_a_warm_start_makes_a_few_requests_however_many_images_and_shards(recipe, bucket, requests, monkeypatch):
    recipe, share = job(recipe, bucket, monkeypatch, 40), "data.validation_share=0.2"
    with requests() as made:
        cold = ready_for(recipe, share)
    assert not [one for one in made if one.startswith("HEAD") and ".bmp" in one]
    cache_features(cold)
    with requests() as made:
        cache_features(warm := ready_for(recipe, share))
    assert len(made) <= 12 and not [one for one in made if one.startswith("PUT")], made
    assert warm.sets == cold.sets and warm.rejects == cold.rejects and warm.sets["validation"][0].features
    whole = ready_for(recipe)
    sides = [[one.shards for one in side] for side in hold_out(whole.sets["train"], 0.2, whole.recipe.data.split_seed)]
    assert sides == [[one.shards for one in warm.sets[name]] for name in ("train", "validation")]
    assert ready_for(recipe, share, "data.split_seed=7").inputs() != warm.inputs()


@slow
def test_only_the_unit_that_a_change_touches_is_read_again(recipe, root, monkeypatch):
    monkeypatch.setattr(manifests, "_INDEX_UNITS", 2)
    monkeypatch.setattr(manifests, "_FILES_AT_ONCE", 5)
    recipe, run, again = job(recipe, root, monkeypatch, 10), reading.Reading.run, []
    shard = ready_for(recipe).splits.shards("train")[2]
    monkeypatch.setattr(reading.Reading, "run", lambda self: again.append(self.unit.first) or run(self))
    changes = [
        (lambda: storage.write(join(root, "images/02.bmp"), image(50)), [3], 9),
        (lambda: storage.write(join(root, "images/09.bmp"), image(51)), [9], 10),
        (lambda: storage.delete(join(root, "images/00.bmp")), [1], 9),
        (lambda: storage.delete(reading.shards.stored_files(shard)[1]), [5], 9),
        (lambda: [storage.delete(uri) for uri in storage.glob(join(root, "cache/*/manifests/index-*"))], [], 9),
    ]
    for change, units, samples in changes:
        change()
        again.clear()
        assert [ready_for(recipe).counts()["train"] for _ in range(2)] == [samples] * 2 and again == units
    assert len(storage.glob(join(root, "cache/*/manifests/index-v2-*"))) == 2
