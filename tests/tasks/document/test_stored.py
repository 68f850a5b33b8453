"""A Cream and a packed page that an earlier release stored still open. Tesseract 5.5 wrote the page's TSV file."""

import json

import pytest
import torch
from pytest import approx

from raytune_vlm.data.plan import Plan
from raytune_vlm.tasks.document.page import Page, corners, page_text
from raytune_vlm.tasks.steps import StepMaker
from raytune_vlm.training.evaluation import Scorer
from tests.gui_data import first_samples
from tests.harness import ROOT, ready_for

STORED = ROOT / "tests/stored/document-v1"


@pytest.fixture
def ready(tmp_path):
    return ready_for(STORED / "recipe.yaml", f"data.cache={tmp_path}")


def test_a_version_1_cream_gives_the_same_loss_and_answers(ready):
    expected = json.loads((STORED / "expected.json").read_text())
    assert ready.inputs() == expected["inputs"]  # or a run on them would not resume
    step = StepMaker(ready.task, Plan.once(ready.sets["validation"], 64), 0, 1, 4096, training=False)(1)
    tally = Scorer(ready.task, torch.device("cpu"), "fp32", True, 4)(step)
    assert tally.metrics(ready.task) == approx(expected["after"], abs=1e-4)
    assert [one["prediction"] for one in tally.in_order()] == expected["predictions"]


def test_a_version_1_page_is_what_tesseracts_own_output_is_packed_into(ready):
    content, (sample,) = (STORED / "page.bin").read_bytes(), first_samples(ready)
    page = Page.unpack(content)
    assert page.packed().content == content == sample.image(sample.row["images"][-1])
    assert page.words[0] == ("MARKET", corners(31, 62, 139, 81))
    assert page_text(page, ()).startswith("Text:\nMARKET BAKERY\nDate 16/09/2025\nSoup 2.00\n")
