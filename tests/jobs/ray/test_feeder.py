"""Steps that are made in the worker at first, and by Ray Data later."""

import pytest

from raytune_vlm.jobs.ray.feeder import Feeder
from raytune_vlm.jobs.ray.runtime import Runtime
from raytune_vlm.tasks.steps import StepMaker
from tests.harness import ready_for


@pytest.fixture
def maker(recipe_for):
    ready = ready_for(recipe_for("llama"))
    return StepMaker(ready.task, ready.plan(), 0, 1, 1024, training=True), ready.recipe.scale


def contents(steps):
    return [(step.number, [one.tolist() for b in step.batches for one in b.arrays.values()]) for step in steps]


def test_cheap_steps_need_no_loader(maker):
    feeder, numbers = Feeder(), range(2, 7)
    assert contents(feeder(maker[0], numbers)) == contents(map(maker[0], numbers))
    assert not feeder.handed_over.is_set()


@pytest.mark.ray
def test_a_loader_takes_over_costly_steps_where_the_worker_left_off(maker):
    (maker, scale), feeder, numbers = maker, Feeder(least_seconds=0, least_share=0), range(1, 7)
    with Runtime(scale) as runtime:
        runtime.start()
        first = next(steps := feeder(maker, numbers))
        assert feeder.handed_over.wait(300)
        assert contents([first, *steps]) == contents(map(maker, numbers))
