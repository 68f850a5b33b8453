"""The verb `kuberay`."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.recipe import Recipe, RecipeLike, load_recipe

RAY_VERSION = "2.61.0"
_LOADER_CPUS, _SHARED_MEMORY_GB, _MEMORY_GB = 2, 8, 32
_ANNOTATION, _ANNOTATION_BYTES = "raytune-vlm/recipe", 250_000
_VARIABLES = {"RAYTUNE_VLM_AUTOSCALING": "1", "RAY_JOB_STOP_WAIT_TIME_S": "120"}
_USER = {"runAsNonRoot": True, "runAsUser": 1001, "fsGroup": 1001, "seccompProfile": {"type": "RuntimeDefault"}}
_CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


class _Dumper(yaml.SafeDumper):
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


def kuberay(
    recipe: RecipeLike, overrides: Iterable[str] = (), image: str | None = None, name: str | None = None
) -> str:
    """A RayJob, as YAML, with a cluster of its own and the recipe inside it."""
    loaded = _for_a_cluster(load_recipe(recipe, overrides))
    scale, text = loaded.scale, loaded.to_yaml()
    if len(text.encode()) > _ANNOTATION_BYTES:
        raise UserError(f"the recipe is over {_ANNOTATION_BYTES:,} bytes, more than a RayJob can carry")
    name = name or re.sub(r"[^a-z0-9]+", "-", f"rv-{storage.name(loaded.output).lower()}")[:40].strip("-")
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?", name):
        raise UserError("--name: use up to 47 lower-case letters, digits and hyphens, starting with a letter")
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
    store = {"object-store-memory": str(_SHARED_MEMORY_GB * 3 // 4 << 30)}
    workers = {
        "groupName": "workers",
        "replicas": scale.fewest,
        "minReplicas": 0,
        "maxReplicas": runs * max(one.most for one in scales),
        "rayStartParams": {"num-cpus": str(cpus), **store},  # the pod's other cores are for its loaders
        "template": {"spec": _pod(image, cpus + (scale.loaders or _LOADER_CPUS), _MEMORY_GB * (1 + offloads), gpus)},
    }
    submitter = {"name": "submit", "image": image, "securityContext": _CONFINED}
    job = {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {"name": name},
        "spec": {
            "entrypoint": f"raytune-vlm {'tune' if loaded.tune.space else 'train'} /recipe/recipe.yaml",
            "backoffLimit": 2,
            "shutdownAfterJobFinishes": True,
            "submitterPodTemplate": {
                "spec": {"restartPolicy": "Never", "securityContext": _USER, "containers": [submitter]}
            },
            "rayClusterSpec": {
                "rayVersion": RAY_VERSION,
                "authOptions": {"mode": "token"},
                "enableInTreeAutoscaling": True,
                "autoscalerOptions": {"securityContext": _CONFINED},
                "headGroupSpec": {
                    "serviceType": "ClusterIP",
                    "rayStartParams": {"num-cpus": "0", "num-gpus": "0", **store},
                    "template": {"metadata": {"annotations": {_ANNOTATION: text}}, "spec": head},
                },
                "workerGroupSpecs": [workers],
            },
        },
    }
    return yaml.dump(job, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
