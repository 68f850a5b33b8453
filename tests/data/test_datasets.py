"""Data sets: on a mock hub, saved to disk, as folders of images and as WebDataset tars."""

import io
import json
import pickle
import tarfile

import datasets
import pytest
import yaml
from huggingface_hub import constants
from PIL import Image

from raytune_vlm.data import tables
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.settings import Source
from raytune_vlm.errors import EmptyRecord, UserError
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks.sources import source_units
from tests.data.test_tables import ROWS, lines
from tests.hub import NEW, OLD


def png(width):
    Image.new("RGB", (width, 4)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return str(folder)


def units_of(**source):
    return list(source_units(Source(format="pairs", **source), []))


def records(units):
    return [record for unit in units for _, record in unit.read()]


def read(**source):
    return records(units_of(**source))


def widths(units, key="image"):
    return [ImageReader(one.file.rpartition("/")[0]).load(row[key]).width for one in units for _, row in one.read()]


def card(**keys):
    return f"---\n{yaml.safe_dump(keys)}---\n".encode()


def two_configurations(rows):
    configs = [
        {"config_name": name, "data_files": [{"split": one, "path": f"{name}/{one}-*"} for one in ("train", "test")]}
        for name in ("en", "de")
    ]
    files = {
        f"{name}/{split}-0.jsonl": lines([{"prompt": name + split}])
        for name in ("en", "de")
        for split in ("train", "test")
    }
    return files | {
        "README.md": card(configs=configs),
        "en/train-0.jsonl": lines(rows[:1]),
        "en/train-1.jsonl": lines(rows[1:]),
    }


def test_a_hub_set_by_configuration_split_and_revision(mock_hub, monkeypatch):
    mock_hub.commits = {NEW: two_configurations(ROWS), OLD: two_configurations(ROWS[::-1])}
    source, expected = (
        {"dataset": "me/set", "config": "en", "split": "train"},
        [row | {"split": "train"} for row in ROWS],
    )
    assert read(**source) == expected
    assert mock_hub.fetched == ["README.md", "en/train-0.jsonl", "en/train-1.jsonl"]
    assert read(**source, revision="v1") == read(**source, revision=OLD) == expected[::-1]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read(**source) == expected
    with pytest.raises(UserError, match=r"did not give de/test-0\.jsonl"):
        read(dataset="me/set", config="de", split="test")


def test_another_node_fetches_the_same_commit_and_its_images(mock_hub, tmp_path):
    table = lines([{"file_name": "a.png", "text": "b.png"}, {"file_name": "more/b.png", "text": "x"}])
    images = {"train/a.png": png(5), "train/more/b.png": png(6), "train/b.png": png(7), "test/c.png": png(8)}
    mock_hub.commits = {NEW: {"train/metadata.jsonl": table, **images}}
    units = units_of(dataset="me/set", split="train")
    assert mock_hub.fetched == ["train/metadata.jsonl"] and len(pickle.dumps(units)) < 2000
    (tmp_path / "driver").rename(tmp_path / "elsewhere")
    mock_hub.move_to("worker")
    assert widths(units, "file_name") == [5, 6] and records(units)[0]["text"] == "b.png"


def test_a_hub_set_of_class_folders(mock_hub):
    mock_hub.commits = {NEW: {"cat/a.png": png(5), "dog/a.png": png(6)}}
    units = units_of(dataset="me/set")
    assert dict(zip((row["label"] for row in records(units)), widths(units), strict=True)) == {"cat": 5, "dog": 6}


def test_classes_that_only_the_card_names_and_a_split_column_of_its_own(mock_hub):
    features = [{"name": "label", "dtype": {"class_label": {"names": {"0": "no", "1": "yes"}}}}]
    table = b"label,split\n1,test\n0,restval\n"
    mock_hub.commits = {NEW: {"README.md": card(dataset_info={"features": features}), "test.csv": table}}
    assert read(dataset="me/set", split="test") == [
        {"label": "yes", "split": "test"},
        {"label": "no", "split": "test", "original_split": "restval"},
    ]


def test_a_cache_without_a_list_of_files_is_read_with_a_warning(mock_hub, tmp_path, monkeypatch):
    write(tmp_path / "driver/datasets--me--set", {"refs/main": NEW.encode(), f"snapshots/{NEW}/a.jsonl": lines(ROWS)})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    *rows, warning = read(dataset="me/set")
    assert rows == ROWS and "may not be all" in str(warning)


def one_configuration(**keys):
    return {"README.md": card(configs=[{"config_name": "default", **keys}]), "a.json": b"[]"}


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        (two_configurations(ROWS), {}, "needs a `config`: en, de"),
        (two_configurations(ROWS), {"config": "eng"}, "did you mean 'en'"),
        (two_configurations(ROWS), {"config": "en"}, "needs a `split`: train, test"),
        (two_configurations(ROWS), {"config": "en", "split": "validation"}, "has no split 'validation'"),
        ({}, {"revision": "v9"}, "did not give the revision 'v9'"),
        ({}, {"dataset": "me/other"}, "did not give the revision 'main' of 'me/other'"),
        ({"README.md": b"Hello"}, {}, "has no data files"),
        ({"set.py": b"", "a.jsonl": b""}, {}, "no code from the hub is run"),
        ({"a.zip": b""}, {}, "only a.zip"),
        (one_configuration(data_files="../a.json"), {}, "outside the data set"),
        (one_configuration(data_files=["a.json", "b.json"]), {}, "did not give b.json"),
        (one_configuration(field="test"), {}, "sets `field`"),
    ],
)
def test_a_hub_set_that_cannot_be_read_says_why(mock_hub, files, source, message):
    mock_hub.commits = {NEW: files}
    with pytest.raises(UserError, match=message):
        read(**{"dataset": "me/set", **source})


