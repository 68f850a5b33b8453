"""Files of records: compressed, as pandas and Arrow save them, and in folders."""

import bz2
import gzip
import json
import lzma
import pickle

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytune_vlm.data import compression, tables
from raytune_vlm.data.settings import Source
from raytune_vlm.errors import EmptyRecord, RecordError, UserError
from raytune_vlm.tasks.graph.graph import as_measure
from raytune_vlm.tasks.graph.readers import formats
from raytune_vlm.tasks.graph.settings import GraphOptions, GraphSource
from raytune_vlm.tasks.sources import source_units

ROWS = [{"prompt": "Name a tree.", "response": "Oak."}, {"prompt": "Name a fish.", "response": "Cod."}]
COLUMNS = [["prompt"], ["response", "completion"]]
PACK = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def units_of(path, columns=COLUMNS, **source):
    return list(source_units(Source(**{"path": str(path), "format": "pairs", **source}), columns))


def read(path, columns=COLUMNS, **source):
    return [record for unit in units_of(path, columns, **source) for _, record in unit.read()]


def read_json(tmp_path, value, columns=COLUMNS, name="t.json"):
    (tmp_path / name).write_text(json.dumps(value))
    return read(tmp_path / name, columns)


@pytest.mark.parametrize("packing", PACK)
@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("jsonl", lines(ROWS)),
        ("json", json.dumps(ROWS).encode()),
        ("json", lines(ROWS)),
        ("csv", pd.DataFrame(ROWS).to_csv(index=False).encode("utf-8-sig")),
        ("TSV", pd.DataFrame(ROWS).to_csv(index=False, sep="\t").encode()),
    ],
    ids=["jsonl", "json", "lines", "csv", "tsv"],
)
def test_a_compressed_table(tmp_path, packing, suffix, content):
    (file := tmp_path / f"t.{suffix}.{packing}").write_bytes(PACK[packing](content))
    assert read(file) == read(tmp_path) == ROWS


@pytest.mark.parametrize("packing", PACK)
def test_compressed_lines_have_the_plain_files_units_and_are_read_in_any_order(tmp_path, packing):
    rows = [{"prompt": str(at), "response": "a"} for at in range(2500)]
    (tmp_path / "t.jsonl").write_bytes(lines(rows))
    (file := tmp_path / f"t.jsonl.{packing}").write_bytes(
        PACK[packing](lines(rows[:9])) + PACK[packing](lines(rows[9:]))
    )
    packed, plain = units_of(file), units_of(tmp_path / "t.jsonl")
    assert [(one.first, one.digest) for one in packed] == [(one.first, one.digest) for one in plain]
    assert len(pickle.dumps(packed)) < 2000
    for at in (0, 2, 1, 2):
        assert list(packed[at].read()) == list(enumerate(rows, 1))[1024 * at :][:1024]


@pytest.mark.parametrize("packing", PACK)
def test_a_compressed_file_that_is_cut_mislabelled_or_too_large_is_refused(tmp_path, packing, monkeypatch):
    file, whole = tmp_path / f"t.jsonl.{packing}", PACK[packing](lines(ROWS * 50))
    for content in (whole[:-12], lines(ROWS)):
        file.write_bytes(content)
        with pytest.raises(UserError, match="cannot be unpacked"):
            units_of(file)
    file.write_bytes(whole)
    monkeypatch.setattr(compression, "UNPACKED_LIMIT", 1000)
    with pytest.raises(UserError, match="over 1 GiB unpacked"):
        units_of(file)


def test_lines_that_change_after_they_were_planned_are_not_read(tmp_path):
    (file := tmp_path / "t.jsonl").write_bytes(lines(ROWS))
    (unit,) = units_of(file)
    file.write_bytes(lines(ROWS[::-1]))
    with pytest.raises(UserError, match="changed while it was being read"):
        list(unit.read())


@pytest.mark.parametrize("columns", [COLUMNS, []], ids=["known", "unknown"])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_json_as_pandas_saves_it(tmp_path, orient, columns):
    pd.DataFrame(ROWS).to_json(tmp_path / "t.json", orient=orient, index=False if orient == "table" else None)
    assert read(tmp_path / "t.json", columns) == ROWS


