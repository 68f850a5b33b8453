"""What `preview` and the report show of GUI samples."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pytest import approx

from raytune_vlm.data.images import decode
from tests.gui_data import SHORT, first_samples, read, screenshot

BOXES = {"red": [0.3, 0.3, 0.45, 0.5], "blue": [0.55, 0.5, 0.7, 0.7]}


@pytest.fixture
def colours(model, tmp_path):
    image = Image.new("RGB", (200, 100), "white")
    for colour, box in BOXES.items():
        ImageDraw.Draw(image).rectangle(np.multiply(box, [200, 100] * 2).tolist(), colour)
    image.save(tmp_path / "a.png")
    elements = [{"instruction": colour, "bbox": box} for colour, box in BOXES.items()]
    (tmp_path / "a.json").write_text(json.dumps([{"img_url": "a.png", "element": elements}]))
    source = {"path": str(tmp_path / "a.json"), "format": "showui"}
    return lambda *more: read(model("qwen2vl"), source, f"gui.prompts={json.dumps(SHORT)}", *more)


@pytest.mark.parametrize("turns", [1, 2])
def test_a_view_is_the_visit_that_training_gets(colours, turns):
    drawn = ["gui.crop=[0.6, 1.4]", "gui.tasks={text2point: 1, bbox2text: 1}", f"data.train.0.turns={turns}"]
    ready = colours(*drawn, "gui.selection={ratio: 0.5, pick: random, layers: all}", "train.epochs=6")
    task, seen = ready.task, set()
    for sample in first_samples(ready):
        view, (batch,) = task.view(sample), task.collate([sample], 4096, training=True)
        (figure,), pieces = view.figures, view.passages["Tokens"]
        learned = "".join(piece.text for piece in pieces if piece.kind == "trained")
        assert learned == task.tokeniser.tokenizer.decode(batch.arrays["label_ids"])
        assert np.array_equal(task.pixels(figure.image)["pixel_values"], batch.arrays["pixel_values"])
        assert np.array_equal(figure.cells.kept.ravel(), np.isin(batch.arrays["image_at"], batch.arrays["kept"]))
        assert list(figure.cells.groups.shape) == (batch.arrays["image_grid_thw"][0, 1:] // 2).tolist()
        image, boxes = decode(figure.image), [mark for mark in figure.marks if mark.shape == "box"]
        assert 1 <= len(boxes) <= turns
        assert figure.caption == ("" if image.size == (200, 100) else "Cropped or padded")
        for mark in boxes:
            middle = np.reshape(mark.at, (2, 2)).mean(0) * image.size
            assert image.getpixel(tuple(middle.astype(int))) == Image.new("RGB", (1, 1), mark.hint).getpixel((0, 0))
        assert len(figure.marks) == len(boxes) * (2 if view.facts["task"] == "text2point" else 1)
        seen |= {view.facts["task"], image.size != (200, 100) and "cropped", view.facts["dropped"] and "dropped"}
    assert seen >= {"text2point", "bbox2text", "cropped", "dropped"}


def test_predictions_are_drawn_in_the_screens_frame_and_sorted_by_how_near_they_come(colours):
    ready = colours("gui.coordinates=thousandths")
    task, sample = ready.task, first_samples(ready)[0]
    reference = task.reference(sample.row)
    x, y = json.loads(reference["target"])
    answers = ["there", "[5000, 400]", f"[{x + 250}, {y}]", f"[{x + 100}, {y}]", f"[{x + 20}, {y}]", f"[{x}, {y}]"]
    lines = [reference | {"prediction": answer} for answer in answers]
    assert sorted(reversed(lines), key=task.sort_key) == lines
    unread, beyond, *_, right = (task.illustrate(sample, line) for line in lines)
    assert [mark.role for mark in unread.figures[0].marks] == ["target", "target"]
    assert (beyond.figures[0].marks[-1].at, beyond.figures[0].marks[-1].label) == ([1, 0.4], "off screen")
    box, point, predicted = right.figures[0].marks
    assert box.at == BOXES[right.passages["Instruction"][0].text] and predicted.at == approx(point.at, abs=1e-3)
    assert task.view(sample).figures[0].cells is None


@pytest.mark.parametrize(("mode", "screens"), [("vtvt", 2), ("tttt", 1)])
def test_each_step_of_an_episode_is_marked_on_its_own_screenshot(model, tmp_path, mode, screens):
    for seed, name in enumerate("ab"):
        screenshot(tmp_path / f"{name}.png", seed)
    swipe = {"image": "a.png", "action": "swipe", "position": [0.5, 0.8, 0.5, 0.2]}
    step = {"image": "b.png", "task": "go", "action": "tap", "position": [0.2, 0.4], "history": [swipe]}
    (tmp_path / "a.json").write_text(json.dumps([step]))
    source = {"path": str(tmp_path / "a.json"), "format": "steps", "action_space": "phone"}
    ready = read(model("qwen2vl"), source, f"gui.history.mode={mode}")
    task, (sample,) = ready.task, first_samples(ready)
    found = [(one.image, *((m.shape, m.role, m.label) for m in one.marks)) for one in task.view(sample).figures]
    first, second = ((tmp_path / f"{name}.png").read_bytes() for name in "ab")
    assert found == [(first, ("arrow", "context", "SWIPE")), (second, ("point", "target", "TAP"))][-screens:]
    answers = [("ENTER", None), ("TAP", [0.9, 0.9]), ("TAP", [0.25, 0.4])]
    lines = [task.reference(sample.row) | {"prediction": str({"action": a, "position": p})} for a, p in answers]
    assert sorted(reversed(lines), key=task.sort_key) == lines
    (figure,) = task.illustrate(sample, lines[-1]).figures
    assert figure.image == second and [mark.at for mark in figure.marks] == [[0.2, 0.4], [0.25, 0.4]]