def test_a_data_set_in_a_recipe():
    def recipe(**source):
        return load_recipe({"model": {"name": "m"}, "data": {"train": [{"format": "pairs", **source}]}})

    named = recipe(dataset="me/set", config="en")
    assert load_recipe(named) == named and named.paths()["data.train.0.path"] == "hub://me/set"
    assert load_recipe(named, ["data.train.0.dataset=me/other"]).data.train[0].path == "hub://me/other"
    assert load_recipe(named, ["data.train.0.revision=v1"]).identity() == named.identity()
    assert named.data.train[0].for_shards() == recipe(path="a.json").data.train[0].for_shards()
    for source, message in [
        ({}, "path is required"),
        ({"path": "a", "dataset": "me/set"}, "not both"),
        ({"path": "a", "config": "en"}, "not for a path"),
        ({"dataset": "../set"}, "dataset"),
    ]:
        with pytest.raises(UserError, match=message):
            recipe(**source)
    with pytest.raises(UserError, match="download the data set"):
        tables.find_files(named.data.train[0].path)


def test_a_set_saved_to_disk(tmp_path):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    columns = {"image": [{"bytes": png(width), "path": None} for width in (5, 6, 7)], "label": [1, 0, 1]}
    whole = datasets.Dataset.from_dict(columns, features)
    datasets.DatasetDict(train=whole, valid=whole.select([1])).save_to_disk(
        tmp_path, num_shards={"train": 2, "valid": 1}
    )
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"label": 0})  # leaves a cache beside the data
    for units in (units_of(path=str(tmp_path), split="train"), units_of(path=str(tmp_path / "train"))):
        assert widths(units) == [5, 6, 7] and [row["label"] for row in records(units)] == ["dog", "cat", "dog"]
    assert widths(units_of(path=str(tmp_path / "train/*"))) == [5, 6, 7]
    (row,) = read(path=str(tmp_path), split="validation")
    assert (row["label"], row["split"]) == ("cat", "validation")
    with pytest.raises(UserError, match="needs a `split`: train, valid"):
        read(path=str(tmp_path))
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"00001-of-00002\.arrow is missing"):
        read(path=str(tmp_path), split="train")


