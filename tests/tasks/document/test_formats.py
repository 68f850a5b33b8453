"""The document formats, the examples drawn from a page, and the scores."""

import csv
import io
import json
import os
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pytest import approx

from raytune_vlm.data.shards import ShardImages, read_rows
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.lm.conversation import Fields
from raytune_vlm.tasks.document import examples, inputs, scores
from raytune_vlm.tasks.document.page import Item, Page, Question, corners, read_page
from raytune_vlm.tasks.document.settings import Mix
from tests import tiny_documents
from tests.harness import ready_for
from tests.tiny_documents import TSV, write_pages


@pytest.fixture
def read(home):
    """A source's rows, each with its `page`, and the reasons for its rejects."""

    def run(path, form, *overrides, labelled=True, **source):
        recipe = tiny_documents.recipe(home)
        recipe["data"] |= {"train": [], "validation": []}
        given = "data.test.0=" + json.dumps({"path": str(path), "format": form, **source})
        ready = ready_for(recipe, given, *overrides, **({} if labelled else {"names": ["test"], "labelled": False}))
        rows = [
            row | {"page": Page.unpack(ShardImages(shard.uri).read(row["images"][-1]))}
            for shard in ready.sets["test"][0].shards
            for row in read_rows(shard.uri).to_pylist()
        ]
        return rows, [reject["reason"] for reject in ready.rejects]

    return run


