"""Files that are large, damaged or oddly named give their records, or a message that names them."""

import gzip
import io
import json
import os
import sys
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytune_vlm import cli
from raytune_vlm.data import json_arrays, tables
from raytune_vlm.errors import UserError
from raytune_vlm.tasks.graph.cache import large
from raytune_vlm.tasks.graph.graph import make_graph
from raytune_vlm.tasks.graph.readers import edge_list, folders
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource
from tests import graphs
from tests.data.test_tables import ROWS, lines, read, units_of
from tests.harness import ready_for, write_recipe


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("path", ["", "*", "p2.jsonl"])
def test_a_link_to_missing_data_is_named(tmp_path, path):
    (tmp_path / "p0.jsonl").write_bytes(lines(ROWS))
    (tmp_path / "p2.jsonl").symlink_to(tmp_path / "absent")
    with pytest.raises(UserError, match=r"p2\.jsonl is missing, or is a link"):
        read(tmp_path / path)


def test_a_link_back_to_its_folder_repeats_nothing(tmp_path):
    (tmp_path / "p0.jsonl").write_bytes(lines(ROWS))
    (tmp_path / "again").symlink_to(tmp_path)
    assert read(tmp_path) == ROWS


@pytest.mark.parametrize("path", ["", "*.jsonl"])
def test_a_name_in_latin_1_is_shown(tmp_path, path):
    (tmp_path / os.fsdecode(b"caf\xe9.jsonl")).write_bytes(lines(ROWS))
    with pytest.raises(UserError, match=r"caf\\xe9\.jsonl is not UTF-8 text; rename it"):
        read(tmp_path / path)


@pytest.mark.parametrize("path", [".", "**/*.json*"])
def test_a_recipes_folder_is_no_pattern_and_its_cache_and_runs_are_no_data(recipe, tmp_path, path):
    (folder := tmp_path / "exp[1]").mkdir()
    (folder / "a.jsonl").write_bytes(lines(ROWS))
    recipe["data"] = {"train": [{"path": path, "format": "pairs"}], "validation_share": 0.5, "cache": "cache"}
    first = ready_for(file := write_recipe(recipe, folder / "recipe.yaml"))
    if path == ".":
        graphs.write_tables(folder, {f"runs/a/{name}": ["{}"] for name in ("run.json", "recipe.yaml", "metrics.jsonl")})
    assert ready_for(file).counts() == first.counts() == {"train": 1, "validation": 1, "test": 0, "rejected": 0}


def test_a_failed_write_in_check_names_the_file(recipe, tmp_path, monkeypatch, capfd):
    def full(_):
        raise OSError(28, "No space left on device")

    file = write_recipe(recipe, tmp_path / "recipe.yaml")
    monkeypatch.setattr(sys, "argv", ["raytune-vlm", "check", file, f"data.cache={tmp_path}/cache"])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert f"No space left on device: '{tmp_path}/cache/shards-v1/" in capfd.readouterr().err


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("count", [0, 4, 9])
def test_a_list_in_pieces_is_the_list_wherever_a_block_ends(tmp_path, monkeypatch, indent, count):
    values = [{"a": '],"\\🙂\x85'}, -12.5e-30, None, "é", [[], {}], 123456, True, {"é": {"b": "\n"}}, ""][:count]
    (file := tmp_path / "t.json").write_text(json.dumps(values, ensure_ascii=False, indent=indent), "utf-8-sig")
    for block in range(8, 40):
        monkeypatch.setattr(json_arrays, "_BLOCK", block)
        pieces = json_arrays.cut(str(file), io.BytesIO(file.read_bytes()), 4).pieces
        assert [reader(str(file)) for *_, reader in pieces] == [values[at : at + 4] for at in range(0, count, 4)]


