"""Features that the ranks encode before they train."""

from dataclasses import replace

import pytest

from raytune_vlm.events import ProgressEvent
from raytune_vlm.jobs.prepare.features import plan_features, training_visits
from raytune_vlm.jobs.run.lifecycle import begin, training_spec
from tests.harness import Run, cached_images, fit, ready_for


@pytest.fixture
def planned(recipe, tmp_path):
    def plan():
        ready = ready_for(recipe, f"data.cache={tmp_path}/cache")
        given = ready.recipe, ready.task
        visits = training_visits(ready.plan(), ready.recipe, ready.splits)
        splits, unencoded = plan_features(*given, ready.splits, visits, ready.runtime, ready.sink)
        begin(*given, splits)
        return replace(training_spec(*given, splits, ready.layout()), unencoded=unencoded), ready.device

    return plan


def test_a_stop_keeps_what_is_encoded_and_the_run_is_the_same(planned, recipe, tmp_path):
    (spec, device), events = planned(), []

    def entries():
        return cached_images(tmp_path / "cache")

    assert spec.fit(device, events.append, lambda: len(events) > 3) == {"status": "interrupted"}
    assert len(early := entries()) == 3 and events[-1] == ProgressEvent("Encoding images", 3, 15)
    spec, device = planned()
    result = spec.fit(device, events.append, lambda: False)
    assert result["encoding_seconds"] > 0 and entries()[:3] == early and len(entries()) == 15
    assert Run(tmp_path / "run", result).curve() == pytest.approx(fit(recipe).curve(), abs=1e-6)
    assert planned()[0].unencoded is None
