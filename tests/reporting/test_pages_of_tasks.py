"""Each task's pictures in the preview and the report, as a browser lays them out."""

import json
import re

import pytest
from pytest import approx

import raytune_vlm
from tests import tiny_documents
from tests.browser import HOSTILE, shares
from tests.gui_data import SHORT, screenshot
from tests.harness import reported

pytestmark = pytest.mark.slow

BOX = [0.5, 0.25, 0.9, 0.75]


def centre(box):
    return [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]


def with_data(recipe, task, source):
    return recipe | {"task": task, "data": recipe["data"] | {"train": [source], "validation": [source]}}


def test_a_screenshot_has_its_box_its_click_and_its_dropped_tokens(recipe_for, visit, tmp_path):
    screenshot(tmp_path / "a.png")
    record = {"img_url": "a.png", "element": [{"instruction": HOSTILE, "bbox": BOX}]}
    (tmp_path / "a.json").write_text(json.dumps([record]))
    recipe = with_data(recipe_for("qwen2vl"), "gui", {"path": str(tmp_path / "a.json"), "format": "showui"})
    recipe |= {"gui": {"prompts": SHORT, "selection": {"ratio": 0.5, "layers": "all"}}, "output": str(tmp_path / "run")}
    page = visit(raytune_vlm.preview(recipe))
    picture = page.locator(".picture > svg")
    assert shares(page.locator(".box.target path"), picture) == approx(BOX, abs=0.02)
    assert centre(shares(page.locator(".point.target circle"), picture)) == approx([0.7, 0.5], abs=0.01)
    assert page.inner_text(".sample .trained").startswith("[0.7, 0.5]")
    assert page.locator(".box title").text_content() == HOSTILE
    dropped = int(re.search(r"dropped: (\d+)", page.inner_text(".sample p"))[1])
    assert page.locator(".dropped").get_attribute("d").count("z") == dropped > 0
    assert all(-0.01 <= share <= 1.01 for share in shares(page.locator(".dropped"), picture))
    assert shares(page.locator(".borders"), picture) == approx([1 / 4, 1 / 3, 3 / 4, 1], abs=0.05)  # with its stroke
    page = visit(reported(recipe).folder / "report.html")
    assert shares(page.locator(".box.target path"), page.locator(".picture > svg")) == approx(BOX, abs=0.02)
    assert page.locator(".card .passage").first.inner_text() == HOSTILE


def test_marks_keep_their_places_on_a_page_that_the_processor_crops(recipe_for, visit, tmp_path):
    folder = tiny_documents.write_pages(tmp_path / "pages", [0])
    record = {"words": [{"text": "red", "bbox": [30, 20, 54, 60]}], "qa_pairs": [["what", "red"]]}
    (tmp_path / "pages/meta/00.json").write_text(json.dumps(record))
    recipe = with_data(recipe_for("llava"), "document", {"path": folder, "format": "cream"})
    recipe["model"]["processor"] = {"size": {"shortest_edge": 240}, "do_center_crop": True, "crop_size": 240}
    page = visit(raytune_vlm.preview(recipe | {"document": {"inputs": "both"}}, output=tmp_path / "page.html"))
    picture = page.locator(".picture > svg")
    assert "gets 240 by 240; the file is 60 by 80. The shaded part" in page.inner_text(".picture figcaption")
    assert [picture.bounding_box()[side] for side in ("width", "height")] == approx([240, 320], abs=1.5)
    assert shares(page.locator(".box path"), picture) == approx(BOX, abs=0.02)
    shaded = "(path, ys) => ys.map(y => path.isPointInFill(new DOMPoint(100, 400 * y)))"
    assert page.locator(".cropped").evaluate(shaded, [0.11, 0.14, 0.86, 0.89]) == [True, False, False, True]


def test_a_page_has_its_ocr_boxes(recipe_for, home, visit, tmp_path):
    folder = tiny_documents.write_pages(tmp_path / "pages", [0])
    record = {"words": [{"text": HOSTILE[:25], "bbox": [30, 20, 54, 60]}], "qa_pairs": [["<script>", "red"]]}
    (tmp_path / "pages/meta/00.json").write_text(json.dumps(record))
    recipe = with_data(tiny_documents.recipe(home), "document", {"path": folder, "format": "cream"})
    recipe |= {"output": str(tmp_path / "run"), "document": {"bare_questions": 1}}
    page = visit(raytune_vlm.preview(recipe))
    assert shares(page.locator(".box path"), page.locator(".picture > svg")) == approx(BOX, abs=0.02)
    assert page.locator(".box title").text_content() == HOSTILE[:25] and "red" in page.inner_text(".sample .trained")
    assert re.search(r"The model gets \d+ by \d+; the file is 60 by 80", page.inner_text(".picture figcaption"))
    page = visit(reported(recipe).folder / "report.html")
    assert page.locator(".card image").count() == 1 and page.locator(".card .passage").first.inner_text() == "<script>"


def test_a_graph_has_a_walk_over_every_edge(recipe_for, visit, tmp_path):
    nodes = [{"id": at, "kind": HOSTILE} for at in range(4)]
    edges = [{"source": a, "target": b} for a, b in [(0, 1), (1, 2), (2, 0), (2, 3)]]
    records = [{"id": f"g{at}", "label": ["<script>", "b"][at], "nodes": nodes, "edges": edges[at:]} for at in (0, 1)]
    (tmp_path / "g.json").write_text(json.dumps(records))
    source = {"path": str(tmp_path / "g.json"), "format": "node_link"}
    recipe = with_data({"data": {"cache": str(tmp_path / "cache")}, "output": str(tmp_path / "run")}, "graph", source)
    recipe |= {"model": {"hidden_size": 16, "heads": 2}, "graph": {"labels": "label", "node_attributes": "kind"}}
    page = visit(raytune_vlm.preview(recipe))
    card = page.locator(".sample", has=page.locator("h3", has_text="g0"))
    assert [card.locator(f".mark.{shape}").count() for shape in ("node", "line")] == [4, 4]
    steps = sorted(map(int, card.locator(".arrow text").all_text_contents()))
    assert steps == list(range(1, len(steps) + 1)) and len(steps) >= 4
    places = [centre(shares(node, card.locator("svg"))) for node in card.locator(".node circle").all()]
    assert len({(round(x, 1), round(y, 1)) for x, y in places}) == 4 and all(0 < v < 1 for one in places for v in one)
    assert card.locator(".trained").inner_text() == "<script>"
    assert "2 of 2 validation samples share" in page.inner_text(".problem")
    assert visit(reported(recipe).folder / "report.html").locator(".card .node").count() == 8
