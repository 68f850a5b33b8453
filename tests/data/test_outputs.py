"""Records of any values, written in parts and joined."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given
from hypothesis import strategies as st

from raytune_vlm.data import outputs

LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text("aé\n")
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=4
)


def joined(folder, suffix, *parts):
    files = [f"{folder}/{at}{suffix}" for at in range(len(parts))]
    for file, records in zip(files, parts, strict=True):
        outputs.write(file, records)
    outputs.join(lambda: files, target := f"{folder}/all{suffix}")
    return target


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else (value, isinstance(value, bool))


@given(st.lists(st.lists(VALUES, min_size=1, max_size=3), min_size=1, max_size=3))
def test_no_mix_of_json_values_is_changed_by_parquet(tmp_path_factory, parts):
    records = [[{"value": value} for value in part] for part in parts]
    column = pq.read_table(joined(tmp_path_factory.mktemp("parts"), ".parquet", *records))["value"]
    found = [json.loads(one or "null") if column.type == pa.json_() else one for one in column.to_pylist()]
    assert without_nulls(found) == without_nulls([value for part in parts for value in part])


def test_types_are_kept_in_parquet_and_spelled_out_in_jsonl(tmp_path):
    first = {"image": b"\x89PNG", "day": datetime.date(2024, 2, 1), "score": 1}
    parts = [first], [{"score": float("nan"), "late": "x"}]
    table = pq.read_table(joined(tmp_path, ".parquet", *parts))
    assert table.schema.types == [pa.binary(), pa.date32(), pa.float64(), pa.string()]
    assert table.to_pylist()[0] == first | {"late": None}
    with open(joined(tmp_path, ".jsonl", *parts)) as file:
        assert list(map(json.loads, file)) == [
            {"image": "iVBORw==", "day": "2024-02-01", "score": 1},
            {"score": None, "late": "x"},
        ]
