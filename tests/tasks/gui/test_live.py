"""Collecting and scoring in a real Chromium."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from PIL import Image
from pytest import approx

from raytune_vlm import UserError, collect, evaluate, load_recipe
from raytune_vlm.reporting.episodes import write_episodes
from raytune_vlm.tasks.episodes import Player, in_order
from raytune_vlm.tasks.gui.task import GuiTask
from raytune_vlm.tasks.steps import load_sample
from tests.browser import HOSTILE, table
from tests.gui_data import shown
from tests.harness import ready_for, reported

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and chromedriver on PATH"),
]

TASKS = ["focus-text", "enter-text"]
PAGE = """<!doctype html><meta charset=utf-8>
<style>body {margin: 0; height: 400px} body > * {position: absolute}</style>
<a href=# style="left: 20px; top: 20px; width: 60px; height: 20px; background: red">Café  &lt;b&gt;</a>
<span id=own style="left: 100px; top: 20px">Listens</span>
<label style="left: 20px; top: 50px"><input type=checkbox>Agree</label>
<input placeholder=Search style="left: 100px; top: 50px; width: 60px">
<a href=# style="left: 20px; top: 80px">Twin</a><a href=# style="left: 100px; top: 80px">twin</a>
<button style="left: 20px; top: 110px">Under</button><div style="left: 0; top: 105px; width: 90px; height: 35px"></div>
<button style="left: 100px; top: 110px; visibility: hidden">Hidden</button>
<button style="left: 185px; top: 140px; width: 50px">Edge</button>
<a href=# style="left: 20px; top: 300px; width: 60px; height: 20px; background: red">Below</a>
<img src="http://127.0.0.1:PORT/a.png"><script>
own.addEventListener("click", () => {}); alert("hello");
fetch("http://localhost:PORT/b"); new WebSocket("ws://127.0.0.1:PORT/c");
</script>"""


def lines_of(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def test_pages_give_what_can_be_seen_and_reach_no_network(model, tmp_path, monkeypatch):
    from selenium.webdriver.common.selenium_manager import SeleniumManager

    monkeypatch.delattr(SeleniumManager, "binary_paths")  # it would download and report
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        pages = {
            "a/html/page.html": PAGE.replace("PORT", str(port)),
            "a/html/plain.html": "Nothing to click",
            "b/html/one.html": "<button>Other</button>",
            "b/html/same.HTM": "<button>Other</button>",
        }
        for name, text in pages.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        sites, out = ([tmp_path / "a/html"], [tmp_path / "b/html"]), tmp_path / "out"
        summary = collect(out, *sites, viewport="200x200", zoom=2, hold_out=0)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    top, below = records = lines_of(out / "metadata/elements-train.jsonl")
    assert [one["instruction"] for one in top["element"]] == ["Café <b>", "Listens", "Agree", "Search"]
    assert (top["site"], top["page"], below["scroll"]) == ("a/html", "page.html", 200)
    assert [one["element"][0]["bbox"] for one in records] == [[0.1, 0.1, 0.4, 0.2], [0.1, 0.5, 0.4, 0.6]]
    for record in records:
        image, (*_, right, bottom) = Image.open(out / "images" / record["img_url"]), record["element"][0]["bbox"]
        colours = [image.getpixel((400 * right + off, 400 * bottom + off))[:3] for off in (-1, 1)]
        assert image.size == (400, 400) and colours == [(255, 0, 0), (255, 255, 255)]
    assert summary["left_out"] == {
        "element(s) with the name of another on their screen": 2,
        "element(s) covered by something else": 1,
        "element(s) cut off by the screen's edge": 1,
        "screenshot(s) equal to an earlier one": 1,
    }
    assert [one["page"] for one in lines_of(out / "rejects.jsonl")] == ["plain.html"]
    ready = ready_for(out / "recipe.yaml", f"model={{name: {model('qwen2vl')}}}", f"data.cache={tmp_path}/cache")
    assert ready.counts() == {"train": 5, "validation": 0, "test": 1, "rejected": 0}


TEXT = """<!doctype html><meta charset=utf-8>
<style>body {margin: 0; font: 12px monospace} body > * {position: absolute; margin: 0}</style>
<a href=# style="top: 0">Contents</a>
<p style="top: 20px; width: 14ch; color: red">first pair alone then twice</p>
<p style="top: 70px">then twice</p><p style="top: 90px">to a</p>
<p style="top: 110px">Covered</p><div style="top: 105px; width: 90px; height: 25px"></div>
<p style="top: 140px; opacity: 0">Invisible</p><p style="top: 160px; left: 180px">Overhanging</p>"""


def test_phrases_are_whole_visible_and_unique_and_only_trained_on(model, tmp_path):
    for site in "ab":
        (tmp_path / site).mkdir()
        (tmp_path / site / "page.html").write_text(TEXT.replace("Contents", f"Contents {site}"))
    out = tmp_path / "out"
    summary = collect(out, [tmp_path / "a"], [tmp_path / "b"], viewport="200x200", hold_out=0, phrases=9)
    (record,), (controls,) = (lines_of(out / f"metadata/{kind}-train.jsonl") for kind in ("phrases", "elements"))
    boxes = {one["instruction"]: one["bbox"] for one in record["element"]}
    assert boxes.keys() == {"first pair", "alone then"} and record["img_url"] == controls["img_url"]
    assert "phrases" not in controls and boxes["first pair"][3] <= boxes["alone then"][1]
    image = Image.open(out / "images" / record["img_url"]).convert("RGB")
    for box in boxes.values():
        assert any(red - blue > 128 for _, (red, _, blue) in image.crop([200 * edge for edge in box]).getcolors(9999))
    assert summary["counts"] == {
        "train": {"screenshots": 1, "elements": 1, "phrases": 2},
        "test": {"screenshots": 1, "elements": 1},
    }
    ready = ready_for(out / "recipe.yaml", f"model={{name: {model('qwen2vl')}}}", f"data.cache={tmp_path}/cache")
    assert ready.counts()["train"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give either"),
        ({"html": ["site"], "miniwob": TASKS}, "give either"),
        ({"html": ["nowhere"]}, "is not a folder"),
        ({"html": ["site"]}, "holds no .html"),
        ({"html": ["site"], "unseen": ["site"]}, "given twice"),
        ({"html": ["site"], "viewport": "big"}, "1280x720"),
        ({"html": ["site"], "episodes": 3}, "--episodes is for --miniwob"),
        ({"miniwob": ["click-buton"]}, "did you mean 'click-button'"),
        ({"miniwob": TASKS, "temperature": 1}, "for --model"),
        ({"miniwob": TASKS, "hold_out": 1}, "hold_out"),
        ({"miniwob": TASKS, "output": "."}, "not empty"),
    ],
)
def test_collect_refuses(tmp_path, monkeypatch, options, message):
    (tmp_path / "site").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        collect(**{"output": "out"} | options)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    collect(folder := tmp_path_factory.mktemp("found"), miniwob=TASKS, episodes=1, zoom=1, hold_out=0)
    return folder


@pytest.fixture
def live(found, recipe_for, tmp_path):
    """It plays the seeds that were collected."""
    recipe, source = recipe_for("qwen2vl"), {"path": str(found / "metadata/steps-train.jsonl"), "format": "miniwob"}
    recipe["data"] |= {"train": [source], "validation": [source]}
    miniwob = {"tasks": TASKS, "episodes": 1, "first_seed": 0, "zoom": 1, "browsers": 1, "steps": 3}
    gui = {"miniwob": miniwob, "prompts": {"navigation": "{task}"}}
    return recipe | {"task": "gui", "gui": gui, "output": str(tmp_path / "run")}


def played(episodes, answer):
    with Player(episodes, range(episodes.count)) as player:
        while player.asked:
            player.answer(list(map(answer, player.asked)))
    return in_order(player.lines)


def test_collected_steps_succeed_live_where_they_look_and_read_as_in_training(live, found):
    records = lines_of(found / "metadata/steps-train.jsonl")
    assert [one["action_type"] for one in records] == ["click", "click", "type", "click"]
    assert f'"{records[2]["action_meta"]}"' in records[2]["task"]
    ready = ready_for(live, "gui.miniwob.browsers=2", "gui.history.mode=vtvt", "gui.coordinates=thousandths")
    stored = ready.task.chats(samples_of(ready), False)
    answers = {tuple(one.row["images"]): json.loads(one.row["reference"])["target"] for one in stored}
    prompts = [list(one.row["tokens"][: one.row["prompt_length"]]) for one in stored]

    def answer(sample):
        (chat,) = ready.task.chats([sample], False)
        assert list(chat.row["tokens"]) in prompts
        return answers[tuple(chat.row["images"])]  # the keys are of the screenshots' bytes

    lines = played(arena := ready.task.arena(), answer)
    assert [(one["outcome"], len(one["steps"])) for one in lines] == [("success", 1), ("success", 3)]
    assert arena.score(lines)["success"] == 1


def samples_of(ready):
    (shard,) = ready.sets["train"][0].shards
    return [load_sample(shard.uri, row) for row in shard.rows().tolist()]


def test_each_way_to_fail_is_told_apart_and_replayed_as_text(live, tmp_path, visit):
    *_, submit = (one["target"] for one in shown(ready_for(live)))
    idle = "{'action': 'CLICK', 'value': None, 'position': [0.5, 0.02]}"
    answers = {"focus-text/0": idle, "focus-text/1": HOSTILE, "enter-text/0": submit}
    beyond = idle.replace("0.5", "1.5")
    arena = ready_for(live, "gui.miniwob.episodes=2", "gui.miniwob.steps=2").task.arena()
    lines = played(arena, lambda sample: answers.get(sample.row["id"].rsplit("/", 2)[0], beyond))
    assert [one["outcome"] for one in lines] == ["out of steps", "unusable answer", "wrong", "unusable answer"]
    write_episodes(str(page := tmp_path / "episodes.html"), arena, lines[1:])
    assert HOSTILE in (page := visit(page)).locator(".episode").first.inner_text()
    assert ["success", "0"] in table(page, "scores") and page.locator(".episode .mark.prediction").count() == 1
    hurried = ready_for(live, "gui.miniwob.seconds=0.001", "gui.miniwob.tasks=[focus-text]").task.arena()
    assert hurried.score(played(hurried, lambda _: idle))["episodes_expired"] == 1


def test_a_models_episodes_are_kept_without_their_idle_steps(live, found, tmp_path):
    ready = ready_for(live)
    right = shown(ready)[0]["target"]
    answers = iter(["no idea", "{'action': 'TYPE', 'value': 'x', 'position': None}", right])
    collection = GuiTask.collection(str(tmp_path), {"miniwob": TASKS[:1], "episodes": 1, "hold_out": 0}, ready.task)
    collection.finish(played(collection, lambda _: next(answers)))
    assert lines_of(tmp_path / "metadata/steps-train.jsonl") == lines_of(found / "metadata/steps-train.jsonl")[:1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("gui.miniwob.tasks=[flight.AA]", "has no task"),
        ("gui.miniwob.tasks=[click-test, click-test]", "listed twice"),
        ("gui.miniwob.action_space=wob", "there is no 'wob'"),
        ("data.validation=[]", "add data.validation"),
    ],
)
def test_live_settings_are_checked_first(live, override, message):
    with pytest.raises(UserError, match=message):
        ready_for(live, override).plan()


def test_success_can_be_chosen_only_with_tasks(live):
    assert load_recipe(live).direction("success_enter_text", "tune.metric") == "max"
    with pytest.raises(UserError, match="no metric 'success'"):
        load_recipe(live, ["gui.miniwob.tasks=[]", "train.best_metric=success"])


@pytest.mark.ray
def test_a_model_learns_to_succeed_and_two_ray_workers_score_it_alike(live, found, tmp_path, visit):
    (file := tmp_path / "one.jsonl").write_text(json.dumps(lines_of(found / "metadata/steps-train.jsonl")[0]))
    source = {"path": str(file), "format": "miniwob", "images": str(found / "images")}
    live["data"] |= {"train": [source], "validation": [source]}
    live["gui"]["miniwob"] |= {"tasks": TASKS[:1], "episodes": 3, "steps": 1}
    live["train"] = {"max_steps": 70, "global_batch_size": 1, "lr": 1e-2, "best_metric": "success"}
    run = reported(live | {"lora": {"rank": 0}, "eval": {"max_new_tokens": 64, "every": 70}})
    before, after, lines = run.result["before"], run.result["after"], lines_of(run.folder / "episodes.jsonl")
    assert (before["success"], before["episodes_unusable"]) == (0, 1)
    assert lines[0]["success"] and [one["seed"] for one in lines] == [0, 1, 2]
    assert after["success"] == after["success_focus_text"] == approx(sum(one["success"] for one in lines) / 3)
    assert "outcome: success" in visit(run.folder / "report.html").locator(".episode").first.inner_text()
    scores = evaluate(run.folder, ["scale.workers=2"], "live", str(output := tmp_path / "again.jsonl"))
    assert scores.items() <= after.items() and lines_of(output) == lines
