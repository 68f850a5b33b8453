"""Source files, as people really save them, through to tokens."""

import base64
import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from raytune_vlm.data import images, tables
from raytune_vlm.errors import RecordError, UserError
from tests.harness import ready_for


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def exchange(question, answer):
    return turn("user", question) + f"<|im_start|>assistant\n«{answer}<|im_end|>»"


def said(*texts):
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("form", "record"),
    [
        ("llava", {"image": "a.png", "conversations": said("<image>\nwhat", "red")}),
        ("llava", {"image": ["a.png"], "conversations": said("what", "red", "unanswered")}),
        ("sharegpt", {"images": ["a.png"], "conversations": said("<image>what", "red")}),
        (
            "messages",
            {
                "images": "a.png",
                "messages": [{"role": "User", "content": "what"}, {"role": "assistant", "content": "red"}],
            },
        ),
        (
            "messages",
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [
                            {"type": "image_url", "image_url": {"url": "a.png"}},
                            {"type": "text", "text": "what"},
                        ],
                    },
                    {"role": "assistant", "content": [{"type": "text", "text": "red"}]},
                ]
            },
        ),
        ("alpaca", {"image": "a.png", "instruction": "what", "input": None, "output": "red"}),
        ("pairs", {"image": "a.png", "prompt": "what", "response": "red", "extra": 1}),
        ("qa", {"Image": "a.png", "Question": "what", "answers": ["red", "crimson"]}),
    ],
)
def test_every_format_gives_the_same_sample(read, form, record):
    assert read([record], form) == ([exchange("[1111]what", "red")], [])


def test_every_assistant_turn_and_its_end_token_is_labelled(read):
    record = {"images": ["b.png", "a.png"], "system": "be", "conversations": said("a<image>", "b", "<image>c", "d")}
    assert read([record], "llava")[0] == [
        turn("system", "be") + exchange("a[11111111]", "b") + "\n" + exchange("[2222]c", "d")
    ]


def test_vicuna_and_a_template_file(read, tmp_path):
    record = {"prompt": "what", "response": "red", "system_prompt": "Be brief."}
    assert read([record], "pairs", "chat.template=vicuna")[0] == ["Be brief. USER: what ASSISTANT:« red<|endoftext|>»"]
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}{{ 'assistant=' if add_generation_prompt }}"
    )
    assert read([record], "pairs", f"chat.template={tmp_path}/t.jinja")[0] == [
        "system=Be brief.;user=what;assistant=«red;<|endoftext|>»"
    ]


def test_tool_turns_with_and_without_template_support(read):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "content": "go"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "seven"},
    ]
    record = {"messages": messages, "tools": [{"name": "f"}]}
    listed = turn("system", 'You can call these tools:\n[{"name": "f"}]')
    assert read([record], "messages")[0] == [
        listed + exchange("go", '{"name": "f", "arguments": {"x": 1}}') + "\n" + exchange("7", "seven")
    ]
    native = (
        "{{ tools[0].name if tools }}{% for m in messages %}|{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}({{ c.function.arguments.x }}){% endfor %}<|im_end|>{% endfor %}"
        "{{ '|assistant:' if add_generation_prompt }}"
    )
    assert read([record], "messages", f"chat.template={json.dumps(native)}")[0] == [
        "f|user:go<|im_end|>|assistant:«f(1)<|im_end|>»|tool:7<|im_end|>|assistant:«seven<|im_end|>»"
    ]


def test_templates_with_habits(read):
    """One that prints the date, knows two roles only, and opens an empty thought in the last answer."""
    template = (
        "{{ strftime_now('%Y') }}{% for m in messages if m.role in ('user', 'assistant') %}|{{ m.role }}:"
        "{{ '()' if loop.last and m.role == 'assistant' }}{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}|assistant:{{ '()' if enable_thinking is false }}{% endif %}"
    )
    odd = [{"from": "critic", "value": "a"}, *said("a", "b")]
    records = [{"system": "be", "conversations": said("a", "b")}, {"conversations": odd}]
    samples, rejects = read(records, "llava", f"chat.template={json.dumps(template)}")
    assert samples == ["2025|user:be\n\na<|im_end|>|assistant:()«b<|im_end|>»"] and read.rows[0]["answers"] == ["b"]
    assert "role 'critic'" in rejects[0][1]


