"""A damaged record is read or rejected, and never ends the job. Records that are merely huge are quick."""

import io
import json
import random
from contextlib import suppress

import numpy as np
import PIL.Image
import pytest

from raytune_vlm import load_recipe
from raytune_vlm.data import images
from raytune_vlm.errors import RecordError
from raytune_vlm.lm import shortening, template
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.lm.tokens import TooLong
from raytune_vlm.tasks.document.docvqa import read_docvqa
from raytune_vlm.tasks.document.settings import DocumentSource
from raytune_vlm.tasks.reading import record_rows
from tests import graphs, tiny
from tests.gui_data import SHORT
from tests.harness import ready_for
from tests.mutations import damaged, mutated
from tests.tasks.document.test_ocr import ASKED as ASKED_OF_PAGE
from tests.tasks.document.test_ocr import RESULTS, tsv
from tests.tasks.graph.test_formats import TABLE

COUNT = 100
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
ASKED = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what"}]}
CALLING = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "red", "tool_call_id": "1"}]
ANSWER = {"role": "assistant", "content": "red", "weight": 0.5}
SEEN = {"image": "a.png"}
GRAPH = {"nodes": [{"id": 0, "kind": "a"}, {"id": 1, "kind": "b"}], "links": [{"source": 0, "target": 1}], "label": 1}
RECORDS = [
    ("chat", "messages", {"messages": [ASKED, *CALLING, ANSWER], "images": ["a.png"], "tools": [{"name": "f"}]}),
    ("chat", "llava", SEEN | {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "no"}]}),
    ("chat", "alpaca", {"instruction": "what", "input": "a", "output": "red", "history": [["a", "no"]]}),
    ("chat", "preference", SEEN | {"prompt": [ASKED], "chosen": [ANSWER], "rejected": "blue"}),
    ("chat", "kto", {"prompt": "what", "completion": "red", "label": False}),
    ("chat", "prompts", {"prompt": "what", "reward_model": {"ground_truth": "red"}}),
    ("gui", "showui", {"img_url": "a.png", "element": [{"instruction": "a", "bbox": [0.1, 0.1, 0.5, 0.5]}]}),
    ("gui", "steps", SEEN | {"task": "a", "action": "CLICK", "position": [0.2, 0.3], "action_space": "web"}),
]


@pytest.mark.parametrize(("task", "form", "record"), RECORDS, ids=[one[1] for one in RECORDS])
def test_a_damaged_record_is_a_reject(model, tmp_path, task, form, record):
    tiny.picture(tmp_path / "a.png", 1, (56, 56))
    source = {"path": str(tmp_path / "data.jsonl"), "format": form}
    objective = {"preference": "dpo", "kto": "kto", "prompts": {"name": "grpo", "rewards": ["anls"]}}.get(form, "sft")
    options = {"gui": {"prompts": SHORT}} if task == "gui" else {}
    tree = {"task": task, "model": {"name": model("qwen2vl")}, "data": {"train": [source]}, "objective": objective}
    recipe, rng, reader = load_recipe(tree | options), random.Random(0), images.ImageReader(str(tmp_path))
    place, made = (recipe.make_task(), recipe.data.train[0], "data.jsonl", 1), 0
    assert record_rows(*place, record, reader, True)
    for _ in range(COUNT):
        with suppress(RecordError):
            made += bool(record_rows(*place, mutated(record, rng), reader, True))
    assert 0 < made < COUNT


@pytest.mark.parametrize(("form", "record"), [("node_link", GRAPH), ("table", TABLE[0])])
def test_a_damaged_graph_is_a_reject(tmp_path, form, record):
    rng = random.Random(0)
    lines = [json.dumps(record), *(json.dumps(mutated(record, rng), default=str) for _ in range(COUNT))]
    (file := tmp_path / "graphs.jsonl").write_text("\n".join(lines))
    ready = ready_for(graphs.recipe_on(tmp_path, str(file), form, ()))
    assert 0 < len(ready.rejects) == len(lines) - ready.counts()["train"] < COUNT