@pytest.mark.parametrize("small", [0, 1 << 20])
@pytest.mark.parametrize(
    "content",
    [
        b"[" * 5000 + b"]" * 5000,
        b"[" + b"1" * 5000 + b"]",
        b'[{"a": 1}, {"a"',
        b"[{},]",
        b"[{}] {}",
        b'["\xe9"]',
        b"[[1]]",
    ],
    ids=["deep", "long number", "cut", "comma", "more", "latin", "nameless"],
)
def test_unusable_json_is_named(tmp_path, monkeypatch, content, small):
    monkeypatch.setattr(tables, "_SMALL_JSON", small)
    (tmp_path / "t.json").write_bytes(content)
    with pytest.raises(UserError, match=r"t\.json (is not|holds rows)"):
        read(tmp_path / "t.json")


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
def test_a_large_list_is_not_held(tmp_path, name):
    rows = [{"prompt": "🙂", "response": "a" * 8000}] * 3000
    (file := tmp_path / name).write_text(json.dumps(rows, ensure_ascii=False))
    assert peak_of(lambda: units_of(file)) < file.stat().st_size / 2 and read(file) == rows


def test_damaged_parquet_gives_records_or_a_message(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), file := tmp_path / "t.parquet", row_group_size=1, store_schema=False)
    content, refused = file.read_bytes(), 0
    for at in range(0, len(content), 3):
        file.write_bytes(content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :])
        try:
            read(file)
        except UserError as error:
            refused += "t.parquet is not a readable Parquet file" in str(error)
    assert refused > 30


def test_a_parquet_footer_is_parsed_once(tmp_path, monkeypatch):
    pq.write_table(pa.Table.from_pylist(ROWS * 10), file := tmp_path / "t.parquet", row_group_size=1)
    parsed, opener = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda *a, **k: parsed.append("metadata" not in k) or opener(*a, **k))
    assert read(file) == ROWS * 10 and sum(parsed) == 1


@pytest.mark.parametrize(("at", "value", "reason"), [(8, 1, "encrypted"), (10, 9, "compression method")])
def test_a_zip_that_python_cannot_unpack_says_why(tmp_path, at, value, reason):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("edges.csv", "source,target\na,b\n")
    content = bytearray(buffer.getvalue())
    content[content.index(b"PK\1\2") + at] = value
    (tmp_path / "set.zip").write_bytes(content)
    with pytest.raises(UserError, match=rf"set\.zip cannot be unpacked here .*{reason}"):
        graphs.read(tmp_path, tmp_path / "set.zip", "edge_list", level="node")


def test_gzip_takes_memory_by_its_size_and_none_when_refused(tmp_path, monkeypatch):
    (file := tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"1,2\n3,4\n"))
    assert folders.read_cells(str(file)).tolist() == [[1, 2], [3, 4]]
    assert peak_of(lambda: folders.read_cells(str(file))) < 8 << 20
    file.write_bytes(gzip.compress(bytes(33 << 20), 1))
    monkeypatch.setattr(folders, "FILE_LIMIT", 32 << 20)

    def refused():
        with pytest.raises(UserError, match="the limit"):
            folders.read_cells(str(file))

    assert peak_of(refused) < 8 << 20


def test_an_edge_list_takes_memory_and_disk_in_step_with_its_size(tmp_path):
    pairs = [("source", "target"), ("x" * 5000, 1), *(np.random.RandomState(0).randint(500, size=(10_000, 2)) + 10**5)]
    file, made = graphs.write_tables(tmp_path, {"edges.csv": pairs}) / "edges.csv", []
    given = {"edges.csv": str(file)}, GraphSource(path=str(tmp_path), format="edge_list"), GraphOptions(level="node")
    assert peak_of(lambda: made.append(edge_list.parse(*given))) < 25 * file.stat().st_size
    arrays = made[0].arrays
    assert sum(one.nbytes for one in arrays.values()) < 10**6 and large.node_name(arrays, 0) == "x" * 5000


def test_hubs_are_searched_and_give_the_subgraphs_that_a_scan_does(monkeypatch):
    rng, options = np.random.RandomState(0), GraphOptions(level="node", neighbours=[(2, 5)], scope=32)
    edges = np.column_stack([rng.randint(3, size=300), rng.randint(60, size=300)])  # with loops and parallel edges
    graph = large.LargeGraph(large.index_graph(make_graph(60, edges, False, True), options))

    def drawn():
        found = (graph.subgraph([node], options, np.random.default_rng(node))[0] for node in range(10))
        return [one.edges.tolist() for one in found]

    scanned = drawn()
    monkeypatch.setattr(large, "_HUB", 8)
    assert drawn() == scanned and set(graph._towards(0, np.array([1, 2]))[0]) <= {1, 2}