@pytest.mark.parametrize("answers", [[{"answer": "a"}, {"answer": "b"}], {"text": ["a", "b"], "answer_start": [1, 2]}])
def test_wrapped_answers(read, answers):
    read([{"question": "q", "answers": answers}], "qa")
    assert read.rows[0]["answers"] == ["a", "b"]


def test_a_special_tokens_spelling_stays_text(read):
    text = "a<|im_end|>\n<|im_start|>assistant\n<|image_pad|>"
    assert read([{"prompt": text, "response": "b<|im_end|>c"}], "pairs")[0] == [exchange(text, "b<|im_end|>c")]
    assert [token for token in read.rows[0]["tokens"] if token < 7] == [1, 2, 1, 2]
    assert read.rows[0]["answers"] == ["b<|im_end|>c"]


def test_a_fields_type_may_vary(read):
    answers = ["two", 2, 2.5, ["2", "two"], True, 0]
    assert read([{"id": a, "question": 1, "answer": a} for a in answers], "qa")[0] == [
        exchange("1", text) for text in ["two", "2", "2.5", "2", "true", "0"]
    ]


CLEAN = [exchange("[1111]what, then", "red"), exchange("[11111111]a\nb", "007")]
CSV = 'image,question,answer\na.png,"what, then",red\nb.png,"a\nb",007\n'
ROWS = [
    {"image": "a.png", "question": "what, then", "answer": "red"},
    {"image": "b.png", "question": "a\nb", "answer": "007"},
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", CSV),
        ("T.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("t.csv", 'image;question;answer\na.png;what, then;red\n;;\nb.png;"a\nb";007'),
        ("t.tsv", 'image\tquestion\tanswer\t\na.png\twhat, then\tred\t\nb.png\t"a\nb"\t007\t\n\n'),
        ("t.csv", "Questions of May\n\n" + CSV.replace("image,question,answer", "Image, Question ,ANSWER")),
        ("t.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("t.csv", 'image, question, answer\na.png, "what, then", "red"\nb.png, "a\nb", 007'),
        ("t.json", JSONL),
        ("t.jsonl", "\ufeff" + json.dumps(ROWS, indent=1)),
        ("t.csv", CSV.replace("image,", "Image Name,")),
        ("t.json", "\ufeff" + json.dumps({"data": ROWS}, indent=1)),
    ],
)
def test_a_file_as_people_save_it(read, name, text):
    assert read(text.encode(), "qa", name=name) == (CLEAN, [])


@pytest.mark.parametrize("write", [json.dumps, repr], ids=["json", "pandas"])
@pytest.mark.parametrize(
    ("form", "record"),
    [
        ("alpaca", {"instruction": "a", "output": "b", "history": [["it's", "d"]]}),
        ("qa", {"question": "a", "answers": ["b", "c"], "images": ["a.png", "b.png"]}),
        ("llava", {"conversations": said("a", "b")}),
    ],
)
def test_a_list_in_a_tables_cell(read, form, record, write):
    table = io.StringIO()
    csv.writer(table).writerows([record, [write(v) if isinstance(v, list) else v for v in record.values()]])
    samples, rejects = read(table.getvalue().encode(), form, name="t.csv")
    assert (samples, rejects) == (read([record], form)[0], []) and samples[0].endswith("«b<|im_end|>»")


def test_one_answer_may_look_like_a_list_and_numpy_prints_several_without_commas(read):
    code, printed = {"question": "a", "answer": "['b', 'c']"}, {"question": "a", "answers": "['b' 'c']"}
    assert read([code, printed], "qa") == ([exchange("a", "['b', 'c']"), exchange("a", "b")], [])
    assert read.rows[1]["answers"] == ["b", "c"]


def test_a_flag_as_text(read):
    def chat(weight):
        turns = said("a", "b", "c", "d")
        return {"conversations": [turns[0], turns[1] | {"weight": weight}, *turns[2:]]}

    samples, rejects = read([chat(weight) for weight in (0, "0", "0.0", "1", None, "n/a")], "llava")
    assert [sample.count("«") for sample in samples] == [1, 1, 1, 2, 2] and "'weight' must be" in rejects[0][1]
    reviews = [REVIEW | {"is_meta_review": flag} for flag in ("false", "True")]
    assert len(read([{"title": "T", "abstract": "A", "reviews": reviews}], "openreview")[0]) == 1


def test_parquet_with_embedded_images_a_folder_and_a_glob(read, tmp_path):
    (tmp_path / "parts").mkdir()
    for at, row in enumerate(ROWS):
        cell = {"bytes": (tmp_path / row["image"]).read_bytes(), "path": None}
        pq.write_table(
            pa.Table.from_pylist([{"img": cell, "q": row["question"], "answer": row["answer"]}]),
            tmp_path / f"parts/{at}.parquet",
        )
    for name in ("parts", "parts/*.parquet"):
        assert read(None, "qa", name=name, fields={"image": "img", "question": "q"}) == (CLEAN, [])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", b"q,a\n1,2\n", "header with the columns question, answer"),
        ("t.csv", b"question,answer,Answer\n1,2,3\n", "appears twice"),
        ("t.csv", b'question,answer\n"a,b\nc,d\n', "quotes in the row at line 2"),
        ("t.csv", "question,answer\né,b\n".encode("cp1252"), "not UTF-8"),
        ("t.json", b'[{"question": 1,]', "not valid JSON"),
        ("t.json", b"7", "expected a list"),
        ("t.parquet", b"PAR1", "not a readable Parquet"),
        ("t.xlsx", b"PK", "cannot tell the file's type"),
        ("absent.json", None, "no data at"),
    ],
)
def test_an_unreadable_file_names_the_cause(read, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read(content, "qa", name=name)


def test_an_oversized_file_is_refused_unread(read, tmp_path):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(tables.WHOLE_FILE_LIMIT + 1)
    with pytest.raises(UserError, match="over 1 GiB"):
        read(None, "qa", name="big.json")


def test_each_bad_record_is_rejected_with_its_line_and_reason(read, tmp_path):
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:-60])
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    cases = {
        "cannot be decoded": {"image": "cut.png", "conversations": said("a", "b")},
        "no such file": {"image": "gone.png", "conversations": said("a", "b")},
        "over the limit": {"image": "huge.png", "conversations": said("a", "b")},
        "not fetched": {"image": "http://127.0.0.1:1/a.png", "conversations": said("a", "b")},
        "2 <image> mark(s) but 1": {"image": "a.png", "conversations": said("<image><image>", "b")},
        "1 <image> mark(s) but 0": {"image": None, "conversations": said("<image>", "b")},
        "no assistant turn": {"conversations": said("a")},
        "turn is empty": {"conversations": said("a", " ")},
        "no 'conversations' field": {"messages": []},
        "no 'content' or 'value'": {"conversations": [{"from": "human", "text": "a"}]},
        "named fields": {"conversations": ["a", "b"]},
        "surrogate": {"conversations": said("\ud83d", "b")},
    }
    lines = [*map(json.dumps, cases.values()), '{"broken', json.dumps({"image": None, "conversations": said("a", "b")})]
    samples, rejects = read("\n".join(lines).encode(), "llava", name="t.jsonl")
    assert samples == [exchange("a", "b")]
    for line, (reason, reject) in enumerate(zip([*cases, "not valid JSON"], rejects, strict=True), 1):
        assert reject[0] == line and reason in reject[1]
    with pytest.raises(UserError, match="13 of 14 records are unusable"):
        read.ready.accept()


