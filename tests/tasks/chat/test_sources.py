"""One record gives the same sample, wherever it is kept."""

import gzip
import json

import datasets
import pytest

from raytune_vlm import UserError
from tests.data.test_datasets import card, tar, write
from tests.data.test_tables import lines
from tests.harness import ready_for
from tests.hub import NEW
from tests.tasks.chat.test_formats import exchange

RECORD, EXPECTED = {"question": "what", "answer": "red"}, ([exchange("[1111]what", "red")], [])


@pytest.fixture
def image(read, tmp_path):
    return (tmp_path / "a.png").read_bytes()


def test_on_this_machine(read, tmp_path, image):
    write(tmp_path / "folder", {"train/metadata.jsonl": lines([RECORD | {"file_name": "b.png"}]), "train/b.png": image})
    write(tmp_path, {"t.jsonl.gz": gzip.compress(lines([RECORD | {"image": "a.png"}]))})
    tar(tmp_path / "t.tar", [("0.json", json.dumps(RECORD).encode()), ("0.png", image)])
    saved = datasets.Dataset.from_list([RECORD | {"image": {"bytes": image, "path": None}}])
    saved.cast_column("image", datasets.Image()).save_to_disk(tmp_path / "saved")
    for name in ("folder", "t.jsonl.gz", "t.tar", "saved"):
        assert read(None, "qa", name=name) == EXPECTED and not read.ready.faults


def test_on_the_hub_and_through_dataset_info(read, mock_hub, image):
    configs = [{"config_name": name, "data_files": [{"split": "train", "path": f"{name}/*"}]} for name in ("en", "de")]
    table = lines([RECORD | {"file_name": "b.png"}])
    mock_hub.commits = {NEW: {"README.md": card(configs=configs), "en/metadata.jsonl": table, "en/b.png": image}}
    assert read(None, "qa", dataset="me/set", config="en") == EXPECTED and not read.ready.faults
    columns = {"prompt": "question", "response": "answer"}
    entries = {"mine": {"hf_hub_url": "me/set", "subset": "en", "columns": columns}}
    assert read(entries, "llamafactory", name="dataset_info.json", entry="mine") == EXPECTED
    assert not read.ready.faults


def test_a_format_of_folders_asks_for_a_download(recipe_for):
    recipe = recipe_for() | {"task": "document", "data": {"train": [{"dataset": "me/set", "format": "sroie"}]}}
    with pytest.raises(UserError, match="download the data set"):
        ready_for(recipe)


def test_pandas_unnamed_index_stands_for_no_missing_field(read):
    assert read(b",question,answer\n7,what,red\n", "qa", name="t.csv", kind="llama") == ([exchange("what", "red")], [])
    assert not read.ready.faults
