"""Each guide's own commands run, with tiny models in place of the real ones."""

import functools
import json

import pytest

from tests.docs.following import GUIDES, follow

pytestmark = [pytest.mark.ray, pytest.mark.guides]

SHOWS = {  # what each guide's commands must print, beside exiting with 0
    "assistant": ["«", "tool_call_accuracy", "reward_accuracy"],
    "cluster": ["exact_match", "succeeded"],
    "documents": ["anls"],
    "graphs": ["rmse"],
    "gui-agent": ["click_accuracy", "reward"],
    "image-questions": ["0 record(s) rejected", "exact_match"],
    "image-to-json": ["0 record(s) rejected", "field_f1_total"],
    "serving": ["Serving at"],
    "sweep": ["trial-0002"],
}


@pytest.fixture(scope="module")
def followed(model, home):
    tiny = {
        "HuggingFaceTB/SmolVLM-256M-Instruct": model("smolvlm"),
        "HuggingFaceTB/SmolLM2-135M-Instruct": model("llama"),
    }
    changes = {"/tool shipped\n": "", "epochs: 30": "epochs: 2"}  # a random model calls no tool
    return functools.cache(lambda name: "".join(printed for _, printed in follow(name, home / "guides", tiny, changes)))


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_runs_from_the_files_to_a_result(followed, home, guide):
    if guide == "serving":
        followed("image-questions")
    printed = followed(guide)
    assert [words for words in SHOWS[guide] if words not in printed] == []
    assert {json.loads(file.read_text())["status"] for file in home.glob("guides/runs/*/result.json")} <= {"finished"}
