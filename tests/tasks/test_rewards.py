"""Built-in rewards on each visit's own answer, and users' functions with TRL's signature."""

import asyncio
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pytest import approx

from raytune_vlm.data.images import decode
from raytune_vlm.errors import UserError
from raytune_vlm.lm.sampling import Completion
from raytune_vlm.objectives.settings import Grpo
from raytune_vlm.tasks.kept_records import as_json
from raytune_vlm.tasks.rewards import Group, Rewarder
from raytune_vlm.tasks.steps import drawn_sample, load_sample
from tests import tiny, tiny_documents
from tests.gui_data import SHORT, screenshot, write_showui
from tests.harness import ready_for, said
from tests.reward_functions import calls

HERE = "tests.reward_functions"
QUESTIONS = [
    {"id": "one", "question": "what is", "answers": ["red square", "scarlet"], "Worked Solution": "4", "n": [1, None]},
    {"id": "two", "question": "which of", "answers": ["blue"]},
]


def grpo(*rewards):
    return f"objective={json.dumps({'name': 'grpo', 'rewards': rewards})}"


@pytest.fixture
def ready(model, tmp_path):
    def make(records, form, *overrides, kind="llama", task="chat", sink=lambda event: None, **source):
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        data = {"train": [{"path": str(tmp_path / "data.jsonl"), "format": form, **source}], "cache": str(tmp_path)}
        return ready_for({"task": task, "model": {"name": model(kind)}, "data": data}, *overrides, sink=sink)

    return make


def group(ready, sample, texts, training=False):
    answers = [Completion(text.removesuffix("…"), "length" if "…" in text else "stop", (7, 8), 3) for text in texts]
    return Group(sample, ready.task.chats([sample], training)[0], answers)


def rewarder(ready):
    return Rewarder(ready.task, ready.task.objectives[-1].rewards)


def paid(ready, *texts, row=0):
    """An answer that ends in an ellipsis was cut off."""
    assert not ready.faults and not ready.rejects
    return rewarder(ready)([group(ready, load_sample(ready.sets["train"][0].shards[0].uri, row), texts)], 3, 9, 0.5)[0]


def visits(ready):
    plan = ready.plan()
    return [drawn_sample(plan, draw, step) for step in range(1, plan.steps + 1) for draw in plan.draws(step)]


def test_texts_are_paid_as_they_are_scored(ready):
    found = ready(QUESTIONS, "qa", grpo("exact_match", {"function": "anls", "weight": 0.5}, "format"))
    texts = ["Red  square", "<think>blue</think> scarlet", "<think>red square", "scarlex", "<think>a</think>b…"]
    scores = paid(found, *texts, "<think>a</think>", "a</think>b", "<think>a</think>b</think>c")
    assert scores.by_name["exact_match"] == [1, 1, 0, 0, 0, 0, 0, 0]
    assert scores.by_name["format"] == [0, 1, 0, 0, 0, 0, 0, 0]
    assert scores.totals[:5] == approx([1.5, 2.5, 0, 3 / 7, 0])
    assert scores.reference == {"target": "red square", "also_right": ["scarlet"]}


@pytest.mark.parametrize("held", [True, False])
def test_fields_are_paid_with_or_without_a_schema(ready, held):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    records = [{"question": "what is", "answer": '{"a": 1, "b": 2}'}, *[{"question": "a", "answer": "b"}] * (not held)]
    found = ready(records, "qa", grpo("field_f1", "format"), *[f"chat.json_schema={json.dumps(schema)}"] * held)
    scores = paid(found, '{"b": 2, "a": 1}', '<think>so</think>{"a": 1}', '{"a": 1, "b": "x"}', '{"a": 1}…', "{")
    assert scores.by_name["field_f1"] == approx([1, 2 / 3, 0 if held else 0.5, 0, 0])
    assert scores.by_name["format"] == ([1, 1, 0, 0, 0] if held else [0, 1, 0, 0, 0])
    assert held or paid(found, "b", row=1).by_name["field_f1"] == [None]


def test_a_click_is_paid_for_hitting_and_for_coming_near(ready, tmp_path):
    screenshot(tmp_path / "a.png")
    records = [{"img_url": "a.png", "element": [{"instruction": "red", "bbox": [0.1, 0.1, 0.3, 0.5]}]}]
    options = {"task": "gui", "kind": "qwen2vl"}
    found = ready(records, "showui", grpo("click", "distance", "format"), "gui.coordinates=relative", **options)
    texts = ["[0.2, 0.3]", "<think>1 2 3</think>(0.3, 0.3)", "[0.6, 0.3]", "[1, 1]", "[1e3, 7, 9]", "red", "0.2, 0.3…"]
    scores = paid(found, *texts)
    assert scores.by_name["click"] == [1, 1, 0, 0, 0, 0, 1]
    assert scores.by_name["distance"] == approx([1, 1 - 0.01 / 1.13, 1 - 0.16 / 1.13, 0, 0, 0, 1])
    assert scores.by_name["format"] == [1, 1, 1, 1, 1, 0, 0]