@pytest.mark.parametrize("index", [[7, 3], ["tree", "fish"]])
@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_a_rows_label_is_its_id(tmp_path, orient, index):
    pd.DataFrame(ROWS, index).to_json(tmp_path / "t.json", orient=orient)
    found = [row | {"id": str(row["id"])} for row in read(tmp_path / "t.json")]
    assert found == [row | {"id": str(label)} for row, label in zip(ROWS, index, strict=True)]


def test_columns_as_lists_and_under_the_name_jsonl(tmp_path):
    assert read_json(tmp_path, pd.DataFrame(ROWS).to_dict("list")) == ROWS
    assert read_json(tmp_path, pd.DataFrame(ROWS).to_dict(), name="t.jsonl") == ROWS
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    assert read_json(tmp_path, {"messages": chats}, [["messages"]]) == [{"messages": chat} for chat in chats]


@pytest.mark.parametrize(
    "value",
    [
        {"prompt": ["a", "b", "c"], "response": ["d", "e"]},
        {"prompt": ["a", "b"], "response": ["d", "e"], "source": "mine"},
        {"columns": ["prompt", "response"], "data": [["a"]]},
        [["a", "b"], ["c", "d"]],
    ],
)
def test_a_table_that_does_not_add_up_says_how_to_save_it(tmp_path, value):
    with pytest.raises(UserError, match='orient="records"'):
        read_json(tmp_path, value)


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"messages": [{"role": "user"}, {"role": "assistant"}], "images": ["a.png", "b.png"]}, [["messages"]]),
        ({"prompt": "Add these.", "response": "3", "items": [1, 2]}, COLUMNS),
        ({"prompt": "Name a tree.", "response": ["Oak.", "Elm."]}, COLUMNS),
    ],
)
def test_one_record_with_lists_stays_one(tmp_path, record, columns):
    assert read_json(tmp_path, record, columns) == [record]


def test_keys_beside_the_records_are_named(tmp_path):
    assert read_json(tmp_path, {"dataset_name": "x", "info": {"year": 1}, "data": ROWS}) == ROWS
    *rows, left = read_json(tmp_path, {"data": ROWS, "test": ROWS, "system": "Be brief."})
    assert rows == ROWS and isinstance(left, EmptyRecord)
    assert str(left) == "only `data` is read, and not `test` (2 entries), `system` ('Be brief.')"


def test_files_that_a_folder_passes_over_are_named(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(lines(ROWS[:1]))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines(ROWS[:1])))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(lines(ROWS[1:])))
    (tmp_path / "empty").mkdir()
    for name in ("c.xlsx", "d.xlsx", "images.tar", "part-0", "README.md", "a.png"):
        (tmp_path / name).touch()
    for path in (tmp_path, tmp_path / "*"):
        found = [(unit.file.rpartition("/")[2], record) for unit in units_of(path) for _, record in unit.read()]
        assert found[:2] == [("a.jsonl", ROWS[0]), ("b.jsonl.gz", ROWS[1])]
        assert [name for name, _ in found[2:]] == ["a.jsonl.gz", "c.xlsx", "images.tar", "part-0"]
        assert all(isinstance(said, EmptyRecord) for _, said in found[2:]) and "(and 1 more)" in str(found[3][1])


def write_arrow(table, file, opener=pa.ipc.new_stream):
    with opener(str(file), table.schema) as writer:
        writer.write_table(table, max_chunksize=600)


WRITERS = pytest.mark.parametrize(("name", "write"), [("t.parquet", pq.write_table), ("t.arrow", write_arrow)])


@WRITERS
def test_nested_objects_have_only_their_own_keys(tmp_path, name, write):
    rows = [
        {"calls": [{"name": "find", "arguments": {"city": "Oslo"}}], "system": "Hi", "box": [1, None]},
        {"calls": [{"name": "add", "arguments": {"a": 0, "b": ""}}, {"name": "x", "arguments": {}}], "system": None},
    ]
    write(pa.Table.from_pylist(rows), tmp_path / name)
    assert read(tmp_path / name) == [rows[0], rows[1] | {"box": None}]
    stored = read(tmp_path / name, format="mine:read")[0]["calls"][0]["arguments"]
    assert stored == {"city": "Oslo", "a": None, "b": None}


