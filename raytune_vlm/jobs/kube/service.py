"""The RayService, which serves finished runs."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.events import Sink
from raytune_vlm.jobs.kube import sizing
from raytune_vlm.jobs.kube.checks import checked_sizes
from raytune_vlm.jobs.kube.cluster import cluster, worker_groups
from raytune_vlm.jobs.kube.site import Site
from raytune_vlm.jobs.kube.text import as_yaml
from raytune_vlm.jobs.run.names import by_name, is_recipe
from raytune_vlm.models.settings import Device
from raytune_vlm.recipe import RecipeLike, absolute, load_recipe
from raytune_vlm.settings import apply_overrides, explain
from raytune_vlm.training.settings import ScaleSettings

_OF_TRAINING = ("output", "model", "lora", "data", "train", "tune", "tracking")  # which the run's own recipe has


def _scale_of(overrides: list[str]) -> ScaleSettings:
    apply_overrides(tree := {"scale": dict[str, Any]()}, [one for one in overrides if one.startswith("scale.")])
    try:
        return ScaleSettings.model_validate(tree["scale"])
    except ValidationError as error:
        raise explain(error) from None


def ray_service(
    runs: Sequence[RecipeLike], overrides: list[str], site: Site, replicas: int, check: bool, sink: Sink
) -> dict[str, Any]:
    """No run is read from here, so only a recipe tells the model's size."""
    if not any(map(is_recipe, runs)):
        recipe, folders, scale = None, [absolute(str(run)) for run in runs], _scale_of(overrides)
    elif runs[1:]:
        raise UserError("--serve takes one recipe, for the run in its output; or the URIs of several runs")
    else:
        recipe = load_recipe(runs[0], overrides)
        folders, scale = [recipe.output], recipe.scale
        overrides = [one for one in overrides if re.split("[.=]", one)[0] not in _OF_TRAINING]
    for folder in filter(storage.is_local, folders):
        raise UserError(f"{folder}: pods share no disk; give URIs such as s3://bucket/folder")
    if replicas < 1:
        raise UserError("--replicas must be 1 or more")
    if site.mlflow:
        raise UserError("--mlflow does not go with --serve, which records nothing")
    device: Device = "cpu" if scale.device == "cpu" else "gpu"
    size = checked_sizes([recipe], device, sink)[0] if recipe and check else None
    needs = sizing.to_serve(scale, recipe, size, device)
    cpus, gpus = scale.cpus_per_worker or sizing.WORKER_CPUS, int(device == "gpu")
    application = {
        "name": "raytune-vlm",
        "import_path": "raytune_vlm.jobs.serving:application",
        "route_prefix": "/",
        "args": {"runs": by_name(folders), "overrides": overrides, "replicas": replicas, "cpus": cpus, "gpus": gpus},
    }
    # Fixed, since a pod without a replica is never ready; and one to a pod, so that losing a pod loses one replica.
    groups = worker_groups(site, needs, bool(gpus), cpus, 1, replicas, replicas, fixed=True)
    config = cluster(site, needs.head(runs=0), groups)
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": site.metadata(folders[0]),
        "spec": {"serveConfigV2": as_yaml({"applications": [application]}), "rayClusterConfig": config},
    }
