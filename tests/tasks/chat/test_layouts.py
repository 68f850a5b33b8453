"""The layouts of TRL, LLaMA-Factory, ms-swift, Axolotl, OpenAI and Anthropic, each with the text that it must give."""

import base64
import json

import pytest
import torch
from PIL import Image
from pytest import approx

import raytune_vlm
from raytune_vlm import UserError
from tests.harness import fit
from tests.tasks.chat.test_formats import exchange, turn

ASKED, ONE = {"role": "user", "content": "what"}, exchange("what", "red")
CALL = {"name": "top", "arguments": {"of": 1}}


def answer(content="red", **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def parts(*given, role="user"):
    return {"role": role, "content": [*given]}


def only(read, record, form="messages", *overrides, **source):
    """The one sample of a record that neither is rejected nor stops the job."""
    samples, rejects = read([record], form, *overrides, **source)
    assert not rejects and not read.ready.faults
    return samples[0]


WHAT = {"type": "text", "text": "what"}
TWO = turn("user", "a") + turn("assistant", "b")
TRAINED_TWO = exchange("a", "b") + "\n"
OFF = [{"loss": False}, {"loss_weight": 0.0}, {"loss_scale": 0}, {"train": "false"}, {"masked": True}, {"weight": "0"}]
GIVEN = [{"role": "user", "content": "a"}, answer("b")]
SAME = [
    ("pairs", {"prompt": [ASKED], "completion": [answer()]}, ONE),
    ("pairs", {"prompt": [*GIVEN, ASKED], "completion": [answer()]}, TWO + ONE),
    ("pairs", {"prompt": json.dumps([ASKED]), "completion": "red"}, ONE),
    ("pairs", {"prompt": "what", "response": [ASKED, answer()]}, ONE),
    ("pairs", {"query": "what", "response": "red", "history": [["a", "b"]]}, TRAINED_TWO + ONE),
    ("qa", {"question": "what", "answer": "red", "history": GIVEN}, TRAINED_TWO + ONE),
    (
        "sharegpt",
        {"conversation": [{"human": "a", "assistant": "b"}, {"human": "what", "assistant": "red"}]},
        TRAINED_TWO + ONE,
    ),
    *(("messages", chat(ASKED, {"role": role, "content": "red"}), ONE) for role in ("model", "ChatGPT", "bot")),
    *(("messages", chat(parts({"type": "text", key: "what"}), answer()), ONE) for key in ("value", "content")),
    *(("messages", chat(GIVEN[0], answer("b", **off), ASKED, answer()), TWO + ONE) for off in OFF),
    ("messages", chat(ASKED | {"loss_weight": 0.0}, answer(loss_weight=1.0, loss=True)), ONE),
    ("messages", chat(answer("b"), ASKED, answer()), turn("assistant", "b") + ONE),
    ("messages", chat(ASKED, answer([{"text": "a", "weight": 0}, {"text": " red"}])), ONE.replace("«red", "a« red")),
    ("messages", chat(ASKED, answer([{"text": "red"}, {"text": " a", "loss": False}])), ONE.replace("red", "red» a«")),
]


@pytest.mark.parametrize(("form", "record", "text"), SAME)
def test_a_layout_of_text(read, form, record, text):
    assert only(read, record, form, kind="llama") == text


BOXES = [{"text": "top", "box": [1, 2]}, {"type": "left", "box": [3, 4]}]


@pytest.mark.parametrize("value", [[10, 12, 60, 22], [], BOXES, {"answer": 1}, [["a"], ["b"]]])
def test_an_answer_that_is_a_list_or_an_object_is_json(read, value):
    expected = exchange("what", json.dumps(value))
    for given in (value, json.dumps(value)):
        assert only(read, {"question": "what", "answer": given}, "qa") == expected
        assert only(read, {"prompt": "what", "response": given}, "pairs") == expected
    assert not value or only(read, chat(ASKED, answer(value))) == expected


@pytest.mark.parametrize(
    ("form", "lists", "answers"),
    [
        ("qa", "auto", ["a", "b"]),
        ("qa", "json", ['["a", "b"]']),
        ("pairs", "auto", ['["a", "b"]']),
        ("pairs", "alternatives", ["a", "b"]),
        ("pairs", "lines", ["a\nb"]),
    ],
)
def test_a_list_of_texts_is_what_the_source_says(read, form, lists, answers):
    names = ("question", "answer") if form == "qa" else ("prompt", "response")
    only(read, dict(zip(names, ("what", ["a", "b"]), strict=True)), form, answer_lists=lists)
    assert read.rows[0]["answers"] == answers and ("as alternatives" in read.said) == ((form, lists) == ("qa", "auto"))


def test_a_prompt_and_an_answer_of_several_columns(read):
    prompt = "{{ context }}\n{{ question }}{% for one in choices %} {{ 'AB'[loop.index0] }}. {{ one }}{% endfor %}"
    source = {"prompt": prompt, "answer": "{{ choices[answer | int] }}"}
    table = b'Context,Question,Choices,Answer\n{{ 7 }},what,"[""top"", ""red""]",1\n'
    assert read(table, "qa", name="t.csv", **source) == ([exchange("{{ 7 }}\nwhat A. top B. red", "red")], [])
    assert not read.ready.faults
    assert "'context' is undefined" in read([{"question": "a", "choices": [], "answer": 0}], "qa", **source)[1][0][1]
    assert "unsafe" in read([{"question": "a", "answer": 0}], "qa", prompt="{{ question.__class__ }}")[1][0][1]
    with pytest.raises(UserError, match="two braces"):
        read(None, "qa", prompt="{context} {question}")
    with pytest.raises(UserError, match="are for the formats"):
        read(None, "messages", prompt="{{ a }}")


RESULT = {"role": "tool", "content": "4"}
USED = {"type": "tool_use", "name": "top", "input": {"of": 1}}


@pytest.mark.parametrize(
    "middle",
    [
        [answer("a"), *[{"role": "tool_call", "content": json.dumps(CALL)}] * 2, RESULT | {"role": "tool_response"}],
        [answer([{"type": "text", "value": "a"}, *[{"type": "tool_call", "value": json.dumps(CALL)}] * 2]), RESULT],
        [answer([{"type": "text", "text": "a"}, USED, USED]), parts({"type": "tool_result", "content": "4"})],
    ],
)
def test_every_way_to_call_tools(read, middle):
    usual = chat(ASKED, answer("a", tool_calls=[{"function": CALL}] * 2), RESULT, answer())
    expected = only(read, usual | {"tools": [{"type": "function", "function": {"name": "top"}}]})
    assert expected.count(json.dumps(CALL)) == 2 and "You can call" in expected
    assert only(read, chat(ASKED, *middle, answer(), functions=[{"name": "top"}])) == expected


def test_every_way_to_give_an_image(read, tmp_path):
    encoded, expected = base64.b64encode((tmp_path / "a.png").read_bytes()).decode(), exchange("[1111]what", "red")
    given = [{"type": "image_url", "value": "a.png"}, {"type": "image", "base64": encoded}]
    given += [{"type": "image", "source": {"type": "base64", "data": encoded}}, {"image": "a.png"}]
    for part in given:
        assert only(read, chat(parts(part, WHAT), answer())) == expected
    fields = [{"file_name": "a.png"}, {"img": "a.png"}, {"image": "", "images": ["a.png"]}, {"image": encoded}]
    marked = [(mark, {"image_1": "a.png", "image_2": None}) for mark in ("<image 1>", "<|image_1|>", "")]
    for mark, more in [*(("", one) for one in fields), *marked, ("<img>a.png</img>\n", {})]:
        assert only(read, {"question": f"{mark}what", "answer": "red", **more}, "qa") == expected
    record = {"instruction": "a", "output": "b", "history": [["<image>what", "red"]], "images": ["a.png"]}
    assert only(read, record, "alpaca") == f"{expected}\n{exchange('a', 'b')}"
    shot = parts({"type": "image_url", "image_url": {"url": "a.png"}}, WHAT, role="tool")
    assert only(read, chat(ASKED, answer(None, tool_calls=[CALL]), shot, answer())).endswith(expected)


def test_every_page_of_a_file_is_shown(read, tmp_path):
    first, second = (Image.new("RGB", (56, 56), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "fax.tif", save_all=True, append_images=[second])
    assert only(read, {"image": "fax.tif", "question": "what", "answer": "red"}, "qa").count("[1111][2222]what") == 1


def test_samples_without_an_image_are_counted_and_a_text_model_takes_marks_as_text(read):
    read(b"image,question,answer\na.png,a,b\n,c,d\n", "qa", name="t.csv")
    assert "1 sample(s) have no image" in read.said
    text = "<image> <video> <img>a.png</img>"
    assert only(read, chat(ASKED | {"content": text}, answer()), kind="llama") == exchange(text, "red")
    assert "have no image" not in read.said


def grounded(**objects):
    asked = ASKED | {"content": "<image><ref-object>"}
    return chat(asked, answer("<bbox>"), images=["wide.png"], objects={"ref": ["top"], **objects})


@pytest.mark.parametrize(
    ("kind", "written"),
    [("qwen2vl", "(100,200),(500,1000)"), ("qwen25vl", "[11, 11, 56, 56]"), ("qwen3vl", "[100, 200, 500, 1000]")],
)
def test_boxes_are_in_the_familys_coordinates_on_the_resized_image(read, tmp_path, kind, written):
    Image.new("RGB", (400, 200)).save(tmp_path / "wide.png")  # which Qwen2.5-VL sees as 112 by 56
    for objects in ({"bbox": [[40, 40, 200, 200]]}, {"bbox": [[0.1, 0.2, 0.5, 1]], "bbox_type": "norm1"}):
        assert only(read, grounded(**objects), kind=kind).endswith(
            f"]top<|im_end|>\n<|im_start|>assistant\n«{written}<|im_end|>»"
        )


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (grounded(), "1 <bbox> mark(s), but its 'objects' has 0"),
        (grounded(bbox=[[0.1, 0.2, 0.5, 0.9]]), "looks like fractions"),
        (grounded(bbox=[[10, 10, 900, 20]]), "off an image of 400 by 200"),
        (grounded(bbox=[[1, 2]], image_id=[1]), "on image 1"),
        (chat(ASKED | {"content": " "}, answer()), "a question is empty"),
        (chat(parts({"type": "text", "words": "a"}), answer()), "no 'text' field"),
        (chat(ASKED | {"content": "<image 2>"}, answer(), images=["a.png"]), "refers to image 2"),
        (chat(ASKED, answer(weight=-1)), "must be 0 or more"),
        (chat(ASKED, answer("<image>"), images=["a.png"]), "mark is in an answer"),
        (chat(answer()), "no assistant turn to learn from"),
    ],
)
def test_what_cannot_be_read_rightly_is_rejected(read, tmp_path, record, reason):
    Image.new("RGB", (400, 200)).save(tmp_path / "wide.png")
    assert reason in read([record], "messages")[1][0][1]


