"""The preview and the reports, in a real browser."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image
from pytest import approx

import raytune_vlm
from raytune_vlm import storage
from raytune_vlm.jobs.sweep.trials import Sweep
from raytune_vlm.reporting.charts import Axis, curve_chart
from raytune_vlm.reporting.examples import Scored, choose_examples
from raytune_vlm.reporting.report import write_report
from raytune_vlm.tasks.chat.task import ChatTask
from raytune_vlm.training.folder import RunFolder
from tests.browser import HOSTILE, table
from tests.harness import ready_for, reported, stop_at

pytestmark = pytest.mark.slow

COLOURS = ["red", "lime", "blue", "yellow", "white", "black"]


@pytest.fixture
def colours(recipe, tmp_path):
    """A recipe about plain pictures, each with its colour for an answer, and all with one id and one question."""
    records = []
    for colour in COLOURS:
        Image.new("RGB", (60, 30), colour).save(tmp_path / f"{colour}.png")
        records.append({"id": HOSTILE, "image": f"{colour}.png", "question": HOSTILE, "answer": colour})
    (tmp_path / "colours.json").write_text(json.dumps(records))
    source = {"path": str(tmp_path / "colours.json"), "format": "qa"}
    return recipe | {"data": recipe["data"] | {"train": [source], "validation": [source]}}


def colour_of(card):
    content = base64.b64decode(card.locator("image").get_attribute("href").partition(",")[2])
    return Image.open(io.BytesIO(content)).getpixel((5, 5))


def rgb(colour):
    return approx(Image.new("RGB", (1, 1), colour).getpixel((0, 0)), abs=4)


def test_a_preview_shows_each_sample_with_only_its_answer_trained(colours, visit, tmp_path):
    records = json.loads((tmp_path / "colours.json").read_text())
    (tmp_path / "colours.json").write_text(json.dumps([*records, records[0] | {"image": "<script>.png"}]))
    page = visit(raytune_vlm.preview(colours, ["data.max_rejected=0.2"]))
    cards = page.locator(".sample").all()
    assert len(cards) == 6
    for card in cards:
        answer = card.locator(".trained").inner_text().partition("<")[0].strip()
        assert colour_of(card) == rgb(answer) and card.locator("h3").inner_text() == HOSTILE
        assert HOSTILE in "".join(card.locator(".given").all_inner_texts())
        assert set(card.locator(".image").all_inner_texts()) == {"4 image tokens"}
    shade = "one => getComputedStyle(one).backgroundColor"
    assert cards[0].locator(".trained").evaluate(shade) != cards[0].locator(".given").first.evaluate(shade)
    assert table(page, "rejects")[1][:2] == ["colours.json", "7"] and "<script>.png" in table(page, "rejects")[1][2]
    bars = page.locator("#lengths .chart").first.locator("rect title").all_text_contents()
    assert sum(int(hint.split()[0]) for hint in bars) == 6
    assert "6 of 6 validation samples share an image" in page.locator(".problem").inner_text()
    picture = cards[0].locator("svg")
    picture.click()
    assert picture.bounding_box()["width"] == 1200
    page.mouse.click(1150, 28)  # on Close
    assert picture.bounding_box()["width"] == 64


def test_a_preview_of_unusable_data_still_lists_the_rejects(colours, visit, tmp_path):
    (tmp_path / "red.png").unlink()
    with pytest.raises(raytune_vlm.UserError, match="1 of 6 records are unusable"):
        raytune_vlm.preview(colours, output=tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert "above data.max_rejected" in page.locator(".problem").first.inner_text()
    assert "red.png" in table(page, "rejects")[1][2]
    for wrong in ({"samples": 201}, {"output": tmp_path / "colours.json"}):
        with pytest.raises(raytune_vlm.UserError, match=r"200|\.html"):
            raytune_vlm.preview(colours, **wrong)


def test_a_short_preview_has_every_source_and_phase(colours, recipe, visit):
    colours["data"]["train"] = [colours["data"]["train"][0] | {"name": "a"}, recipe["data"]["train"][0] | {"name": "b"}]
    page = visit(raytune_vlm.preview(colours, ["train.phases=[{sources: [b]}, {sources: [a, b]}]"], samples=3))
    about = [text.split(" · ")[:2] for text in page.locator(".sample p").all_inner_texts()]
    assert about == [["source: b", "step: 1"], ["source: a", "step: 7"], ["source: b", "step: 7"]]


def test_a_report_has_the_scores_curves_and_time_of_a_resumed_run(colours, visit):
    reported(colours, "train.epochs=4", signal=stop_at(2))
    assert "Interrupted after 2 steps" in visit(f"{colours['output']}/report.html").inner_text("body")
    run = reported(colours, "train.epochs=4")
    page = visit(run.folder / "report.html")
    before, after = (run.result[stage]["loss"] for stage in ("before", "after"))
    assert table(page, "scores")[1] == ["loss", f"{before:.4g}", f"{after:.4g} ▼"]
    assert page.locator("#scores .better").count() >= 1
    loss = page.locator("#curves .chart").first
    assert loss.locator("figcaption").inner_text() == "loss"
    heights = [dot.bounding_box()["y"] for dot in loss.locator("circle").all()]
    assert np.corrcoef(heights, run.curve())[0, 1] == approx(-1, abs=1e-3)
    spent = {row[0]: int(row[2].strip(" %")) for row in table(page, "time")}
    assert "Starting workers and loading the model" in spent and sum(spent.values()) == approx(100, abs=3)
    assert "since resuming at step 2" in page.inner_text("body")


def test_a_report_ranks_predictions_and_puts_each_beside_its_own_picture(colours, visit, tmp_path):
    ready, folder = ready_for(colours), RunFolder(str(tmp_path / HOSTILE.replace("/", "")))
    guesses = ["red", HOSTILE, "blue", "yellows", "no", "never"]
    lines = [{"id": HOSTILE, "prediction": guess, "target": one} for guess, one in zip(guesses, COLOURS, strict=True)]
    storage.write_lines(folder.path("predictions.jsonl"), lines)
    write_report(
        folder, {"status": "failed", "steps": 0, "error": HOSTILE}, Scored(ready.task, ready.sets["validation"])
    )
    page = visit(folder.path("report.html"))
    assert page.locator("h2").all_inner_texts() == ["Worst predictions", "Best predictions"]
    shown = []
    for card in page.locator(".card").all():
        prompt, prediction, target = card.locator(".passage").all_inner_texts()
        assert HOSTILE in prompt and colour_of(card) == rgb(target)
        shown.append(prediction)
    assert set(shown[:3]) == {HOSTILE, "no", "never"} and shown[-1] == "yellows"
    assert page.locator(".problem").inner_text() == HOSTILE


def test_a_report_names_its_settings_and_has_the_untuned_answers_even_from_the_cache(colours, visit, tmp_path):
    records = json.loads((tmp_path / "colours.json").read_text())
    long = [one | {"question": "first " + "the top\n" * 60 + "last"} for one in records]
    (tmp_path / "colours.json").write_text(json.dumps(long))
    first = reported(colours | {"output": str(tmp_path / "first")}, "train.max_steps=1")
    run = reported(colours, "train.max_steps=2", "train.lr=0.3")
    assert run.lines("validation")[0]["seconds"] == 0  # it did not score the untuned model itself
    file = run.folder / "untuned_predictions.jsonl"
    assert file.read_text() == (first.folder / file.name).read_text()
    untuned = {one["target"]: one["prediction"] for one in map(json.loads, file.read_text().splitlines())}
    assert untuned != (tuned := {one["target"]: one["prediction"] for one in run.predictions()})
    page = visit(run.folder / "report.html")
    assert colours["model"]["name"] in page.inner_text("#model")
    settings = dict(table(page, "settings"))
    assert (settings["train.lr"], settings["lora.rank"], settings["data.train.0.path"]) == ("0.3", "4", "colours.json")
    for card in page.locator(".card").all():
        _, *answers, target = card.locator(".passage").all_text_contents()
        assert answers == [one[target].replace("\0", "").replace("\r", "\n") for one in (untuned, tuned)]
    for shown in (page, visit(raytune_vlm.preview(colours))):
        prompt = shown.locator(".card .passage").first
        assert re.search(r"first.*more.*last", prompt.inner_text(), re.S) and prompt.inner_text().count("top") < 12
        prompt.locator("summary").click()
        assert prompt.inner_text().count("top") == 60
    file.write_text("".join(file.read_text().splitlines(keepends=True)[::-1]))  # as if the samples had changed
    for _ in ("of other samples", "absent, as in an earlier release"):
        (examples,) = choose_examples(str(run.folder / "predictions.jsonl"), None, str(file)).values()
        assert [one.untuned for one in examples] == [None] * 6
        file.unlink(missing_ok=True)


def test_a_prediction_whose_sample_is_in_doubt_gets_no_picture(colours, tmp_path, monkeypatch):
    ready, file = ready_for(colours), tmp_path / "predictions.jsonl"
    file.write_text(json.dumps({"id": HOSTILE, "prediction": "red", "target": "blue"}))
    scored = Scored(ready.task, ready.sets["validation"])
    ((example,),) = choose_examples(str(file), scored).values()
    assert not example.view.figures
    monkeypatch.setattr(ChatTask, "sort_key", lambda *_: 1 / 0)  # as a task of one's own might
    assert list(choose_examples(str(file), scored)) == ["Example predictions"]


def test_a_sweeps_report_has_its_leaderboard_curves_and_parameters(recipe_for, visit, tmp_path):
    recipe = recipe_for("llama") | {"output": str(tmp_path / "sweep")}
    recipe["train"] |= {"min_lr": 0, "epochs": 1}
    space = {"train.lr": {"grid": [1e-5, 1e-3, 1e-2, 1e30]}, "data.train.0.system": {"choice": [HOSTILE]}}
    sweep = Sweep(raytune_vlm.load_recipe(recipe | {"tune": {"space": space}}))
    for number in range(4):
        sweep.record(trial := sweep.draft(number))
        if trial.params["train.lr"] < 1:
            reported(sweep.recipe_of(trial).to_dict())
        else:
            trial.folder.write_result({"status": "failed", "steps": 0, "error": HOSTILE})
    result = sweep.conclude() | {"status": "finished"}
    write_report(sweep.folder, result)
    page = visit(sweep.folder.path("report.html"))
    header, *rows = table(page, "leaderboard")
    assert [row[header.index("train.lr")] for row in rows] == ["0.01", "0.001", "1e-05", "1e+30"]
    assert rows[-1][1] == f"failed: {HOSTILE}" and rows[0][header.index("data.train.0.system")] == HOSTILE
    for chart in page.locator("#curves .chart").all():
        strokes = chart.locator("polyline").evaluate_all("lines => lines.map(one => getComputedStyle(one).stroke)")
        assert len(set(strokes)) == 3
    assert page.locator("#parameters .chart").count() == 2
    dots = page.locator("#parameters .chart", has_text="loss by train.lr").locator("circle").all()
    (left, worst), (middle, _), (right, best) = sorted((d.bounding_box()["x"], d.bounding_box()["y"]) for d in dots)
    assert (middle - left) / (right - left) == approx(2 / 3, abs=0.01) and best > worst  # on a log scale
    assert dict(table(page, "settings"))["train.lr"] == "0.01" and page.locator("h4.untuned").count() == 7
    assert "over all trials" in page.inner_text("body")


@pytest.mark.parametrize("values", [[0, 0], [5, 5], [-3.2, 1e-9], [0.99991, 0.99998], [1, 2], [1e-7, 3e12]])
def test_an_axis_holds_its_values_and_labels_them_apart(values):
    axis = Axis.over(values)
    assert all(0 <= axis.share(value) <= 1 + 1e-9 for value in [*values, *axis.labels])
    assert len(set(axis.labels.values())) == len(axis.labels) <= 8


def test_a_long_curve_is_thinned():
    (line,) = curve_chart("loss", {"loss": [(step, 1 / step) for step in range(1, 100_000)]}).lines
    assert len(line["places"]) == 300