@WRITERS
def test_maps_and_json_keep_their_own_nulls(tmp_path, name, write):
    text = pa.array(['{"a":null}'], pa.json_())
    mapped = pa.array([{"a": None}], pa.map_(pa.string(), pa.int8()))
    write(pa.table({"map": mapped, "tools": pa.ListArray.from_arrays([0, 1], text), "answer": text}), tmp_path / name)
    assert read(tmp_path / name) == [{"map": {"a": None}, "tools": [{"a": None}], "answer": '{"a":null}'}]


@WRITERS
def test_a_class_is_its_name_except_for_graphs_and_a_users_format(tmp_path, name, write):
    label = {"_type": "ClassLabel", "names": ["cat", "dog"]}
    features = {"label": label, "all": {"_type": "List", "feature": label}}
    table = pa.table({"label": [1, 0, -1, 2], "all": [[0, 1]] * 4, "edge_index": [[[0], [1]]] * 4})
    write(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), tmp_path / name)
    *rows, beyond = read(tmp_path / name)
    assert [row["label"] for row in rows] == ["dog", "cat", None] and rows[0]["all"] == ["cat", "dog"]
    assert isinstance(beyond, RecordError) and "class 2" in str(beyond)
    assert [row["label"] for row in read(tmp_path / name, format="mine:read")] == [1, 0, -1, 2]
    assert graph_labels(tmp_path / name) == [1, 0, -1, 2]


@pytest.mark.parametrize("opener", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_units_are_read_apart(tmp_path, opener):
    table = pa.table({"n": range(3000), "kind": pa.array(["a", "b", "c"] * 1000).dictionary_encode()})
    write_arrow(table, file := tmp_path / "t.arrow", opener)
    found = units_of(file)
    assert [unit.first for unit in found] == [1, 1201, 2401] and len(pickle.dumps(found)) < 2000
    assert sorted(row for unit in found[::-1] for row in unit.read()) == list(enumerate(table.to_pylist(), 1))
    file.write_bytes(file.read_bytes()[:20000])
    with pytest.raises(UserError, match="not a readable Arrow"):
        units_of(file)


def test_a_tasks_own_reading_gets_parquet_as_stored(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"x": {"a": 1}}, {"x": {"b": 2}}]), tmp_path / "t.parquet", row_group_size=1)
    found = [row for unit in tables.units(str(tmp_path / "t.parquet"), []) for row in unit.read()]
    assert found == [(1, {"x": {"a": 1, "b": None}}), (2, {"x": {"a": None, "b": 2}})]


def graph_labels(file, **options):
    units = formats.units(GraphSource(path=str(file), format="table"), GraphOptions(**options), str(file.parent), True)
    found = (one for unit in units for _, one in unit.read())
    return [str(one) if isinstance(one, RecordError) else one.labels.item() for one in found]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("7,25", 7.25),
        ("-0,125", -0.125),
        ("1234,567", 1234.567),
        ("1.200,5", 1200.5),
        ("1\N{NO-BREAK SPACE}200,5", 1200.5),
        ("1,200.5", 1200.5),
        ("1,200,000", 1200000),
        ("1.200.000", 1200000),
        ("2,5E-3", 0.0025),
        ("1.200", 1.2),
    ],
)
def test_a_measure_as_a_spreadsheet_spells_it(text, number):
    assert as_measure(text, "label") == number


def test_a_label_with_two_readings_is_rejected(tmp_path):
    def labels(*cells):
        (tmp_path / "t.csv").write_text("edge_index;y\n" + "".join(f"[[0],[1]];{cell}\n" for cell in cells))
        return graph_labels(tmp_path / "t.csv", objective="regression")

    plain, comma, point, listed = labels("-4,5", "1,250", "1.250", "1,2,3")
    assert plain == -4.5 and "is not a number" in listed
    assert "'1,250' may be 1.250 or 1250" in comma and "'1.250' may be 1.250 or 1250" in point
    assert labels("-4.5", "1.250") == [-4.5, 1.25]
