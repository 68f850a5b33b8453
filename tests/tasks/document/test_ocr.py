"""Each engine's OCR, wherever a record has it, and the fields that are left of a `docvqa` record."""

import base64
import io
import json

import pandas as pd
import pytest
from PIL import Image
from pytest import approx

from raytune_vlm.data.shards import ShardImages, read_rows
from raytune_vlm.tasks.document.ocr import engines
from raytune_vlm.tasks.document.page import Page, corners
from tests import tiny_documents
from tests.harness import ready_for, said

ASKED = {"image": "a.png", "question": "Due?", "answers": ["9"]}
LINES = [[("NET", (20, 10, 50, 20)), ("DUE", (60, 10, 90, 20))], [("R&D", (20, 50, 50, 60))]]  # on 200 by 100
WORDS = [word for line in LINES for word in line]
TEXTS, BOXES = map(list, zip(*WORDS, strict=True))
WHOLE = [("NET DUE", (20, 10, 90, 20)), WORDS[2]]
HEADER = "level page_num block_num par_num line_num word_num left top width height conf text".replace(" ", "\t")
PASSAGE = "The second invoice was paid in full at the end of March."


def quad(box, scale=1):
    return [n * scale for n in corners(*box)]


def pairs(box):
    return [corners(*box)[at : at + 2] for at in range(0, 8, 2)]


def tsv(*pages):
    rows = [HEADER]
    for page, texts in enumerate(pages, 1):
        rows.append(f"1\t{page}\t0\t0\t0\t0\t0\t0\t200\t100\t-1\t")
        rows += [f"5\t{page}\t1\t1\t1\t{at}\t20\t10\t30\t10\t90\t{text}" for at, text in enumerate(texts)]
    return "\n".join(rows) + "\n"


def hocr(lines, *, pages=1):
    page = f"<div class='ocr_page' title='image \"bbox 1 1 1 1\"; bbox 0 0 400 200'><p class=ocr_par>{lines}</div>"
    return f"<?xml version='1.0'?><html><head><meta name=a><title>t</title></head><body>{page * pages}</body></html>"


def span(kind, box, text):
    return f"<span class='{kind}' title='bbox {' '.join(str(2 * n) for n in box)}; x_wconf 9'>{text}</span>\n"


def hocr_words():
    other = "<span class='ocrx_cinfo' id='lstm_choices_1'><span id='choice_1'>X</span></span>"
    spelled = {"NET": f"<b>N</b>\n <i>ET</i>{other}", "DUE": "DUE", "R&D": "R&amp;D"}
    lines = ("".join(span("ocrx_word", box, spelled[text]) for text, box in line) for line in LINES)
    return "".join(span("ocr_line", box, line) for line, (_, box) in zip(lines, WHOLE, strict=True))


def block(kind, text, box, *children):
    shape = {"Left": box[0] / 200, "Top": box[1] / 100, "Width": (box[2] - box[0]) / 200, "Height": 0.1}
    links = [{"Type": "CHILD", "Ids": children}]
    return {
        "BlockType": kind,
        "Id": kind + text,
        "Text": text,
        "Geometry": {"BoundingBox": shape},
        "Relationships": links,
    }