@pytest.mark.parametrize("engine", [*RESULTS, "tesseract"])
def test_damaged_ocr_is_a_reject(tmp_path, engine):
    given, rng, made = RESULTS.get(engine) or tsv(["NET", "DUE"]), random.Random(0), 0
    tiny.picture(tmp_path / "a.png", 1, (200, 100))
    source = DocumentSource(path=str(tmp_path / "data.jsonl"), format="docvqa")
    for number in range(COUNT // 3):
        content = (
            damaged(given.encode(), rng)
            if isinstance(given, str)
            else json.dumps(mutated(given, rng), default=str).encode()
        )
        (tmp_path / f"{number}.txt").write_bytes(content)
        with suppress(RecordError):
            read_docvqa(ASKED_OF_PAGE | {"ocr": f"{number}.txt"}, source, images.ImageReader(str(tmp_path)), True)[
                2
            ].packed()
            made += 1
    assert made


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "GIF", "WEBP", "BMP"])
def test_a_damaged_image_is_a_reject(kind):
    (exif := PIL.Image.Exif())[0x0112], rng, refused = 6, random.Random(0), 0
    PIL.Image.new("RGB", (9, 7), "red").save(file := io.BytesIO(), kind, exif=exif)
    for _ in range(150):
        try:
            images.ImageReader("").load(damaged(file.getvalue(), rng))
        except RecordError:
            refused += 1
    assert 0 < refused < 150


def test_an_image_of_extreme_shape_is_refused_and_a_deep_one_keeps_its_shades():
    PIL.Image.new("1", (1, 70_000)).save(file := io.BytesIO(), "PNG")
    with pytest.raises(RecordError, match="65,535 pixels a side"):
        images.decode(file.getvalue())
    shades = np.arange(600, dtype=np.uint16)[:, None] * 100
    PIL.Image.fromarray(shades).save(file := io.BytesIO(), "PNG")
    assert np.array_equal(np.asarray(images.decode(file.getvalue()))[..., 0], (shades / 257).round())


@pytest.fixture
def tokeniser(model):
    def make(*overrides):
        return load_recipe({"model": {"name": model("llama")}, "data": {}}, overrides).make_task().tokeniser

    return make


def chat(*questions):
    turns = ((Turn("user", [Text(one)]), Turn("assistant", [Text("yes")])) for one in questions)
    return Conversation([turn for pair in turns for turn in pair])


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(tiny.WORDS, k=count))


def test_many_turns_are_shortened_as_they_would_be_one_by_one_with_few_renders(tokeniser, monkeypatch):
    tokenise, given = tokeniser("chat.max_length=1500"), chat(*(words(60 + n % 7, n) for n in range(30)))
    renders, apply = [], template.apply
    monkeypatch.setattr(template, "apply", lambda *given: renders.append(1) or apply(*given))
    quick = tokenise(given, [])
    assert quick.shortened and len(quick.ids) <= 1500 and len(renders) < 2 * 30 + 20
    monkeypatch.setattr(shortening, "_MERGES", 10**6)
    assert tokenise(given, []).columns() == quick.columns()


def test_a_huge_turn_is_cut_before_it_is_tokenised(tokeniser, monkeypatch):
    tokenise, ends, lengths = tokeniser("chat.max_length=100"), (words(200, 1), words(200, 2)), []
    encode = tokenise._rows._piece
    monkeypatch.setattr(tokenise._rows, "_piece", lambda text, *more: lengths.append(len(text)) or encode(text, *more))
    huge = chat((" red" * 10**6 + " ").join(ends))
    assert tokenise(huge, []).columns() == tokenise(chat(" ".join(ends)), []).columns() and max(lengths) < 10_000
    with pytest.raises(TooLong, match="characters and cannot be made to fit"):
        tokeniser("chat.max_length=100", "chat.overlong=reject")(huge, [])


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"content": "a\ufdd0"}, r"U\+FDD0"),
        ({"tool_calls": [{"name": "f", "arguments": '{"a":' * 2000 + "1" + "}" * 2000}]}, "nested too deeply"),
        ({"content": "a", "weight": 10**400}, "weight is inf"),
    ],
)
def test_what_cannot_be_trained_as_written_is_a_reject(model, turn, message):
    source = {"path": "/data.jsonl", "format": "messages"}
    recipe = load_recipe({"model": {"name": model("llama")}, "data": {"train": [source]}})
    record = json.loads(json.dumps({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", **turn}]}))
    with pytest.raises(RecordError, match=message):
        record_rows(recipe.make_task(), recipe.data.train[0], "data.jsonl", 1, record, images.ImageReader("/"), True)