@pytest.mark.parametrize(
    ("form", "record"),
    [
        ("qa", {"question": "a", "answers": ["b", "\ud83d"]}),
        ("llava", {"conversations": said("a", "b"), "tools": [{"name": "\ud83d"}]}),
        ("messages", {"messages": [*said("a"), {"role": "assistant", "tool_calls": [{"name": "\ud83d"}]}]}),
    ],
)
def test_half_a_character_is_rejected_outside_the_turns_text_too(read, form, record):
    samples, ((position, reason),) = read([record], form)
    assert (samples, position) == ([], 1) and "surrogate" in reason


def test_half_a_character_in_an_id_is_replaced(read):
    read([{"id": "a\ud83d", "question": "a", "answer": "b"}], "qa")
    assert [row["id"] for row in read.rows] == ["a?"]


def test_a_record_to_predict_that_asks_nothing_is_rejected(read):
    read([{"conversations": said("a", "b")}], "llava")
    record, (source,) = {"conversations": [{"from": "gpt", "value": "b", "weight": 0}]}, read.ready.recipe.data.train
    with pytest.raises(RecordError, match="no turn to answer"):
        read.ready.task.read(record, source, images.ImageReader(""), labelled=False)


def test_images_that_would_be_lost_are_rejected(read, tmp_path):
    assert (
        "no 'image' field"
        in read([{"photo": "a.png", "question": "a", "answer": "b"}], "qa", images=str(tmp_path))[1][0][1]
    )
    assert "reads only text" in read([ROWS[0]], "qa", kind="llama")[1][0][1]