def test_reasoning_is_shown_or_counted(read):
    thought = {"type": "reasoning", "value": "green"}
    records = [chat(ASKED, answer(**{key: "green"})) for key in ("reasoning_content", "thinking")]
    records.append(chat(ASKED, answer([thought, {"type": "text", "value": "red"}])))
    assert read(records, "messages")[0] == [ONE] * 3 and "3 sample(s) have reasoning" in read.said
    shows = template("{{ m.reasoning_content }}{{ m.content }}<|im_end|>")
    assert all("«greenred" in one for one in read(None, "messages", shows, kind="llama")[0]) and not read.said


def template(body, prompt=""):
    turns = f"{{% for m in messages %}}{{{{ m.role }}}}:{body}{{% endfor %}}"
    return "chat.template=" + json.dumps(f"{turns}{{% if add_generation_prompt %}}assistant:{prompt}{{% endif %}}")


def test_templates_that_treat_the_last_answer_apart(read):
    last = "loop.last and m.role == 'assistant'"
    ends = template(f"{{{{ m.content }}}}{{{{ '<|im_end|>' if {last} else '<|im_start|>' }}}}")
    found = only(read, chat(*GIVEN, ASKED, answer()), "messages", ends, kind="llama")
    assert found == "user:a<|im_start|>assistant:b<|im_start|>user:what<|im_start|>assistant:«red<|im_end|>»"
    assert read.branches == ["user:a<|im_start|>assistant:«b<|im_end|>»"]
    thinks = template(f"{{{{ '()' if {last} }}}}{{{{ m.content }}}}<|im_end|>", "()")
    assert "two answers in a row" in read([chat(*GIVEN, answer())], "messages", thinks, kind="llama")[1][0][1]


