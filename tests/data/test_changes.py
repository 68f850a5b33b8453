"""A file that changes between being fingerprinted and being read is refused, and nothing of it is kept."""

import gzip
import io
import json
import os
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytune_vlm.data import changes, tables
from raytune_vlm.data.images import ImageReader
from raytune_vlm.errors import UserError
from raytune_vlm.tasks.graph.readers import formats
from tests import graphs, tiny
from tests.harness import ready_for

CHANGED = "changed while it was being read"


def write(file, answer, count=30):
    rows, buffer = [{"prompt": f"q{at}", "response": answer} for at in range(count)], io.BytesIO()
    table, kind = pa.Table.from_pylist(rows), file.name.split(".")[1]
    if kind == "parquet":
        pq.write_table(table, buffer, row_group_size=10, write_statistics=False, compression="none")
    elif kind == "arrow":
        with pa.ipc.new_stream(buffer, table.schema) as writer:
            writer.write_table(table)
    elif kind == "tar":
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for at, row in enumerate(rows):
                member = tarfile.TarInfo(f"{at}.json")
                member.size = len(content := json.dumps(row).encode())
                archive.addfile(member, io.BytesIO(content))
    else:
        buffer.write("".join(json.dumps(row) + "\n" for row in rows).encode())
    file.write_bytes(gzip.compress(buffer.getvalue()) if file.suffix == ".gz" else buffer.getvalue())


@pytest.mark.parametrize("name", ["t.jsonl", "t.jsonl.gz", "t.parquet", "t.arrow", "t.tar", "t.tar.gz"])
@pytest.mark.parametrize("change", ["edited", "shortened", "cut", "deleted"])
def test_a_table_gives_no_record_that_it_was_not_planned_with(tmp_path, name, change):
    write(file := tmp_path / name, "oak")
    units, before = list(tables.units(str(file), [])), file.stat()
    changes._read_few.cache_clear()  # as in a loader's process
    if change == "edited":
        write(file, "elm")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "shortened":
        write(file, "oak", 12)
    else:
        os.truncate(file, 50) if change == "cut" else file.unlink()
    with pytest.raises(UserError, match=f"{name} {CHANGED}"):
        next(units[-1].read())
    write(file, "oak")
    assert [record["response"] for unit in units for _, record in unit.read()] == ["oak"] * 30


@pytest.mark.parametrize("undone", [False, True])
def test_a_graphs_folder_that_changes_while_it_is_parsed_is_not_stored(tmp_path, monkeypatch, undone):
    edges, parse = graphs.write_club(tmp_path / "club") / "edges.csv", formats.BY_FOLDER["edge_list"]
    whole = edges.read_text()

    def meanwhile(*given):
        edges.write_text("".join(whole.splitlines(True)[:20]))
        made = parse(*given)
        if undone:
            edges.write_text(whole)
        return made

    monkeypatch.setitem(formats.BY_FOLDER, "edge_list", meanwhile)
    with pytest.raises(UserError, match=CHANGED):
        graphs.read(tmp_path, edges.parent, "edge_list", level="node")
    assert not list(tmp_path.glob("cache/graphs-v1/*/manifest.json"))


def test_an_image_that_is_swapped_and_moved_back_is_not_kept(recipe, tmp_path, monkeypatch):
    path, size = tiny.write_chats(tmp_path, "train", 4), ImageReader.size
    recipe["data"] = {"train": [{"path": path, "format": "messages"}], "cache": str(tmp_path / "cache")}
    image, aside = tmp_path / "train-0.png", tmp_path / "aside.png"

    def then_swapped(self, uri):
        found = size(self, uri)
        if uri == str(image) and not aside.exists():
            image.rename(aside)
            tiny.picture(image, 99)
        return found

    with monkeypatch.context() as patch, pytest.raises(UserError, match=f"train-0.png {CHANGED}"):
        patch.setattr(ImageReader, "size", then_swapped)
        ready_for(recipe)
    aside.replace(image)
    assert ready_for(recipe).inputs() == ready_for(recipe, f"data.cache={tmp_path}/other").inputs()
