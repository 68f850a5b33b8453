"""An elastic run on a cluster that grows, and then loses a node without notice."""

import tempfile
from pathlib import Path

import pytest
from pytest import approx

from raytune_vlm.training.journal import read_metrics
from tests import services
from tests.harness import finish, fit, write_recipe
from tests.pausing import Pauses

pytestmark = [pytest.mark.ray, pytest.mark.cluster]


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory(prefix="rv") as folder:  # short, for Ray's sockets
        cluster = services.Cluster(Path(folder), {})
        try:
            cluster.start_head()
            yield cluster
        finally:
            cluster.stop()


def test_a_run_that_gains_a_node_and_loses_it_ends_on_the_uninterrupted_curve(cluster, recipe, tmp_path):
    pauses, file = Pauses(tmp_path, "step-3", "step-5"), write_recipe(recipe, tmp_path / "recipe.yaml")
    changes = "scale.workers=[1,2]", "train.checkpoint_every=2", "tracking.mlflow=false", *pauses.overrides
    job = cluster.ray(
        "job", "submit", f"--address={cluster.url}", "--", "python", "-m", "raytune_vlm", "train", file, *changes
    )
    expected = fit(recipe, f"output={tmp_path}/uninterrupted").curve()

    pauses.reached("step-3", job, timeout=600)  # and never released: Ray Train ends that worker, to start two
    cluster.add_node()
    pauses.reached("step-5", job, timeout=600)
    cluster.second.stop()
    pauses.release("step-5")

    output = finish(job, timeout=600)
    for text in (
        "Restarting with 2 worker",
        "Resuming from step 2",
        "Restarting with 1 worker",
        "Resuming from step 4",
    ):
        assert text in output
        output = output.partition(text)[2]
    assert [line["loss"] for line in read_metrics(recipe["output"]) if "loss" in line] == approx(expected, abs=1e-4)
