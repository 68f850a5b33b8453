"""What `preview`, `check` and the report show of documents."""

import numpy as np
import pytest
import torch
from pytest import approx

from raytune_vlm.data.images import decode
from raytune_vlm.models.footprint import count
from raytune_vlm.tasks.document import inputs
from raytune_vlm.tasks.protocol import Placement
from tests import tiny_documents
from tests.gui_data import first_samples
from tests.harness import ready_for

PAINTED = ["data.train.0.tasks=[qa, masked, highlighted]", "data.train.0.min_words=8"]


@pytest.fixture
def ready(home, model):
    def make(kind, *overrides):
        parts = {"cream": {}, "llm": {"llm": model("llama")}, "stock": {"stock": model("smolvlm")}}[kind]
        return ready_for(tiny_documents.recipe(home, **parts), "train.global_batch_size=1", *overrides)

    return make


@pytest.mark.parametrize("kind", ["cream", "llm", "stock"])
def test_a_view_is_the_visit_that_training_gets(ready, kind):
    prepared, seen = ready(kind, *PAINTED * (kind != "llm")), set()
    task = prepared.task
    tokenizer = task.tokeniser.tokenizer if kind == "stock" else (task.writer.llm or task.writer.own).tokenizer
    for sample in first_samples(prepared):
        view, (batch,) = task.view(sample), task.collate([sample], 4096, training=True)
        (figure,), pieces = view.figures, [piece for passage in view.passages.values() for piece in passage]
        (learned,) = [piece.text for piece in pieces if piece.kind == "trained"]
        assert learned == tokenizer.decode(batch.arrays["llm_label_ids" if kind == "llm" else "label_ids"])
        if kind == "stock":
            assert np.array_equal(task.pixels(figure.image)["pixel_values"], batch.arrays["pixel_values"])
        else:
            patches = inputs.patches(decode(figure.image), *batch.arrays["cells"][0, -1], 8)
            assert np.array_equal(patches, batch.arrays["patches"][0])
        record = tiny_documents.page(number := int(sample.row["id"][:2]))
        assert [mark.hint for mark in figure.marks] == [
            one["text"] for one in record["words"] + record.get("objects", [])
        ]
        width = 90 if number % 4 == 3 else 60
        assert not record["words"] or figure.marks[1].at == approx([15 / width, 0, 27 / width, 0.1])
        painted = " ".join(mark.hint for mark in figure.marks if mark.role == "target")
        assert bool(painted) == (view.facts["task"] != "qa") and painted in learned
        assert ("<mask>" in str(pieces) or "[MASK]" in str(pieces)) == (view.facts["task"] == "masked")
        seen.add(view.facts["task"])
    assert len(seen) == (1 if kind == "llm" else 3)


@pytest.mark.parametrize("kind", ["cream", "stock"])
def test_only_what_the_model_is_shown_is_drawn(ready, kind):
    for shown in ("pixels", "ocr"):
        prepared = ready(kind, f"document.inputs={shown}")
        task, sample = prepared.task, next(one for one in first_samples(prepared) if one.row["id"] == "00")
        (figure,), asked = task.view(sample).figures, task.illustrate(sample, {})
        assert (bool(figure.image), bool(figure.marks)) == (shown == "pixels", shown == "ocr")
        assert [decode(one.image).size for one in asked.figures] == [(60, 80)] * (shown == "pixels")
        assert asked.passages["Prompt"][0].text == tiny_documents.page(0)["qa_pairs"][0][0]
        assert ("Page" in asked.passages) == (shown == "ocr")


def test_far_misses_sort_below_near_ones(ready):
    lines = [{"prediction": text, "target": "Total 42"} for text in ("no", "To", "Total 4", "total 42", "Total 42")]
    assert sorted(reversed(lines), key=ready("cream").task.sort_key) == lines


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("cream", []),
        ("cream", ["model.parts.decoder=frozen"]),
        ("llm", ["lora.rank=2"]),
        ("llm", ["lora.rank=0"]),
        ("stock", []),
    ],
)
def test_the_footprint_counts_the_model_that_is_built(ready, kind, overrides):
    task = ready(kind, *overrides).task
    footprint, built = task.footprint(), task.build(Placement(torch.device("cpu"), "fp32"))
    assert (footprint.frozen, footprint.trainable) == count(built.parameters())


def test_frozen_encoders_keep_no_activations(ready):
    frozen = "model.parts={vision: frozen, aux_embeddings: frozen, aux_layers: frozen}"
    small, large = (ready("cream", *more).task.footprint().activations for more in ([frozen], []))
    assert small.per_token(checkpointing=True) < small.per_token(False) < large.per_token(False)