def test_cream_files_pair_by_stem_and_every_bad_one_is_named(read, tmp_path):
    write_pages(tmp_path, range(8))
    (tmp_path / "image/00.png").unlink()
    (tmp_path / "meta/01.json").write_text("{")
    (tmp_path / "meta/02.json").write_text('{"words": [{"text": "a", "bbox": [1, 2, 3]}]}')
    (tmp_path / "meta/03.json").write_text('{"qa_pairs": [["what?", ""]]}')
    (tmp_path / "image/06.jpg").write_bytes(b"")
    pairs = [["how many?", 42, "tag"], ["how many?", "forty-two"], ["who?", "me", 9]]
    (tmp_path / "meta/07.json").write_text(json.dumps({"QA_pairs": pairs, "question_id": 7}), encoding="utf-8-sig")
    rows, reasons = read(tmp_path, "cream")
    expected = [
        "no file for '00' in image/",
        "01.json is not valid",
        "02.json: a 'bbox'",
        "nothing for qa",
        "two files",
    ]
    assert [part in reason for part, reason in zip(expected, reasons, strict=True)] == [True] * 5
    assert [row["id"] for row in rows] == ["04#1", "04#2", "05#1", "05#2", "05#3", "07#1", "07#2"]
    assert [(row["references"], row["question_id"]) for row in rows[-2:]] == [(["42", "forty-two"], "7"), (["me"], "9")]
    assert not rows[0]["page"].words and rows[2]["page"].lines[0] == [0, 1, 2, 3]
    assert rows[2]["page"].objects == [Item("circle", corners(30, 60, 50, 78))]
    assert not read(tmp_path, "cream", "document.objects=false")[0][2]["page"].objects
    (tmp_path / "meta/01.json").write_text('{"qa_pairs": [["mended?", "yes"]]}')
    assert read(tmp_path, "cream")[0][0]["prompt"] == "mended?"
    with pytest.raises(UserError, match="`split` chooses a subfolder"):
        read(tmp_path.parent, "cream")


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_lmdb_names_its_extra_where_that_is_missing(read, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lmdb", None)
    with pytest.raises(UserError, match=r"needs the extra: pip install '\.\[lmdb\]'"):
        read(tmp_path, "cream_lmdb")


def test_lmdb_reads_as_folders_do_and_runs_no_code(read, tmp_path):
    lmdb = pytest.importorskip("lmdb", reason="needs the lmdb extra")
    write_pages(tmp_path / "plain", range(3))
    records = [pickle.dumps(tiny_documents.page(n) | {"image_index": str(n)}) for n in range(3)]
    records += [pickle.dumps({"words": Trap(tmp_path / "sprung")}), records[0][:50], pickle.dumps({"image_index": "x"})]
    values = {
        "meta": {"num_data": b"7", **dict(enumerate(records))},
        "image": {n: (tmp_path / f"plain/image/0{n}.png").read_bytes() for n in range(3)},
    }
    for name, entries in values.items():
        with lmdb.open(str(tmp_path / name)) as database, database.begin(write=True) as transaction:
            for key, value in entries.items():
                transaction.put(str(key).encode(), value)
    rows, reasons = read(tmp_path, "cream_lmdb")
    assert [row | {"id": 0} for row in rows] == [row | {"id": 0} for row in read(tmp_path / "plain", "cream")[0]]
    expected = ["asks for posix.mkdir", "not a readable pickle", "image has no key 'x'", "meta has no key '6'"]
    assert [part in reason for part, reason in zip(expected, reasons, strict=True)] == [True] * 4
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(UserError, match="not a readable LMDB"):
        read(tmp_path / "plain", "cream_lmdb")


BOXES = "0,0,90,0,90,10,0,10,NO.5, ELM\n10,20,50,20,50,30,10,30,9.00\n"


@pytest.mark.parametrize(
    "boxes",
    [
        BOXES,
        "\ufeff" + BOXES.replace("\n", "\r\n\r\n"),
        '0;0;90;0;90;10;0;10;"NO.5, ELM"\n;;;;;;;;\n10; 20; 50; 20; 50; 30; 10; 30; 9.00',
        BOXES.replace(",", "\t"),
        "Receipt 1\n\nx1,y1,x2,y2,x3,y3,x4,y4,text\n" + BOXES,
    ],
)
def test_sroie_lines_become_words_and_keys_become_questions(read, tmp_path, boxes):
    for folder in ("img", "box", "key"):
        (tmp_path / folder).mkdir()
    Image.new("RGB", (100, 40)).save(tmp_path / "img/a.jpg")
    (tmp_path / "box/a.csv").write_bytes(boxes.encode())
    assert [row["references"] for row in read(tmp_path, "sroie", labelled=False)[0]] == [[]] * 4
    (tmp_path / "key/a.json").write_text('{"Total": "9.00", "date": ""}')
    (row,), _ = read(tmp_path, "sroie")
    assert (row["prompt"], row["references"], row["page"].lines) == ("What is the total?", ["9.00"], [[0, 1], [2]])
    assert row["page"].words[:2] == [Item("NO.5,", corners(0, 0, 50, 10)), Item("ELM", corners(60, 0, 90, 10))]
    (tmp_path / "box/a.csv").write_text(BOXES + "1,2,3,oops")
    assert "a.csv: line 3 is not eight coordinates" in read(tmp_path, "sroie")[1][0]
    (tmp_path / "box/a.csv").write_text(2 * BOXES.replace("9.00", "9.00,"))
    assert "as a spreadsheet saves them" in read(tmp_path, "sroie")[1][0]


def as_csv(text):
    csv.writer(buffer := io.StringIO()).writerows(line.split("\t") for line in text.splitlines())
    return buffer.getvalue()


@pytest.fixture
def docvqa(tmp_path):
    for folder in ("documents", "ocr/documents"):
        (tmp_path / folder).mkdir(parents=True)
    for name, shade in (("a", "white"), ("b", "grey")):
        Image.new("RGB", (200, 100), shade).save(tmp_path / f"documents/{name}.png")
    data = [
        {"questionId": 7, "question": "Total?", "image": "documents/a.png", "answers": ["4,20", "4.20"]},
        {"questionId": 8, "question": "Who?", "image": "documents\\b.png", "answers": ["nobody"]},
        {"questionId": 9, "question": "When?", "image": "documents/a.png"},
    ]
    (tmp_path / "val.json").write_text(json.dumps({"dataset_name": "docvqa", "data": data}))
    return tmp_path / "val.json"


@pytest.mark.parametrize(
    "text", [TSV, "\ufeffA scan\r\n" + TSV.replace("\n", "\r\n").replace("left", "Left"), as_csv(TSV)]
)
def test_docvqa_takes_words_from_tesseract_scaled_to_the_image(read, docvqa, text):
    (docvqa.parent / "ocr/documents/a.tsv").write_bytes(text.encode())
    (docvqa.parent / "ocr/b.tsv").write_text(TSV)  # another folder's b.png
    assert "no OCR file" in read(docvqa, "docvqa", ocr=str(docvqa.parent / "ocr"))[1][0]
    (docvqa.parent / "ocr/documents/b.tsv").touch()
    (first, second), reasons = read(docvqa, "docvqa", ocr=str(docvqa.parent / "ocr"))
    assert (first["id"], first["references"], second["page"].words) == ("7", ["4,20", "4.20"], [])
    assert [word.text for word in first["page"].words] == ['"Total', "4,20", "paid", "Café"]
    assert first["page"].words[1].box == corners(60, 10, 110, 20)
    assert (first["page"].lines, first["page"].paragraphs) == ([[0, 1], [2], [3]], [[0, 1, 2], [3]])
    assert len(reasons) == 1 and "no 'answers' field" in reasons[0]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (TSV.replace("400\t200", "200\t400"), "as a viewer shows it"),
        (TSV.replace("5\t1\t2", "5\t2\t2"), "holds 2 pages"),
        (TSV.replace("\t120\t", "\tnan\t"), "line 5: `left` must be a whole number"),
        (TSV.replace("\t120\t", "\t1.200\t"), "not '1.200'"),
        ("Total 4,20", "not Tesseract's TSV"),
    ],
)
def test_ocr_that_appears_later_is_read_and_a_wrong_one_is_rejected(read, docvqa, text, reason):
    assert len(read(docvqa, "docvqa", labelled=False)[0]) == 3
    (docvqa.parent / "documents/b.png.tsv").write_text(text)
    assert reason in read(docvqa, "docvqa")[1][0]