def test_a_folder_of_images_with_metadata(tmp_path):
    files = {"train/metadata.csv": b"file_name\na.png\n", "val/metadata.jsonl": lines([{"file_name": "a.png"}])}
    path = write(tmp_path, files | {"train/a.png": png(5), "val/a.png": png(6)})
    units = units_of(path=path, split="validation")
    assert widths(units, "file_name") == [5, 6] and [row["split"] for row in records(units)] == ["train", "validation"]
    assert "the splits train, val are read as one" in str(read(path=path)[-1])


def test_class_folders(tmp_path):
    images = {f"train/{name}/{at}.png": png(width) for name, width in (("cat", 5), ("dog", 6)) for at in range(8)}
    path = write(tmp_path, images | {"test/0.png": png(7)})
    units = units_of(path=path, split="train")
    labels = [row["label"] for row in records(units)]
    assert sorted(zip(labels, widths(units), strict=True)) == [("cat", 5)] * 8 + [("dog", 6)] * 8
    assert set(labels[:8]) == {"cat", "dog"} and len(read(path=f"{path}/train")) == 16
    assert read(path=path, split="test") == [
        {"id": "test/0.png", "image": "test/0.png", "label": None, "split": "test"}
    ]
    with pytest.raises(UserError, match="needs a `split`: test, train"):
        read(path=path)
    write(tmp_path, {"spare/0.png": png(7)})
    left = read(path=path, split="test")[-1]
    assert isinstance(left, EmptyRecord) and "in no split's folder" in str(left)


def tar(file, members):
    with tarfile.open(file, "w:gz" if file.suffix == ".gz" else "w") as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return str(file)


def test_a_webdatasets_members_become_fields(tmp_path):
    members = {
        "./x/a.png": png(5),
        "./x/._a.png": b"",
        "./x/a.json": json.dumps(ROWS[0]).encode(),
        "./x/a.pkl": pickle.dumps([1]),
        "b.0.png": png(6),
        "b.1.png": png(7),
        "b.json": b'{"images": ["b.1.png", "b.0.png"], "id": 4}',
        "b.answer.txt": b"Two.\n",
        "b.cls": b"3",
        "c.json": b"{",
        "d.png": png(5),
        "d.json": b'{"images": ["d.png", "e.png"]}',
    }
    tar(tmp_path / "0.tar", members.items())
    first, second, broken, short = read(path=str(tmp_path))
    assert first == {"id": "x/a", **ROWS[0], "pkl": pickle.dumps([1]), "image": {"bytes": png(5), "path": "a.png"}}
    assert [cell["bytes"] for cell in second.pop("image")] == [png(7), png(6)]
    assert second == {"id": 4, "answer": "Two.", "cls": "3"}
    assert "c.json is not valid JSON" in str(broken) and "names 2 image(s), and it has 1" in str(short)


@pytest.mark.parametrize("name", ["0.tar", "0.tar.gz"])
def test_a_tars_units_are_read_apart(tmp_path, name):
    members = [(f"{'long/' * 30}{at}.{kind}", b"%d" % at) for at in range(1030) for kind in ("txt", "cls")]
    first, second = units = units_of(path=tar(tmp_path / name, members))
    assert [(at, row["txt"], row["cls"]) for at, row in second.read()] == [
        (n + 1, f"{n}", f"{n}") for n in range(1024, 1030)
    ]
    assert len(records([first])) == 1024 and len(pickle.dumps(units)) < 2000


def test_a_tar_that_would_lose_members_is_refused(tmp_path):
    with pytest.raises(UserError, match="members of 'a' lie apart"):
        read(path=tar(file := tmp_path / "0.tar", [("a.txt", b"1"), ("b.txt", b"2"), ("a.png", png(5))]))
    whole = file.read_bytes()
    for content, message in [
        (whole[:1024], "cut short"),
        (whole[:600], "not a readable tar"),
        (b"", "not a readable tar"),
    ]:
        file.write_bytes(content)
        with pytest.raises(UserError, match=message):
            read(path=str(file))
