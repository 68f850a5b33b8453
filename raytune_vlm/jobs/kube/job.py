"""The RayJob, which trains or sweeps on a cluster of its own."""

from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.events import NoteEvent, Sink
from raytune_vlm.jobs.kube import sizing
from raytune_vlm.jobs.kube.checks import checked_sizes
from raytune_vlm.jobs.kube.cluster import cluster, submitter, worker_groups
from raytune_vlm.jobs.kube.site import NODE_GPUS, Site
from raytune_vlm.models.settings import Device
from raytune_vlm.recipe import Recipe, load_recipe

_ANNOTATION, _ANNOTATION_BYTES = "raytune-vlm/recipe", 250_000


def _for_a_cluster(recipe: Recipe, device: Device) -> Recipe:
    """With what a cluster that starts empty cannot work out, and only paths that every pod can reach."""
    tree = recipe.to_dict()
    tree["scale"] |= {"device": device, "cpus_per_worker": recipe.scale.cpus_per_worker or sizing.WORKER_CPUS}
    tree["tracking"]["mlflow_in_output"] = True
    if recipe.tune.space:
        recipe.direction(recipe.tune.metric, "tune.metric")
        tree["tune"]["concurrency"] = recipe.tune.concurrency or min(recipe.tune.count, 4)
    if "cache" not in recipe.data.model_fields_set:
        tree["data"]["cache"] = storage.join(storage.parent(recipe.output), "cache")
    recipe = load_recipe(tree)
    for one in (recipe, *recipe.variants()):
        one.layout(device)
        if local := [key for key, path in one.paths().items() if storage.is_local(path)]:
            raise UserError(f"{', '.join(local)}: pods share no disk; give URIs such as s3://bucket/folder")
    return recipe


def _trials(recipe: Recipe) -> list[Recipe]:
    """The recipe, and one for each value that a sweep lists and each end of a range."""
    ends = [{key: end} for key, values in recipe.tune.space.items() for end in values.bounds or ()]
    return [recipe, *recipe.variants(), *map(recipe.with_params, ends)]


def _carry(head: dict[str, Any], text: str) -> None:
    """An annotation reaches the pod byte for byte; a variable or a command would have its $ signs expanded."""
    field = {"path": "recipe.yaml", "fieldRef": {"fieldPath": f"metadata.annotations['{_ANNOTATION}']"}}
    head["metadata"] = {"annotations": {_ANNOTATION: text}}
    head["spec"]["volumes"].append({"name": "recipe", "downwardAPI": {"items": [field]}})
    head["spec"]["containers"][0]["volumeMounts"].append({"name": "recipe", "mountPath": "/recipe"})


def ray_job(recipe: Recipe, site: Site, check: bool, sink: Sink) -> dict[str, Any]:
    device: Device = "cpu" if recipe.scale.device == "cpu" else "gpu"
    recipe = _for_a_cluster(recipe, device)
    if len((text := recipe.to_yaml()).encode()) > _ANNOTATION_BYTES:
        raise UserError(f"the recipe is over {_ANNOTATION_BYTES:,} bytes, more than a RayJob can carry")
    if site.mlflow and not recipe.tracking.mlflow:
        raise UserError("--mlflow: tracking.mlflow is off")
    trials, gpu = _trials(recipe), device == "gpu"
    sized = list(zip(trials, checked_sizes(trials, device, sink) if check else [None] * len(trials), strict=True))
    needs = sizing.largest([sizing.to_train(one, size, device) for one, size in sized])
    if on_gpu := [sizing.on_each_gpu(one, size) for one, size in sized if size and gpu]:
        sink(NoteEvent(f"Each GPU must hold {max(on_gpu)} GiB before any batch."))
    runs = min(recipe.tune.concurrency or 1, recipe.tune.count) if recipe.tune.space else 1
    cpus, most = max(one.scale.cpus_per_worker or 1 for one in trials), runs * max(one.scale.most for one in trials)
    groups = worker_groups(site, needs, gpu, cpus, NODE_GPUS, recipe.scale.fewest, most, fixed=bool(site.queue))
    if site.queue:
        disk = needs.pod(1, gpu, bool(site.model_cache)).disk
        sink(NoteEvent(f"A worker's pod needs {disk} GiB of its node's disk, which it does not ask Kueue for."))
    spec = cluster(site, needs.head(runs), groups)
    _carry(spec["headGroupSpec"]["template"], text)
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": site.metadata(recipe.output),
        "spec": {
            "entrypoint": f"raytune-vlm {'tune' if recipe.tune.space else 'train'} /recipe/recipe.yaml",
            "backoffLimit": 2,
            "shutdownAfterJobFinishes": True,
            "submitterPodTemplate": {"spec": submitter(site)},
            "rayClusterSpec": spec,
        },
    }