def test_a_table_from_pandas_gives_lists_of_answers_and_the_official_ids(read, docvqa):
    cells = ["['42', \"it's\"]", "['42' \"it's\"]", '["42", "it\'s"]', "[sic]"]
    rows = [[at, 70 + at, "Total?", "documents/a.png", cell, "['no' 'boxes']"] for at, cell in enumerate(cells)]
    with (file := docvqa.with_suffix(".csv")).open("w", newline="") as stream:
        csv.writer(stream).writerows([["id", "questionId", "question", "image", "answers", "words"], *rows])
    rows, _ = read(file, "docvqa")
    assert [row["references"] for row in rows] == [["42", "it's"]] * 3 + [["[sic]"]]
    assert [row["question_id"] for row in rows] == ["70", "71", "72", "73"]


@pytest.mark.parametrize(("box", "reason"), [([50, 70, 9, 4], "left, top, right"), ([0.1, 0.2, 0.3, 0.4], "in pixels")])
def test_boxes_in_another_convention_are_rejected(box, reason):
    with pytest.raises(RecordError, match=reason):
        read_page(Fields({"words": [{"text": "a", "bbox": box}]}), Image.new("RGB", (60, 80)))


def invoices(fields):
    return {"image": fields.get("image"), "qa_pairs": [[fields.text("question").upper(), "yes"]]}


def test_a_format_of_the_users_own(read, docvqa):
    assert [row["prompt"] for row in read(docvqa, f"{__name__}:invoices")[0]] == ["TOTAL?", "WHO?", "WHEN?"]


def test_the_public_samples_are_read_whole(read, shared):
    roomy = "model.max_text_tokens=512"
    rows, reasons = read(shared / "data/document/sroie", "sroie", roomy)
    assert (len(rows), reasons) == (239, [])
    assert sum(len(row["page"].lines) for row in {row["id"][:3]: row for row in rows}.values()) == 2655
    rows, reasons = read(shared / "data/document/cream/squad2.0", "cream", roomy, split="train", tasks="masked")
    assert (len(rows), reasons) == (5, [])


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 4096))
def test_the_patch_grid_fills_its_budget_and_keeps_the_shape(width, height, budget):
    rows, columns = inputs.grid(width, height, budget)
    assert 1 <= rows * columns <= budget
    if min(rows, columns) > 1:
        assert (rows + 1) * (columns + 1) > budget and rows / (columns + 1) < height / width < (rows + 1) / columns


PAGE = read_page(Fields(tiny_documents.page(1, words=32)), Image.new("RGB", (60, 80)))


def draws(count, page=PAGE, bare=0.55, **mix):
    mix, question = Mix(min_words=1, **mix), Question("Total?", ["9", "9.00"])
    return [examples.draw(page, question, mix, np.random.RandomState(seed), bare) for seed in range(count)]