T_LINES = [block("LINE", text, box, *(f"WORD{word}" for word in text.split())) for text, box in WHOLE]
T_WORDS = [block("WORD", *word) for word in WORDS[::-1]]
READ = {
    "width": 2,
    "height": 1,
    "lines": [{"words": [{"text": t, "boundingBox": quad(b, 0.01)} for t, b in line]} for line in LINES],
}
INTELLIGENCE = {
    "width": 400,
    "height": 200,
    "words": [{"content": t, "polygon": quad(b, 2), "span": {"offset": 4 * at}} for at, (t, b) in enumerate(WORDS)],
    "lines": [{"spans": [{"offset": 0, "length": 7}]}, {"spans": [{"offset": 8, "length": 3}]}],
}
POINTED = [
    {"words": [{"text": t, "boundingPolygon": [{"y": y, "x": x} for x, y in pairs(b)]} for t, b in line]}
    for line in LINES
]
PADDLE = {"page_index": None, "rec_texts": [t for t, _ in WHOLE], "rec_polys": [pairs(b) for _, b in WHOLE]}
LABELS = [{"transcription": text, "points": pairs(box)} for text, box in WHOLE]
RESULTS = {
    "hocr": hocr(hocr_words()),
    "hocr lines": hocr("<br>".join(span("ocr_line", box, text) for text, box in WHOLE)),
    "textract": {"Blocks": [{"BlockType": "PAGE"}, *T_LINES, *T_WORDS]},
    "textract job": [{"Blocks": T_LINES, "NextToken": "a"}, {"Blocks": T_WORDS, "JobStatus": "SUCCEEDED"}],
    "textract lines": T_LINES,
    "textract by type": {"LINE": T_LINES, "WORD": T_WORDS},
    "read 2": {"status": "Succeeded", "recognitionResults": [READ]},
    "read 3": {"analyzeResult": {"readResults": [READ]}},
    "intelligence": {"analyzeResult": {"pages": [INTELLIGENCE | {"pageNumber": 1}]}},
    "intelligence sdk": {"pages": [INTELLIGENCE | {"page_number": 1}]},
    "image analysis": {"metadata": {"width": 200, "height": 100}, "readResult": {"blocks": [{"lines": POINTED}]}},
    "paddle 3": PADDLE,
    "paddle 3 wrapped": [{"res": PADDLE}],
    "paddle 2": [[[pairs(box), [text, 0.9]] for text, box in WHOLE]],
    "paddle labels": f"x/b.png\t[]\nx/a.png\t{json.dumps(LABELS)}\n",
}


def as_file(content):
    return content if isinstance(content, str) else json.dumps(content)


def assert_whole(page, lines=([0, 1], [2])):
    assert [word.text for word in page.words] == TEXTS and page.lines == list(lines)
    assert [word.box for word in page.words] == [approx(quad(box), abs=0.01) for box in BOXES]


@pytest.fixture
def read(home, tmp_path):
    """One record beside these files, with the `page` that is made of it or the `reason` why none is."""
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")

    def run(record, files=(), *overrides, **source):
        for name, content in dict(files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(as_file(content))
        file = tmp_path / ("d.csv" if source.pop("csv", False) else "d.jsonl")
        file.write_text(
            pd.DataFrame([ASKED | record]).to_csv() if file.suffix == ".csv" else json.dumps(ASKED | record)
        )
        recipe, events = tiny_documents.recipe(home), []
        recipe["data"] |= {"train": [], "validation": [], "test": [{"path": str(file), "format": "docvqa", **source}]}
        ready = ready_for(recipe, *overrides, sink=events.append)
        ready.told, ready.reason = said(events), "".join(reject["reason"] for reject in ready.rejects)
        for shard in ready.sets["test"][0].shards:
            *ready.pictures, packed = map(ShardImages(shard.uri).read, read_rows(shard.uri)["images"][0].as_py())
            ready.page = Page.unpack(packed)
            ready.texts = [word.text for word in ready.page.words]
        return ready

    return run


@pytest.mark.parametrize("engine", RESULTS)
def test_every_engine_gives_the_same_page(engine):
    (sheet,) = engines.from_text(as_file(RESULTS[engine]), "a.png").values()
    sheet.put_on(page := Page(200, 100))
    assert_whole(page)


def test_paragraphs_are_kept_where_the_engine_has_them():
    layout = {"BlockType": "LAYOUT_TEXT", "Relationships": [{"Type": "CHILD", "Ids": [one["Id"] for one in T_LINES]}]}
    azure = RESULTS["intelligence sdk"] | {"paragraphs": [{"spans": [{"offset": 0, "length": 11}]}]}
    for result in (RESULTS["hocr"], azure, [*T_LINES, *T_WORDS, layout]):
        assert list(engines.from_text(as_file(result))[1].paragraphs.values()) == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("record", "name", "engine"),
    [
        ({}, "a.hocr", "hocr"),
        ({}, "a.png.ocr.json", "intelligence"),
        ({}, "a_res.json", "paddle 3"),
        ({}, "ocr/a.json", "textract"),
        ({"ocr": "other.html"}, "other.html", "hocr"),
        ({"ocr": "Label.txt"}, "ocr/Label.txt", "paddle labels"),
        ({"ocr": RESULTS["read 3"]}, "unrelated.json", "textract lines"),
        ({"ocr": RESULTS["hocr"]}, "unrelated.json", "textract lines"),
    ],
)
def test_ocr_is_named_or_held_or_found(read, tmp_path, record, name, engine):
    ready = read(record, {name: RESULTS[engine]}, **({"ocr": str(tmp_path / "ocr")} if "/" in name else {}))
    assert_whole(ready.page)
    assert not ready.faults


