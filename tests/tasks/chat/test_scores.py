import json
import re

import pytest
from pytest import approx

from raytune_vlm.errors import UserError
from raytune_vlm.jobs.sweep.trials import Sweep
from raytune_vlm.lm.conversation import Conversation, Text, Turn
from raytune_vlm.lm.json_schema import AnswerSchema
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.template import Template
from raytune_vlm.recipe import load_recipe
from raytune_vlm.tasks import json_scores, text_scores
from raytune_vlm.tasks.chat.calls import syntax_of
from tests import published
from tests.harness import fit, ready_for, scores_of

ITEM = {"type": "object", "properties": {"name": {"type": "string"}, "count": {"type": "number"}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "shop": {"type": "string", "maxLength": 9},
        "items": {"type": "array", "items": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/item"}]}},
        "paid": {"type": ["boolean", "null"]},
    },
    "required": ["shop"],
    "additionalProperties": False,
    "$defs": {"item": ITEM},
}
HELD = f"chat.json_schema={json.dumps(SCHEMA)}"


def lines(*pairs):
    return [{"prediction": given, "target": wanted} for given, wanted in pairs]


def test_a_schema_is_given_inline_or_as_a_file_and_is_saved_whole(recipe, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    loaded = load_recipe(recipe, [f"chat.json_schema={tmp_path}/s.json"])
    (tmp_path / "saved.yaml").write_text(loaded.to_yaml())
    for one in (loaded, load_recipe(recipe, [HELD]), load_recipe(tmp_path / "saved.yaml")):
        assert json.dumps(one.chat.json_schema) == json.dumps(SCHEMA)
    turned = ITEM | {"properties": dict(reversed(ITEM["properties"].items()))}
    assert ChatOptions(json_schema=ITEM).for_shards() != ChatOptions(json_schema=turned).for_shards()
    assert "json_schema" not in ChatOptions().for_shards()


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{type: obj}", r"not a JSON Schema: at \$.type"),
        ("{total: string}", "no keyword of JSON Schema"),
        ("{properties: {a: {$ref: other.json}}}", "'other.json' leaves the schema"),
        ("{$ref: '#/$defs/a'}", "names nothing"),
        ("{$ref: '#'}", "leads back to itself"),
        ("{properties: {no: {}}}", "in quotes"),
        ("[a]", "must be an object"),
        ("absent.json", "there is no file"),
    ],
)
def test_a_bad_schema_is_explained(recipe, schema, cause):
    with pytest.raises(UserError, match=f"chat.json_schema: .*{cause}"):
        load_recipe(recipe, [f"chat.json_schema={schema}"])


def test_only_chat_takes_a_schema(recipe):
    sources = {"data": {"train": [{"path": "/", "format": "docvqa"}]}, "task": "document"}
    with pytest.raises(UserError, match="only the task `chat`"):
        load_recipe(recipe | sources, [f"document.{HELD}"]).make_task().check()


def test_targets_are_written_in_the_schemas_order_or_rejected_with_the_cause(read):
    value = {"paid": False, "items": [{"count": 2, "name": "é"}], "shop": "A"}
    answers = [value, json.dumps(value, indent=2), {"shop": 3}, {"paid": True}, "Sorry", '{"shop": "A", "shop": "B"}']
    answers += ['{"shop": "A", "items": [{"count": NaN}]}']
    texts, rejects = read([{"question": "Read", "answer": one} for one in answers], "qa", HELD, kind="llama")
    written = '{"shop": "A", "items": [{"name": "é", "count": 2}], "paid": false}'
    assert [row["answers"] for row in read.rows] == [[written]] * 2 and texts[0] == texts[1]
    causes = ["at $.shop: 3 is not of type", "'shop' is a required", "is not JSON", "same key twice", "not a finite"]
    assert [(at, cause in reason) for cause, (at, reason) in zip(causes, rejects, strict=True)] == [
        (at, True) for at in range(3, 8)
    ]


