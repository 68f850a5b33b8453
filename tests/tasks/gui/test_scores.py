"""The GUI scores and the UI graph against the original's outputs, and coordinates through every change of frame."""

import io
import json

import numpy as np
import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pytest import approx

from raytune_vlm.data.images import decode
from raytune_vlm.tasks.gui import uigraph
from raytune_vlm.tasks.gui.answers import parse_actions, parse_place
from raytune_vlm.tasks.gui.geometry import Frame, Window, divided, on_screen, scaled, span_of
from raytune_vlm.tasks.gui.scores import score
from raytune_vlm.tasks.gui.settings import Selection

RELATIVE = {"coordinates": "relative", "span": [1, 1]}


def step(prediction, benchmark, name, value=None, **more):
    about = {"benchmark": benchmark, "part": "one", "episode": "e", "actions": [name], "value": value}
    return {"prediction": prediction, "task": "navigation", **RELATIVE, **about, **more}


def act(name, value=None, position=None):
    return str({"action": name, "value": value, "position": position})


def test_aitw_equals_the_original_but_for_its_faults(shared):
    mended = {
        "tap predicted for typing": {"text_match": False},
        "no annotations, same tap": {"match": True, "type_match": True, "format_error": False},
        "no annotations, same key": {"match": True, "type_match": True, "format_error": False},
        "TYPE without a value": {"match": False, "type_match": False},
    }
    for case in json.loads((shared / "reference/gui-metrics.json").read_text())["aitw"]:
        truth, expected = case["truth"], case | (mended[case["name"]] if "upstream_fault" in case else {})
        recorded = {"gesture": truth["touch"] + truth["lift"], "annotations": case["annot_position"]}
        got = score(
            [step(case["prediction"], "aitw", truth["action_type_text"].upper(), truth["type_text"], **recorded)]
        )
        ours = [got["aitw"], got["aitw_type"], got.get("aitw_text"), got["format_errors"]]
        assert ours == [expected[key] for key in ("match", "type_match", "text_match", "format_error")], case["name"]


def test_mind2web_operation_f1_equals_the_original(shared):
    for case in json.loads((shared / "reference/gui-metrics.json").read_text())["mind2web"]:
        got = score([step(case["prediction"], "mind2web", *case["truth"].values(), box=[0, 0, 1, 1])])
        assert got["mind2web_operation_f1"] == approx(case["operation_f1"], abs=1e-9), case["name"]
        assert got["format_errors"] == case["format_error"], case["name"]


def test_strict_aitw_wants_the_direction_and_the_text():
    steps = [
        step(act("SCROLL UP"), "aitw", "SCROLL DOWN"),
        step(act("TYPE", "tea"), "aitw", "TYPE", "green tea"),
        step(act("TYPE", "Green  Tea"), "aitw", "TYPE", "green tea"),
        step(act("SCROLL UP"), "aitw", "SCROLL UP", part="other"),
    ]
    got = score(steps)
    assert (got["aitw"], got["aitw_strict"], got["aitw_other"]) == (1, approx((1 / 3 + 1) / 2), 1)


def test_mind2web_groups_by_episode_and_averages_its_splits():
    hit, miss, box = act("CLICK", None, [0.2, 0.2]), act("CLICK", None, [0.9, 0.9]), {"box": [0.1, 0.1, 0.3, 0.3]}
    outcomes = [("a", "x", hit), ("a", "x", hit), ("a", "x", miss), ("a", "y", hit), ("b", "z", miss)]
    got = score([step(text, "mind2web", "CLICK", part=part, episode=name, **box) for part, name, text in outcomes])
    assert got["mind2web_a_step_success"] == 0.75 and got["mind2web_a_episode_success"] == 0.5
    assert got["mind2web_a"] == approx((2 / 3 + 1) / 2) and got["mind2web"] == approx(5 / 12)


def test_screenspot_is_an_unweighted_mean_and_unparsable_answers_are_wrong():
    base = {"task": "text2point", "benchmark": "screenspot", "box": [0.1, 0.1, 0.3, 0.3], **RELATIVE}
    answers = [("web_text", "[0.3, 0.1]"), ("web_text", "[0.31, 0.1]"), ("web_text", "there"), ("web_icon", "(.2,.2)")]
    got = score([base | {"part": part, "prediction": text} for part, text in answers])
    parts = {"screenspot": 2 / 3, "screenspot_web_icon": 1, "screenspot_web_text": 1 / 3}
    assert got == approx({"click_accuracy": 0.5, "format_errors": 0.25, **parts})


def test_box_iou_and_truncated_thousandths():
    base = {"task": "text2bbox", "box": [0.1009, 0.1, 0.3, 0.3], "coordinates": "thousandths", "span": [1000, 1000]}
    assert score([base | {"prediction": "[200, 100, 400, 300]"}])["box_iou"] == approx(1 / 3)
    assert score([base | {"prediction": "[300, 300, 100, 100]"}])["box_iou"] == 0
    assert score([base | {"prediction": "[100, 100]", "task": "text2point"}])["click_accuracy"] == 1