def test_docvqa_as_it_is_published(read, tmp_path):
    (tmp_path / "documents").mkdir()
    (tmp_path / "a.png").rename(tmp_path / "documents/a.png")
    record = {"image": "documents/a.png", "questionId": 3, "question_types": ["form"], "docId": 2, "data_split": "val"}
    record |= {"ucsf_document_id": "xnbl0037", "ucsf_document_page_no": "14"}
    ready = read(record, {"ocr/a.json": RESULTS["read 2"]}, ocr=str(tmp_path / "ocr"))
    assert (ready.texts, ready.faults) == (TEXTS, [])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ({"total": 9}, "not Textract's Blocks"),
        ("<alto></alto>", "not hOCR"),
        (RESULTS["hocr"][:400], "cut short"),
        (hocr("<span class='ocrx_word'>a</span>"), "no word or line with a bbox"),
        (hocr(hocr_words(), pages=2), "holds 2 pages; give the record a `page`"),
        ({"Blocks": T_LINES, "NextToken": "a"}, "part of a Textract result"),
        ({"Blocks": [*T_LINES, T_WORDS[0]]}, "lacks 'WORDNET'"),
        ({"JobStatus": "FAILED"}, "status is FAILED"),
        ({"status": "running", "createdDateTime": "2024"}, "status is running"),
        ({"readResults": [{"page": 1}]}, "includeTextDetails"),
        ({"readResults": [READ | {"height": 4}]}, "as a viewer shows it"),
        ({"readResults": [{"lines": [7]}]}, "is damaged"),
        (PADDLE | {"doc_preprocessor_res": {"angle": 180}}, "turned the page"),
        (PADDLE | {"rec_texts": ["a"]}, "1 texts and 2 boxes"),
        ("b.png\t[]", "no lines for the image 'a.png'"),
    ],
    ids=range(15),
)
def test_ocr_that_cannot_be_used_rejects_the_record_by_its_name(read, content, reason):
    told = read({"ocr": "x.txt"}, {"x.txt": content}).reason
    assert told.startswith("x.txt: ") and reason in told


def test_hocr_expands_no_declared_entity():
    text = '<!DOCTYPE html [<!ENTITY own "grown">]>' + hocr(span("ocrx_word", BOXES[0], "&own;"))
    assert engines.from_text(text)[1].words[0].text == "&own;"


def test_another_json_file_is_passed_over_only_beside_the_image(read, tmp_path):
    ready = read({}, {"a.json": {"total": 9}})
    assert ready.texts == [] and "a .json file beside the image that is not known OCR" in ready.told
    assert "a.json: its JSON is not" in read({}, ocr=str(tmp_path)).reason


@pytest.mark.parametrize("texts", [['12"', "PIPE"], ['"', '"a"', "4,20"], ['"a"', '"b,c"'], ['"4,20"', "1,5"]])
def test_quotes_are_kept_as_tesseract_read_them(texts):
    frame = pd.read_csv(io.StringIO(raw := tsv(texts)), sep="\t", quoting=3)
    for text in (raw, frame.to_csv(sep="\t", index=False), frame.to_csv(sep="\t"), frame.to_csv()):
        assert [word.text for word in engines.from_text(text)[1].words] == texts


