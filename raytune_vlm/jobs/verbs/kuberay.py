"""The verb `kuberay`."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.jobs.run.names import by_name, is_recipe, listed
from raytune_vlm.recipe import Recipe, RecipeLike, absolute, load_recipe
from raytune_vlm.settings import apply_overrides, explain
from raytune_vlm.training.settings import ScaleSettings
from raytune_vlm.yaml_text import Dumper

RAY_VERSION = "2.61.0"
_LOADER_CPUS, _SHARED_MEMORY_GB, _MEMORY_GB = 2, 8, 32
_ANNOTATION, _ANNOTATION_BYTES = "raytune-vlm/recipe", 250_000
_VARIABLES = {"RAYTUNE_VLM_AUTOSCALING": "1", "RAY_JOB_STOP_WAIT_TIME_S": "120"}
_STORE = {"object-store-memory": str(_SHARED_MEMORY_GB * 3 // 4 << 30)}
_OF_TRAINING = ("output", "model", "lora", "data", "train", "tune", "tracking")  # which the run's own recipe has
_USER = {"runAsNonRoot": True, "runAsUser": 1001, "fsGroup": 1001, "seccompProfile": {"type": "RuntimeDefault"}}
_CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


class _Dumper(Dumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def _pod(image: str, cpus: int, memory_gb: int, gpus: int = 0) -> dict[str, Any]:
    limits = {"cpu": str(cpus), "memory": f"{memory_gb}Gi", **({"nvidia.com/gpu": str(gpus)} if gpus else {})}
    container = {
        "name": "ray",
        "image": image,
        "resources": {"requests": limits, "limits": limits},
        "securityContext": _CONFINED,
        "env": [{"name": name, "value": value} for name, value in _VARIABLES.items()],
        "envFrom": [{kind: {"name": "raytune-vlm", "optional": True}} for kind in ("configMapRef", "secretRef")],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    return {
        "securityContext": _USER,
        "terminationGracePeriodSeconds": 120,
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{_SHARED_MEMORY_GB}Gi"}}],
        **({"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]} if gpus else {}),
    }


def _for_a_cluster(recipe: Recipe) -> Recipe:
    """With what a cluster that starts empty cannot work out, and only paths that every pod can reach."""
    tree = recipe.to_dict()
    tree["scale"]["device"] = "cpu" if recipe.scale.device == "cpu" else "gpu"
    tree["scale"]["cpus_per_worker"] = recipe.scale.cpus_per_worker or 4
    if recipe.tune.space:
        recipe.direction(recipe.tune.metric, "tune.metric")
        tree["tune"]["concurrency"] = recipe.tune.concurrency or min(recipe.tune.count, 4)
    if "cache" not in recipe.data.model_fields_set:
        tree["data"]["cache"] = storage.join(storage.parent(recipe.output), "cache")
    recipe = load_recipe(tree)
    for one in (recipe, *recipe.variants()):
        if local := [key for key, path in one.paths().items() if storage.is_local(path)]:
            raise UserError(f"{', '.join(local)}: pods share no disk; give URIs such as s3://bucket/folder")
    return recipe


def _named(name: str | None, folder: str) -> dict[str, str]:
    name = name or re.sub(r"[^a-z0-9]+", "-", f"rv-{storage.name(folder).lower()}")[:40].strip("-")
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?", name):
        raise UserError("--name: use up to 47 lower-case letters, digits and hyphens, starting with a letter")
    return {"name": name}


def _cluster(head: dict[str, Any], workers: dict[str, Any]) -> dict[str, Any]:
    """From the head's pod template and the workers' group."""
    return {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"securityContext": _CONFINED},
        "headGroupSpec": {
            "serviceType": "ClusterIP",
            "rayStartParams": {"num-cpus": "0", "num-gpus": "0", **_STORE},
            "template": head,
        },
        "workerGroupSpecs": [{"groupName": "workers", **workers}],
    }


def _job(recipe: RecipeLike, overrides: Iterable[str], image: str | None, name: str | None) -> dict[str, Any]:
    loaded = _for_a_cluster(load_recipe(recipe, overrides))
    scale, text = loaded.scale, loaded.to_yaml()
    if len(text.encode()) > _ANNOTATION_BYTES:
        raise UserError(f"the recipe is over {_ANNOTATION_BYTES:,} bytes, more than a RayJob can carry")
    gpus, runs = int(scale.device == "gpu"), loaded.tune.concurrency or 1 if loaded.tune.space else 1
    scales = [one.scale for one in (loaded, *loaded.variants())]
    cpus = max(one.cpus_per_worker or 1 for one in scales)
    offloads = any(one.offload_optimizer or one.offload_parameters for one in scales)
    image = image or f"raytune-vlm:{scale.device}"
    head = _pod(image, 2, 12 + 3 * runs)  # each trial has a driver and a Ray Train controller there
    # An annotation reaches the pod byte for byte; a variable or a command would have its $ signs expanded.
    field = {"path": "recipe.yaml", "fieldRef": {"fieldPath": f"metadata.annotations['{_ANNOTATION}']"}}
    head["volumes"].append({"name": "recipe", "downwardAPI": {"items": [field]}})
    head["containers"][0]["volumeMounts"].append({"name": "recipe", "mountPath": "/recipe"})
    workers = {
        "replicas": scale.fewest,
        "minReplicas": 0,
        "maxReplicas": runs * max(one.most for one in scales),
        "rayStartParams": {"num-cpus": str(cpus), **_STORE},  # the pod's other cores are for its loaders
        "template": {"spec": _pod(image, cpus + (scale.loaders or _LOADER_CPUS), _MEMORY_GB * (1 + offloads), gpus)},
    }
    submitter = {"name": "submit", "image": image, "securityContext": _CONFINED}
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": _named(name, loaded.output),
        "spec": {
            "entrypoint": f"raytune-vlm {'tune' if loaded.tune.space else 'train'} /recipe/recipe.yaml",
            "backoffLimit": 2,
            "shutdownAfterJobFinishes": True,
            "submitterPodTemplate": {
                "spec": {"restartPolicy": "Never", "securityContext": _USER, "containers": [submitter]}
            },
            "rayClusterSpec": _cluster({"metadata": {"annotations": {_ANNOTATION: text}}, "spec": head}, workers),
        },
    }


def _served(runs: Sequence[RecipeLike], overrides: list[str]) -> tuple[list[str], ScaleSettings, list[str]]:
    """The runs' folders, a replica's scale, and the overrides for the pods. No run is read from here."""
    if not any(map(is_recipe, runs)):
        apply_overrides(tree := {"scale": dict[str, Any]()}, [one for one in overrides if one.startswith("scale.")])
        try:
            return [absolute(str(run)) for run in runs], ScaleSettings.model_validate(tree["scale"]), overrides
        except ValidationError as error:
            raise explain(error) from None
    if runs[1:]:
        raise UserError("--serve takes one recipe, for the run in its output; or the URIs of several runs")
    recipe = load_recipe(runs[0], overrides)
    return [recipe.output], recipe.scale, [one for one in overrides if re.split("[.=]", one)[0] not in _OF_TRAINING]


def _service(
    runs: Sequence[RecipeLike], overrides: list[str], image: str | None, name: str | None, replicas: int
) -> dict[str, Any]:
    folders, scale, overrides = _served(runs, overrides)
    for folder in filter(storage.is_local, folders):
        raise UserError(f"{folder}: pods share no disk; give URIs such as s3://bucket/folder")
    if replicas < 1:
        raise UserError("--replicas must be 1 or more")
    cpus, gpus = scale.cpus_per_worker or 4, int(scale.device != "cpu")
    image = image or f"raytune-vlm:{'gpu' if gpus else 'cpu'}"
    application = {
        "name": "raytune-vlm",
        "import_path": "raytune_vlm.jobs.serving:application",
        "route_prefix": "/",
        "args": {"runs": by_name(folders), "overrides": overrides, "replicas": replicas, "cpus": cpus, "gpus": gpus},
    }
    workers = {
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), replicas),  # a pod without a replica is never ready
        "rayStartParams": {"num-cpus": str(cpus), **_STORE},
        "template": {"spec": _pod(image, cpus + 1, _MEMORY_GB, gpus)},  # one more core for Serve's proxy
    }
    cluster = _cluster({"spec": _pod(image, 2, 12)}, workers)
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": _named(name, folders[0]),
        "spec": {"serveConfigV2": _as_yaml({"applications": [application]}), "rayClusterConfig": cluster},
    }


def _as_yaml(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def kuberay(
    recipe: RecipeLike | Sequence[RecipeLike],
    overrides: Iterable[str] = (),
    image: str | None = None,
    name: str | None = None,
    serve: bool = False,
    replicas: int = 1,
) -> str:
    """A RayJob, as YAML, with a cluster of its own and the recipe inside it.

    With `serve`, a RayService for the run in the recipe's output, or for a list of the URIs of runs and exports.
    """
    first, *others = listed(recipe)
    if serve:
        return _as_yaml(_service([first, *others], list(overrides), image, name, replicas))
    if others or replicas != 1:
        raise UserError("--replicas and several runs go with --serve")
    return _as_yaml(_job(first, overrides, image, name))