def test_an_answer_is_never_run(tmp_path):
    assert parse_actions(f"{{'action': open({str(tmp_path / 'made')!r}, 'w')}}") is None
    assert not (tmp_path / "made").exists()
    assert parse_actions('{"action": "CLICK", "value": null, "position": [1, 2]}')[0].position == [1, 2]
    assert parse_actions("[" * 5000) is None and parse_place("9" * 400 + ", 1") is None


@given(st.text("{}[]()'\":, .-0e19actionpsNe\\\0"))
def test_any_text_is_parsed_or_refused(text):
    assert 0 <= score([step(text, "aitw", "PRESS HOME")])["format_errors"] <= 1
    assert len(parse_place(text) or ()) in (0, 2, 4)


@st.composite
def marked_screens(draw):
    """A white image with one black rectangle, and that rectangle in pixels."""
    width, height = draw(st.integers(40, 200)), draw(st.integers(40, 200))
    left, top = draw(st.integers(0, width - 12)), draw(st.integers(0, height - 12))
    box = [left, top, draw(st.integers(left + 10, width)), draw(st.integers(top + 10, height))]
    image = Image.new("RGB", (width, height), "white")
    image.paste("black", box)
    return image, box


def black_box(image):
    return list(image.convert("L").point(lambda value: 255 * (value < 128)).getbbox())


@given(
    marked_screens(),
    st.integers(1, 8),
    st.integers(0, 1000),
    st.tuples(st.integers(100, 400), st.integers(100, 400)),
    st.sampled_from(["relative", "thousandths", "pixels"]),
)
def test_a_box_survives_rotation_crop_padding_and_resizing(screen, orientation, seed, resized, units):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    screen[0].save(file, "PNG", exif=exif)
    upright = decode(file.getvalue())
    assert (upright.size == screen[0].size) or orientation > 4
    box = on_screen(black_box(upright), upright.size)
    window = Window.draw(upright.size, (0.5, 1.5), np.random.RandomState(seed))
    shown, moved = window.cut(upright), window.place(box, upright.size)
    black = [int((np.asarray(image)[..., 0] == 0).sum()) for image in (upright, shown)]
    assert (moved is not None) == (black[0] == black[1])
    if moved:
        assert scaled(moved, shown.size) == approx(black_box(shown))
        frame = Frame(units, span_of(units, resized))
        answer = divided(parse_place(str(frame.write(moved))), frame.span)
        assert answer == approx(divided(black_box(shown.resize(resized)), resized), abs=0.015)


def test_a_window_is_random_on_one_axis_while_the_other_pads():
    windows = [Window.draw((100, 100), (0.5, 1.5), np.random.RandomState(seed)) for seed in range(200)]
    mixed = [window for window in windows if window.width < 80 and window.height > 100]
    assert len({window.left for window in mixed}) > 5
    assert all(window.top == (100 - window.height) // 2 for window in mixed)


def test_the_ui_graph_equals_the_original(shared):
    reference = json.loads((shared / "reference/ui-graph.json").read_text())
    processor = tf.Qwen2VLImageProcessor(max_pixels=1344 * 28 * 28)
    for case in reference["screenshots"] + reference["small_crop"]:
        image = Image.open(shared / case["image"]).convert("RGB").crop((0, 0, *case["crop_width_height"]))
        pixels = processor(image, return_tensors="pt")["pixel_values"].numpy()
        for result in case.get("results", [case]):
            labels = uigraph.components(pixels, *case["grid_rows_cols"], result["threshold"])
            kept = np.flatnonzero(uigraph.kept(labels, reference["ratio"]))
            assert labels.max() + 1 == result["components"]
            if "labels" in result:
                assert (labels.tolist(), kept.tolist()) == (result["labels"], result["kept_indices"])
            else:
                assert len(kept) == result["kept"]


@given(st.lists(st.integers(0, 5), min_size=1), st.floats(0, 1), st.integers(0, 9))
def test_a_random_pick_keeps_as_many_of_each_component(labels, ratio, seed):
    labels = np.array(labels)
    even, drawn = (labels[uigraph.kept(labels, ratio, rng)] for rng in (None, np.random.RandomState(seed)))
    assert sorted(even) == sorted(drawn) and set(even) == set(labels)


@pytest.mark.parametrize(
    ("layers", "flagged"),
    [("alternate", [1, 3]), ("all", [0, 1, 2, 3, 4, 5]), ([[2, 99, 1], [3, 4, 0]], [1, 4, 5])],
)
def test_layer_specs(layers, flagged):
    assert Selection(layers=layers).flagged(6) == flagged