def test_field_f1_counts_values_over_the_whole_set():
    wanted = '{"shop": "A", "items": [{"name": "x", "count": 0}, {"name": "y", "count": 2}], "paid": false}'
    moved = '{"shop": " A", "items": [{"name": "y", "count": 2.0}, {"name": "z", "count": 0}], "paid": null}'
    schema = AnswerSchema(SCHEMA)
    found = json_scores.score(lines((moved, wanted), ('{"shop": "B"}', '{"shop": "A"}')), schema)
    fields = {"shop": 0.5, "items_name": 0.5, "items_count": 1, "paid": 0}
    assert found == approx({"json_valid": 1, "field_f1": 8 / 13} | {f"field_f1_{k}": v for k, v in fields.items()})
    right = {"prediction": wanted, "target": wanted}
    for invalid in ({"cut_off": True}, {"prediction": wanted[:-1]}, {"prediction": '{"paid": false}'}):
        found = json_scores.score([right, right | invalid], schema)
        assert (found["json_valid"], found["field_f1"]) == approx((0.5, 2 / 3))
    other = {"prediction": '{"shop": "B"}', "target": '{"shop": "A"}', "also_right": ['{"shop": "B"}']}
    assert json_scores.score([other], schema) == {"json_valid": 1, "field_f1": 1, "field_f1_shop": 1}


def test_a_wrong_field_ranks_below_a_right_answer_in_other_words(recipe):
    wrong, spaced = lines(('{"shop": "B"}', '{"shop": "A"}'), ('{"shop":"A","paid":null}', '{"shop": "A"}'))
    task = load_recipe(recipe, [HELD]).make_task()
    assert task.sort_key(wrong) < task.sort_key(spaced) and task.score([wrong])["anls"] > 0.9


def test_a_schema_that_holds_itself_has_finitely_many_fields():
    tree = AnswerSchema({"properties": {"a b": {}, "a_b": {}, "below": {"items": {"$ref": "#"}}}})
    assert list(json_scores.field_metrics(tree)) == ["field_f1_a_b", "field_f1_a_b_", "field_f1_below"]
    assert tree.rewrite('{"below": [{"a_b": 1, "a b": 2}]}') == '{"below": [{"a b": 2, "a_b": 1}]}'


def test_rouge_l_and_the_character_error_rate():
    assert text_scores.long_form(lines(("Police kill the gunman.", "police killed the gunman")))["rouge_l"] == 0.75
    assert text_scores.long_form(lines(("今天下雨", "今天晴")))["rouge_l"] == approx(4 / 7)
    assert text_scores.long_form(lines(("kitten", "sitting"), ("A", "a"), ("", "bc")))["cer"] == 6 / 10


def test_the_share_of_answers_that_are_cut_off(recipe):
    given = [*lines(("a", "a"), ("b", "a"), ("c", "a")), {"prediction": "a", "target": "a", "cut_off": True}]
    assert load_recipe(recipe).make_task().score(given)["cut_off"] == 0.25


def call(name, **arguments):
    return {"type": "function", "id": "call00001", "function": {"name": name, "arguments": arguments}}


SYNTAXES = "qwen2_5 llama3_1 smollm2 deepseekv3 deepseekv3_v5 deepseekv4_1_flash gemma4 glm4moe glm4_7 gptoss inkling"
SYNTAXES += " lfm2_2_5 mistral_large_4 muse_glimmer qwen3_coder olmo3_instruct"


@pytest.mark.parametrize("name", SYNTAXES.split())
def test_calls_are_read_back_in_each_published_syntax(name):
    template = Template(published._stand_in(re.match("[a-z]+", name)[0]), published.source(name))

    def read(*calls):
        text = template.render(Conversation([Turn("user", [Text("?")]), Turn("assistant", [], list(calls))])).target
        return list(syntax_of(template)(text))

    given = {"city": "Rome, {IT}", "days": 7, "units": ["C", 1]}
    ((called, arguments),) = first = read(call("get_weather", **given))
    assert called == "get_weather" and json.loads(arguments).keys() == given.keys()
    assert read(call("get_weather", **dict(reversed(given.items())))) == first
    assert all(read(call("get_weather", **given | {key: "other"})) != first for key in given)
    if not template.dialect.drops_parallel_calls:
        assert read(call("get_weather", **given), call("now")) == [*first, ("now", "{}")]
    assert not list(syntax_of(template)("It is sunny (mostly)."))