def test_an_action_needs_its_name_and_its_value(ready, tmp_path):
    screenshot(tmp_path / "a.png")
    step = {"image": "a.png", "task": "what is", "position": [0.5, 0.5]}
    records = [step | {"action": "INPUT", "value": "Red square"}, {**step, "action": "ENTER", "position": None}]
    overrides = grpo("action", "distance"), "gui.coordinates=relative", "gui.max_length=4096"
    found = ready(records, "steps", *overrides, task="gui", kind="qwen2vl", units="relative")
    actions = [("input", "red  square", [1, 0.5]), ("INPUT", "red", [0.5, 0.5]), ("ENTER", None, None)]
    texts = [repr(dict(zip(("action", "value", "position"), one, strict=True))) for one in actions]
    assert paid(found, *texts).by_name == {"action": [1, 0, 0], "distance": approx([0.5, 1, 0])}
    assert paid(found, *texts, row=1).by_name == {"action": [0, 0, 1], "distance": [None] * 3}


def test_a_screen_s_answer_is_that_of_the_visit(model, tmp_path):
    data = {"train": [write_showui(tmp_path, "train", 6) | {"turns": 3}], "cache": str(tmp_path / "cache")}
    gui = {"prompts": SHORT, "crop": [0.7, 1.6], "coordinates": "pixels", "tasks": {"text2bbox": 2, "point2text": 1}}
    recipe = {"task": "gui", "model": {"name": model("qwen2vl")}, "data": data, "gui": gui}
    found = ready_for(recipe, grpo("click", "distance", "exact_match", f"{HERE}:wide"), "train.epochs=3")
    tasks = set()
    for sample in visits(found):
        chat = found.task.chats([sample], True)[0]
        answer = found.task.tokeniser.text(chat.row["tokens"][chat.row["prompt_length"] :])
        (scores,) = rewarder(found)([group(found, sample, [answer], training=True)])
        tasks.add(task := scores.reference["task"])
        wanted = [[1], approx([1], abs=1e-3), [None]] if task == "text2bbox" else [[None], [None], [1]]
        assert list(scores.by_name.values()) == [*wanted, [decode(chat.image(chat.row["images"][0])).width]]
    assert tasks == {"text2bbox", "point2text"}


def test_a_gui_run_can_be_judged_by_its_reward(model, tmp_path):
    source = write_showui(tmp_path, "train", 1)
    data = {"train": [source], "validation": [source], "cache": str(tmp_path / "cache")}
    recipe = {"task": "gui", "model": {"name": model("qwen2vl")}, "data": data}
    found = ready_for(recipe, grpo("click"), "train.best_metric=reward")
    assert found.plan().steps and list(found.task.metrics) == [
        "click_accuracy",
        "format_errors",
        "reward",
        "reward_click",
    ]
    with pytest.raises(UserError, match="`anls` applies to no training record"):
        ready_for(recipe, grpo("anls"), "gui.tasks={text2point: 1, point2text: 0}")


def test_a_kept_record_holds_no_files_and_no_place():
    record = {"image": "/data/task/a.png", "scans": [{"bytes": b"1"}, "data:image/png;base64," + "A" * 5000], "n": 1}
    assert json.loads(as_json(record, "/data/task")) == {"image": "a.png", "scans": [{"bytes": None}, None], "n": 1}


def test_a_page_s_answer_is_that_of_the_visit(model, home):
    overrides = "data.train.0.tasks=[qa, question, masked]", "data.train.0.min_words=8"
    found = ready_for(tiny_documents.recipe(home, stock=model("smolvlm")), *overrides, grpo("anls", f"{HERE}:spy"))
    changed = 0
    for sample in visits(found):
        chat = found.task.chats([sample], True)[0]
        answer = found.task.tokeniser.text(chat.row["tokens"][chat.row["prompt_length"] :])
        (scores,) = rewarder(found)([group(found, sample, [answer], training=True)])
        assert scores.by_name["anls"] == [1]
        assert calls[-1]["prompts"][0][0]["content"][-1]["text"] == scores.reference["prompt"]
        changed += scores.reference != found.task.reference(sample.row)
    assert changed


def test_a_function_is_called_as_trl_calls_it(ready):
    events = []
    found = ready(QUESTIONS, "qa", grpo({"function": f"{HERE}:spy", "weight": 3}, f"{HERE}:solved"), sink=events.append)
    assert "not read" not in said(events)
    scores = paid(found, "4", "5")
    assert (scores.by_name, scores.totals) == ({"spy": [None, 2], "solved": [1, 0]}, [1, 6])
    assert (scores.extras, scores.metrics) == ({"length": [0, 1]}, {"seen": [2]})
    given = calls[-1]
    assert given["prompts"] == [[{"role": "user", "content": "what is"}]] * 2
    assert given["completions"] == [[{"role": "assistant", "content": text}] for text in "45"]
    assert given["completion_ids"] == [[7, 8]] * 2
    assert vars(given["trainer_state"]) == {"global_step": 3, "max_steps": 9, "epoch": 0.5}
    assert {key: given[key] for key in QUESTIONS[0]} == {key: [value] * 2 for key, value in QUESTIONS[0].items()}
    assert paid(found, "4", "5", row=1).totals == [None, 6]
    assert calls[-1]["n"] == [None, None]