@pytest.mark.parametrize(("name", "size"), [("b.pdf", (100, 50)), ("b.tif", (200, 100))])
def test_a_page_is_picked_from_a_file_and_from_its_ocr(read, tmp_path, name, size):
    Image.new("L", size).save(tmp_path / name, save_all=True, append_images=[Image.new("L", size, 255)])
    for record in ({"image": name, "page": "2.0"}, {"image": f"{name}#page=2"}):
        ready = read(record, {"b.tsv": tsv(["one"], ["two"])})
        assert (ready.texts, ready.faults) == (["two"], [])
        assert Image.open(io.BytesIO(ready.pictures[0])).getpixel((9, 9)) == (255, 255, 255)
    second = {"image": name, "page": 2}
    assert read({"ocr": "b.tsv", "page": 2}).texts == ["two"]
    assert "has 2 pages; give the record a `page`" in read({"image": name}).reason
    assert "counted from 1" in read(second | {"page": 0}).reason
    assert "b.tsv: it has no page 2" in read(second | {"ocr": "b.tsv"}, {"b.tsv": tsv(["one"])}).reason
    assert read(second | {"ocr": "b-2.tsv"}, {"b-2.tsv": tsv(["own"])}).texts == ["own"]
    (tmp_path / "b.tsv").unlink()
    assert read(second, {"b_1_res.json": PADDLE | {"page_index": 1}}).texts == TEXTS


@pytest.mark.parametrize(
    ("record", "source"),
    [
        ({"words": TEXTS, "bounding_boxes": BOXES}, {}),
        ({"tokens": TEXTS, "bboxes": list(map(pairs, BOXES))}, {"csv": True}),
        ({"words": TEXTS, "boxes": BOXES}, {"csv": True}),
        ({"ocr": TEXTS, "places": BOXES}, {"fields": {"words": "ocr", "boxes": "places"}}),
    ],
)
def test_words_beside_their_boxes(read, record, source):
    ready = read(record, **source)
    assert not ready.reason
    assert_whole(ready.page, lines=[])
    assert not ready.faults


def test_words_that_are_not_used_are_told(read):
    assert "3 words and 2 boxes" in read({"words": TEXTS, "boxes": BOXES[:2]}).reason
    assert not read({"words": TEXTS}, {}, "document.inputs=pixels").faults
    ready = read({"words": TEXTS, "boxes": BOXES}, {"a.tsv": tsv(["file"])})
    assert (ready.texts, ready.faults) == (["file"], []) and "their `words` is left out" in ready.told


def test_boxes_off_the_page_are_rejected_unless_they_are_few(read):
    on, off = {"text": "a", "bbox": [190, 90, 205, 102]}, {"text": "b", "bbox": [600, 850, 700, 900]}
    for record in ({"words": [on, off]}, {"words": ["a", "b"], "boxes": [on["bbox"], off["bbox"]]}):
        assert "1 of its 2 boxes are off the 200x100 page" in read(record).reason
    assert "off the 200x100" in read({"ocr": [{"transcription": "b", "points": pairs(off["bbox"])}]}).reason
    assert "1 sample(s) have a box that is off the page" in read({"words": [on] * 60 + [off]}).told


def test_boxes_that_may_be_thousandths_are_pointed_out(read, tmp_path):
    Image.new("L", (1700, 2200)).save(tmp_path / "a.png")
    assert "may be thousandths" in read({"words": ["a"], "boxes": [[900, 900, 990, 990]]}).told


@pytest.mark.parametrize(
    "record",
    [
        {"context": PASSAGE},
        {"paragraphs": [PASSAGE]},
        {"words": TEXTS},
        {"ocr": "NET DUE 9"},
        {"back": "b.png"},
        {"weight": 0},
    ],
)
def test_a_field_that_matters_stops_the_job_until_it_is_ignored(read, record):
    (stop,), (name,) = read(record).faults, record
    assert f"`{name}` is not read" in stop and not read(record, ignore=[name]).faults


def test_harmless_fields_stop_nothing(read, tmp_path):
    held = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    words = [{"text": "a", "bbox": BOXES[0], "label": "header", "words": [{"text": "b"}]}]
    for record in (
        {"image": held, "file_name": "a.png", "source": "report.pdf", "label": "invoice", "page": "iv", "tokens": 7},
        {"words": words, "ocr": "a.hocr"},
        {"image_local_name": "a.png", "evidence": ["Table/list"], "ocr_output_file": "a.json"},
    ):
        assert read(record).faults == []
