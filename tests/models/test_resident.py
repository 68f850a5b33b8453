"""A base model that stays loaded from one run to the next."""

import pytest

from raytune_vlm.models import resident
from tests.harness import fit


@pytest.mark.parametrize(
    ("first", "count"),
    [("lora.rank=2", 1), ("lora.rank=0", 3), ("model.parts.projector=full", 3), ("model.quantization=nf4", 2)],
)
def test_runs_on_it_equal_runs_that_load_their_own(recipe, monkeypatch, request, first, count):
    short = "train.max_steps=2", "data.validation=[]", "scale.zero=0"
    runs = [[first], [first], ["lora.dropout=0.1"]]
    expected = [fit(recipe, *short, *one).curve() for one in runs]
    loads, load_model = [], resident.load_model
    monkeypatch.setattr(resident, "load_model", lambda *given: loads.append(given) or load_model(*given))
    request.addfinalizer(lambda: resident.RESIDENT.keep_for(""))
    resident.RESIDENT.keep_for("this model")
    assert [fit(recipe, *short, *one).curve() for one in runs] == expected
    assert len(loads) == count