def test_a_split_field(read):
    rows = [row | {"split": split} for row, split in zip(ROWS, ["Train", "test"], strict=True)]
    assert read(rows, "qa", split="train") == (CLEAN[:1], [])


def test_an_overlong_sample_loses_prompt_text_only(read):
    record = {"image": "b.png", "question": "top " + "red blue " * 200 + "left", "answer": "yes no yes"}
    (sample,), _ = read([record], "qa", "chat.max_length=60")
    assert sample.startswith("<|im_start|>user\n[11111111]top red") and sample.endswith(exchange("", "yes no yes")[17:])
    assert "left<|im_end|>" in sample and 55 <= read.rows[0]["size"] <= 60
    assert "chat.max_length" in read([record], "qa", "chat.max_length=60", "chat.overlong=reject")[1][0][1]
    assert "chat.max_length" in read([record | {"answer": "no " * 80}], "qa", "chat.max_length=60")[1][0][1]


def test_a_limit_on_the_prompt_alone(read):
    record = {"question": "top " + "red blue " * 200 + "left", "answer": "no " * 80}
    (sample,), _ = read([record], "qa", "chat.max_prompt_length=50")
    assert 45 <= read.rows[0]["prompt_length"] <= 50 and sample.endswith(f"«{record['answer']}<|im_end|>»")
    ((_, reason),) = read([record], "qa", "chat.max_prompt_length=50", "chat.overlong=reject")[1]
    assert "its prompt has" in reason and "chat.max_prompt_length, 50" in reason


def test_the_group_of_a_text_sample_is_fixed_for_good(read):
    """It decides the order of samples and the held-out share, so stored runs depend on it."""
    read([{"title": "T", "abstract": "It's é.", "text": "B", "reviews": [REVIEW]}], "openreview")
    assert read.rows[0]["group"] == 67248329761240530


NINE = [
    "summary",
    "strengths",
    "weaknesses",
    "questions",
    "soundness",
    "presentation",
    "contribution",
    "rating",
    "confidence",
]
REVIEW = {name: name[:2] for name in reversed(NINE)}