def test_tasks_come_in_their_shares_with_the_right_targets():
    drawn = draws(1000, tasks={"qa": 5, "question": 2, "caption": 2, "read": 1})
    shares = {task: count / 1000 for task, count in Counter(one.task for one in drawn).items()}
    assert shares == approx({"qa": 0.5, "question": 0.2, "caption": 0.2, "read": 0.1}, abs=0.04)
    assert sum(one.prompt == "Total?" for one in drawn) / 1000 == approx(0.5 * 0.55, abs=0.04)
    text = " ".join(word.text for word in PAGE.words)
    targets = {"qa": "9", "question": "Total?", "caption": PAGE.captions[0], "read": text}
    assert all(one.answers[0] == targets[one.task] and not one.painted for one in drawn)
    assert all(one.prompt.endswith(" 9") for one in drawn if one.task == "question")


@pytest.mark.parametrize("level", ["word", "phrase", "line"])
def test_selections_keep_to_their_level_and_size(level):
    drawn = draws(100, tasks="masked", masked={"levels": {level: 1}, "words": {level: [3, 30]}})
    assert {len(one.painted) for one in drawn} == ({4} if level == "line" else set(range(3, 13)))  # 40% of 32 words
    assert all(one.answers == (" ".join(PAGE.words[at].text for at in sorted(one.hidden)),) for one in drawn)
    assert all(one.painted[-1] - one.painted[0] < len(one.painted) for one in drawn) == (level != "word")
    assert not examples.possible(PAGE, None, Mix(tasks="masked", min_words=1, masked={"levels": {"paragraph": 1}}))


def test_frequent_words_and_stop_words_are_chosen_less():
    page = Page(9, 9, [Item(text, corners(0, 0, 1, 1)) for text in ["rare", "The", *["often"] * 16]])
    drawn = draws(2000, page, tasks="highlighted", highlighted={"levels": {"word": 1}, "words": [1, 1]})
    shares = {text: count / 2000 for (text,), count in Counter(one.answers for one in drawn).items()}
    assert shares == approx({"rare": 1 / 9.1, "The": 0.1 / 9.1, "often": 8 / 9.1}, abs=0.02)


@pytest.mark.parametrize(("task", "colour"), [("masked", (0, 128, 0)), ("highlighted", (127, 191, 127))])
def test_paint_covers_or_tints_only_the_chosen_words(task, colour):
    painted = examples.paint(Image.new("RGB", (60, 80), "white"), PAGE, examples.Example(task, "", (), (1,)))
    assert (painted.getpixel((20, 4)), painted.getpixel((5, 4))) == (colour, (255, 255, 255))


def test_scores_take_the_closest_reference_and_are_given_per_source():
    found = scores.score(
        [
            {"prediction": "ABCD", "target": "wxyz", "also_right": ["abcd"], "place": [0, 0, 0], "source": "My set"},
            {"prediction": "abcx", "target": "abcd", "place": [0, 0, 1], "source": "My set"},
            {"prediction": "abxx", "target": "abcd", "place": [1, 0, 0]},
            {"prediction": "", "target": "", "place": [1, 0, 1]},
        ]
    )
    expected = {"anls_my_set": 0.875, "ned_my_set": 0.625, "anls_1": 0.5, "ned_1": 0.25, "anls": 0.6875, "ned": 0.4375}
    assert found == approx(expected | {"exact_match": 0.5, "exact_match_my_set": 0.5, "exact_match_1": 0.5})


def test_a_submission_has_each_questions_own_id():
    predictions = [{"id": name, "question_id": name, "prediction": "x"} for name in ("57", "007")]
    assert scores.submission(predictions) == [{"questionId": 57, "answer": "x"}, {"questionId": "007", "answer": "x"}]
    for other, fault in (({"id": "b", "prediction": ""}, "has none"), (predictions[0], "shares '57'")):
        with pytest.raises(UserError, match=fault):
            scores.submission([*predictions, other])


def test_importing_the_task_loads_no_torch():
    modules = ", ".join(f"raytune_vlm.tasks.document.{name}" for name in ("cream_task", "stock_task"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


def test_ocr_is_found_under_a_suffix_in_capitals(read, docvqa):
    (docvqa.parent / "documents/a.TSV").write_text(TSV)
    assert len(read(docvqa, "docvqa")[0][0]["page"].words) == 4


def test_an_id_written_as_a_float_is_the_whole_number():
    words = [{"id": float(at), "text": "a", "bbox": [0, 0, 9, 9]} for at in (3, 5)]
    assert read_page(Fields({"words": words, "lines": [{"ids": [3, 5]}]}), Image.new("L", (9, 9))).lines == [[0, 1]]
    assert scores.submission([{"question_id": "57.0", "prediction": "x"}]) == [{"questionId": 57, "answer": "x"}]
