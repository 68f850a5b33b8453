"""A run that began on the generic path, before its model's family was known."""

import pytest
from pytest import approx

from raytune_vlm.models import decoders, families
from tests.harness import fit, ready_for, said, stop_at


@pytest.mark.slow
def test_it_resumes_there_and_a_new_run_does_not_read_its_shards(recipe_for, monkeypatch, tmp_path):
    recipe = recipe_for("tiny_decoders.gemma3")
    short = "train.max_steps=3", "data.validation=[]", f"data.cache={tmp_path}/cache"
    with monkeypatch.context() as earlier:
        earlier.delitem(families._FAMILIES, "gemma3")
        earlier.setattr(decoders, "left_generic_path", None)
        output = f"output={fit(recipe, *short, signal=stop_at(1)).folder}"
    ready_for(recipe, *short, output).require_same_run()
    resumed, new = fit(recipe, *short, output), fit(recipe, *short)
    assert "Resuming from step 1" in said(resumed.events) and "this run began without them" in said(resumed.events)
    assert " off" not in said(new.events) and resumed.curve() == approx(new.curve(), abs=1e-5)
    ready_for(recipe, *short, f"output={new.folder}").require_same_run()