def test_every_call_of_a_conversation_is_scored_and_each_answer_is_trained_once(read):
    def asks(*calls):
        return [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": "ok"}]

    turns = [*asks(call("find", city="Rome"), call("now")), *asks(call("book", seats=2))]
    record = {"messages": [{"role": "user", "content": "Go"}, *turns, {"role": "assistant", "content": "Done"}]}
    (whole,), _ = read([record], "messages", kind="llama")
    assert "tool_call_accuracy" not in read.ready.task.metrics
    texts, _ = read([record], "messages", kind="llama", each_answer=True)
    assert [re.findall("(?s)«.*?»", text) for text in texts] == [[one] for one in re.findall("(?s)«.*?»", whole)]
    task = read.ready.task
    first, second, last = map(task.reference, read.rows)
    given = [first["target"].replace("Rome", "Oslo"), second["target"], second["target"]]
    found = task.score([one | {"prediction": text} for one, text in zip((first, second, last), given, strict=True)])
    assert (found["tool_name_accuracy"], found["tool_call_accuracy"]) == (3 / 4, 2 / 4)
    assert task.metrics["tool_call_accuracy"] == "max" and len({row["group"] for row in read.rows}) == 1
    right_call, right_text = (task.sort_key(one | {"prediction": one["target"]}) for one in (second, last))
    wrong_call, wrong_text = task.sort_key(first | {"prediction": given[0]}), task.sort_key(last | {"prediction": "No"})
    assert wrong_text < wrong_call < right_call == right_text


def length(predictions):
    return sum(len(one["prediction"]) for one in predictions)


def nothing(predictions):
    return None


def cer(predictions):
    return 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "direction", "best"), [("rank", "min", 2), ("grade", "max", 1)])
def test_a_users_metric_chooses_the_weights_even_where_other_scores_are_cached(
    recipe, monkeypatch, name, direction, best
):
    fit(recipe, "train.max_steps=1")
    values, seen = iter([5, 9, 3, 4]), []
    monkeypatch.setitem(globals(), name, lambda given: seen.append(given) or next(values, 0))
    own = f"eval.metrics=[{{function: '{__name__}:{name}', direction: {direction}}}]"
    run = fit(recipe, own, f"train.best_metric={name}", "eval.every=1", "train.max_steps=3")
    assert (run.result["before"][name], run.result["best_step"]) == (5, best) and seen[-1] == run.predictions()


def test_a_users_metric_that_cannot_work_is_explained(recipe):
    for name, cause in (("nothing", "must return a number"), ("lines", "failed with"), ("cer", "another metric")):
        with pytest.raises(UserError, match=cause):
            scores_of(recipe, f"eval.metrics=['{__name__}:{name}']", "eval.max_new_tokens=1")
    with pytest.raises(UserError, match="cannot import the metric"):
        ready_for(recipe, "eval.metrics=['absent:metric']").plan()


@pytest.mark.parametrize(
    ("metric", "better"),
    {
        "field_f1": 1,
        "field_f1_items_name": 1,
        "json_valid": 1,
        "rouge_l": 1,
        "cer": 0,
        "cut_off": 0,
        "length": 1,
    }.items(),
)
def test_any_score_drives_a_sweep(recipe, metric, better):
    tune = {"metric": metric, "space": {"lora.rank": {"choice": [2, 4]}}}
    sweep = Sweep(load_recipe(recipe | {"tune": tune}, [HELD, f"eval.metrics=['{__name__}:length']"]))
    assert sweep.score({metric: better}) < sweep.score({metric: 0.5})