def test_a_special_token_can_be_trained_and_predicted(read):
    record, kept = chat(ASKED, answer("<|vision_end|>red")), "chat.special_tokens=[<|vision_end|>]"
    only(read, record)
    assert "spell a special token" in read.said and 4 not in read.rows[0]["tokens"]
    only(read, record, "messages", kept)
    trained = read.rows[0]["tokens"][read.rows[0]["prompt_length"] :]
    assert trained[0] == 4 and read.ready.task.tokeniser.text(trained) == read.rows[0]["answers"][0]
    assert "spell" not in read.said
    for token in ("<|im_end|>", "<|image_pad|>", "red"):
        with pytest.raises(UserError, match="special_tokens"):
            read(None, "messages", f"chat.special_tokens=['{token}']")


def test_a_weight_multiplies_its_tokens_loss(recipe_for, tmp_path):
    def run(*records):
        (tmp_path / "w.json").write_text(json.dumps(records))
        data = f"data.train=[{{path: {tmp_path}/w.json, format: messages}}]", "data.validation=[]"
        return fit(recipe_for("llama"), *data, "train.max_steps=2", "lora.rank=0")

    other = chat(*GIVEN)
    copies = run(*[chat(ASKED, answer())] * 3, other, other)
    for weighted in (run(chat(ASKED, answer(loss_scale=1.5)), other), run(chat(ASKED, answer(weight=3)), other, other)):
        assert weighted.curve() == approx(copies.curve(), abs=1e-5)
        torch.testing.assert_close(weighted.weights(), copies.weights(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("rank", [0, 2])
def test_an_export_stops_at_the_end_token_that_it_was_trained_on(recipe_for, tmp_path, rank):
    run = fit(recipe_for("llama"), "train.max_steps=1", "data.validation=[]", f"lora.rank={rank}")
    raytune_vlm.export(run.folder, tmp_path / "out", merge=True)
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [0, 2]


def test_an_entry_of_dataset_info(read, tmp_path):
    (tmp_path / "sets").mkdir()
    said = [{"who": "Q", "says": "<image>what"}, {"who": "A", "says": "red"}]
    (tmp_path / "sets/mine.json").write_text(json.dumps([{"talk": said, "shots": ["a.png"]}]))
    tags = {"role_tag": "who", "content_tag": "says", "user_tag": "Q", "assistant_tag": "A"}
    mine = {"file_name": "sets/mine.json", "formatting": "sharegpt", "tags": tags}
    entries = {"mine": mine | {"columns": {"messages": "talk", "images": "shots"}}}
    entries |= {"sound": mine | {"columns": {"audios": "a"}}, "pairs": mine | {"columns": {"chosen": "a"}}}
    found = read(entries, "llamafactory", name="dataset_info.json", entry="mine")
    assert found == ([exchange("[1111]what", "red")], []) and not read.ready.faults
    assert raytune_vlm.load_recipe(read.ready.recipe) == read.ready.recipe
    for entry, cause in {"pairs": "ranking: true", "sound": "`audios`", "mnie": "'mine'"}.items():
        with pytest.raises(UserError, match=cause):
            read(None, "llamafactory", name="dataset_info.json", entry=entry)