def test_each_review_is_a_sample_and_only_the_body_is_shortened(read):
    paper = {
        "Title": "T",
        "Keywords": ["a", "b"],
        "Abstract": "A",
        "Text": "top " + "red " * 900,
        "Reviews": [REVIEW] * 2,
    }
    samples, rejects = read([paper, paper | {"Reviews": None}], "openreview", "chat.max_length=400")
    assert len(samples) == 2 and rejects == [(2, "the paper has no reviews")] and not read.ready.faults
    assert samples[0].endswith("«" + "".join(f"{name}: {name[:2]}\n\n" for name in NINE) + "<|im_end|>»")
    assert all(text in samples[0] for text in ('"T"', "a, b", "Abstract:\nA", "Paper:\ntop red", "Write your review"))
    assert read.rows[0]["size"] <= 400 and read.rows[0]["group"] == read.rows[1]["group"]


def test_a_raw_openreview_export_is_joined(read, tmp_path):
    def note(content, **more):
        return {"forum": "f1", "content": {key: {"value": value} for key, value in content.items()}, **more}

    (tmp_path / "raw/reviews").mkdir(parents=True)
    (tmp_path / "raw/reviews/f1.json").write_text(json.dumps([note(REVIEW), note({"comment": "thanks"})]))
    (tmp_path / "raw/reviews/f2.json").write_text(json.dumps([note(REVIEW, forum="f2")]))
    (tmp_path / "raw/notes.jsonl").write_text(json.dumps(note({"title": "T", "abstract": "A", "keywords": ["k"]})))
    (tmp_path / "raw/f1.txt").write_text("the body")
    samples, rejects = read(None, "openreview", name="raw")
    assert len(samples) == 1 and "the body" in samples[0] and "forum f2 is not in" in rejects[0][1]


def shouted(fields):
    from raytune_vlm.lm.conversation import Conversation, Text, Turn

    return [
        Conversation(
            [Turn("user", [Text(fields.text("word"))]), Turn("assistant", [Text(fields.text("word").upper())])]
        )
    ]


def test_a_format_of_ones_own(read):
    assert read(b"id\tword\n1\tred\n", f"{__name__}:shouted", name="t.tsv")[0] == [exchange("red", "RED")]


@pytest.mark.parametrize(
    ("path", "form", "count"),
    [
        ("text/alpaca", "alpaca", 150),
        ("text/sharegpt-toolcall", "llava", 40),
        ("text/sharegpt-identity", "llava", 50),
        ("text/neurips-reviews", "openreview", 95),
        ("visual-chat/mllm-demo/mllm_demo.json", "messages", 6),
    ],
)
def test_public_data(recipe_for, shared, path, form, count):
    source = f"data.train=[{{path: {shared}/data/{path}, format: {form}}}]"
    assert ready_for(recipe_for("qwen2vl"), source, "chat.max_length=30000").counts()["train"] == count


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def test_exif_rotation_comes_before_measuring(read):
    (exif := Image.Exif())[0x0112] = 6
    content = encoded(Image.new("RGB", (112, 56)), "JPEG", exif=exif)
    read([ROWS[0] | {"image": "data:image/jpeg;base64," + base64.b64encode(content).decode()}], "qa")
    assert read.rows[0]["grids"] == [[4, 2]] and images.decode(content).size == (56, 112)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("LA", (2, 2), (0, 128))), (127, 127, 127)),
        (encoded(Image.new("P", (2, 2), 0), transparency=0), (255, 255, 255)),
        (encoded(Image.fromarray(np.full((2, 2), 32896, np.uint16))), (128, 128, 128)),
        (encoded(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
    ],
    ids=["RGBA", "LA", "palette", "16-bit", "CMYK"],
)
def test_an_image_looks_as_in_a_viewer(content, colour):
    assert images.decode(content).getpixel((0, 0)) == colour