def test_a_prompt_that_is_a_text_gets_texts(ready):
    asked = [{"role": "user", "content": "what is"}]
    found = ready([{"prompt": one, "response": "red"} for one in ("what is", asked)], "pairs", grpo(f"{HERE}:spy"))
    paid(found, "4")
    assert (calls[-1]["prompts"], calls[-1]["completions"]) == (["what is"], ["4"])
    paid(found, "4", row=1)
    assert (calls[-1]["prompts"], calls[-1]["completions"]) == ([asked], [[{"role": "assistant", "content": "4"}]])


def test_only_a_user_s_reward_changes_the_rows(ready, tmp_path):
    tiny.picture(tmp_path / "a.png", 1)
    records = [{**QUESTIONS[1], "context": "the top of it", "scan": "a.png"}]
    plain, built_in, own = (ready(records, "qa", *more) for more in ([], [grpo("anls")], [grpo(f"{HERE}:spy")]))
    assert plain.inputs() == built_in.inputs() != own.inputs()
    assert [[name for name in ("context", "scan") if f"`{name}`" in str(one.faults)] for one in (built_in, own)] == [
        ["context", "scan"],
        ["scan"],
    ]


def test_async_functions_run_together(ready):
    found = ready(QUESTIONS, "qa", grpo(f"{HERE}:waits"))
    calls.append(asyncio.Barrier(2))
    groups = [group(found, sample, "ab") for sample in visits(found)[:2]]
    assert [one.totals for _ in range(2) for one in rewarder(found)(groups)] == [[1, 1]] * 4
    with pytest.raises(UserError, match=r"record one, .*:fails_later failed with KeyError: 'judge'"):
        paid(ready(QUESTIONS, "qa", grpo(f"{HERE}:fails_later")), "a")


def test_a_function_gets_a_main_thread_as_it_would_in_trl(ready):
    found = ready(QUESTIONS, "qa", grpo(f"{HERE}:Judge.timed"))
    assert paid(found, "1").metrics == {"process": [os.getpid()]}
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(paid, found, "1", "2").result()
        assert first.by_name == {"timed": [1, 2]} and first.metrics != {"process": [os.getpid()]}
        with pytest.raises(UserError, match=r"record one, .*Judge.timed failed with ValueError"):
            pool.submit(paid, found, "x").result()
        assert pool.submit(paid, found, "1").result().metrics == first.metrics
        with pytest.raises(UserError, match=r"Judge\.timed ended its process, with status 3"):
            pool.submit(paid, found, "exit").result()


def test_a_faulty_reward_is_named_with_its_record(ready):
    found = ready(QUESTIONS, "qa", grpo(f"{HERE}:told"))
    faults = [
        (ZeroDivisionError("by zero"), "failed with ZeroDivisionError: by zero$"),
        (TypeError("expected string"), "failed with TypeError: expected string. Each completion is"),
        *(([1, value], "returned") for value in (math.nan, -math.inf, np.float32("nan"), "1", [1], 1j, 10**400)),
        *((value, "must return a list of 2") for value in ([1], [1, 2, 3], 1.0, None, "12", {0: 1, 1: 1})),
    ]
    for value, message in faults:
        calls.append(value)
        with pytest.raises(UserError, match=f"on the record two, {HERE}:told {message}"):
            paid(found, "a", "b", row=1)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("click", "the task `chat` has no reward 'click'"),
        ("anl", "did you mean 'anls'"),
        ("field_f1", "`field_f1` applies to no training record"),
        ("no_such_module:pay", "cannot import the reward"),
        (f"{HERE}:calls", "is not a function"),
        (f"{HERE}:makes_one", "takes no `completions`. If it makes a reward"),
        (f"{HERE}:solved", "takes `worked_solution`, and no record has such a column, only: answers, id, question"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_training(ready, reward, message):
    with pytest.raises(UserError, match=message):
        ready(QUESTIONS[1:], "qa", grpo("anls" if reward != "anl" else "format", reward))


def test_the_key_follows_a_function_s_source(tmp_path, monkeypatch):
    keys = []
    monkeypatch.syspath_prepend(tmp_path)
    for value in ("1", "22", "1"):
        (tmp_path / "edited_reward.py").write_text(f"def pay(completions, **_):\n    return [{value}]\n")
        keys.append(Grpo(name="grpo", rewards=["anls", "edited_reward:pay"]).untuned_key())
    assert keys[0] == keys[2] != keys[1]


def test_check_passes_on_an_objective_s_notes(ready):
    assert "objective.epsilon acts only" in str(
        ready(QUESTIONS, "qa", grpo("anls"), "objective.epsilon=1").task.check()
    )
