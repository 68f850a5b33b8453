"""A Ray cluster's spec and its pods, which a RayJob and a RayService have in common."""

from typing import Any

from raytune_vlm.errors import UserError
from raytune_vlm.jobs.kube.site import Site, present
from raytune_vlm.jobs.kube.sizing import GIB, Needs, Resources

RAY_VERSION = "2.61.0"
_VARIABLES = {"RAYTUNE_VLM_AUTOSCALING": "1", "RAY_JOB_STOP_WAIT_TIME_S": "120"}
# Compiled operators suit one kind of processor, and a pod that is killed leaves their lock behind.
_CACHE_VARIABLES = {"XDG_CACHE_HOME": "/cache", "TORCH_EXTENSIONS_DIR": "/tmp/torch_extensions"}
_USER = {"runAsNonRoot": True, "runAsUser": 1001, "fsGroup": 1001, "seccompProfile": {"type": "RuntimeDefault"}}
_CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def _pod(site: Site, image: str, size: Resources) -> dict[str, Any]:
    limits = {"cpu": str(size.cpus), "memory": f"{size.memory}Gi"}
    limits |= {"nvidia.com/gpu": str(size.gpus)} if size.gpus else {}
    # A limit on the disk would evict the pod. Kueue admits nothing that asks for what its queue has no quota of.
    requests = limits if site.queue else limits | {"ephemeral-storage": f"{size.disk}Gi"}
    variables = _VARIABLES | present(MLFLOW_TRACKING_URI=site.mlflow) | (_CACHE_VARIABLES if site.model_cache else {})
    volumes: dict[str, Any] = {"/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}}}
    volumes["/dev/shm"]["emptyDir"]["sizeLimit"] = f"{size.shared}Gi"
    if site.model_cache:
        volumes["/cache"] = {"name": "model-cache", "persistentVolumeClaim": {"claimName": site.model_cache}}
    container = {
        "name": "ray",
        "image": image,
        "resources": {"requests": requests, "limits": limits},
        "securityContext": _CONFINED,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "envFrom": [{kind: {"name": "raytune-vlm", "optional": True}} for kind in ("configMapRef", "secretRef")],
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
    }
    return {
        **site.identity(),
        "securityContext": _USER | {"fsGroupChangePolicy": "OnRootMismatch"},
        "terminationGracePeriodSeconds": 120,
        "containers": [container],
        "volumes": list(volumes.values()),
    }


def submitter(site: Site) -> dict[str, Any]:
    """A namespace with a quota refuses a pod that names no resources."""
    limits = {"cpu": "1", "memory": "1Gi"}
    container = {"name": "submit", "image": site.head_image(), "resources": {"requests": limits, "limits": limits}}
    containers = [container | {"securityContext": _CONFINED}]
    return {**site.identity(), "restartPolicy": "Never", "securityContext": _USER, "containers": containers}


def _store(size: Resources) -> dict[str, str]:
    return {"object-store-memory": str(size.shared * GIB * 3 // 4)}


def worker_groups(
    site: Site, needs: Needs, gpu: bool, cpus: int, per_pod: int, first: int, most: int, fixed: bool
) -> list[dict[str, Any]]:
    """Pods for `first` workers of `cpus` each, growing to exactly `most`: a smaller pod holds those left over."""
    if site.gpus_per_pod and not gpu:
        raise UserError("--gpus-per-pod: scale.device is cpu")
    each = min(site.gpus_per_pod or per_pod, most) if gpu else 1
    (whole, rest), groups = divmod(most, each), []
    wanted = whole + 1 if fixed else -(-first // each)
    for name, workers, pods, now in (("workers", each, whole, wanted), ("rest", rest, 1, wanted - whole)):
        if workers:
            size, replicas = needs.pod(workers, gpu, bool(site.model_cache)), max(min(now, pods), 0)
            group = {"groupName": name, "replicas": replicas, "minReplicas": replicas * fixed, "maxReplicas": pods}
            start = {"num-cpus": str(workers * cpus), **_store(size)}  # the pod's other cores are for its loaders
            spec = _pod(site, site.worker_image(gpu), size) | site.nodes(gpu)
            groups.append(group | {"rayStartParams": start, "template": {"spec": spec}})
    return groups


def cluster(site: Site, head: Resources, groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Kueue refuses an autoscaling cluster, unless its elastic jobs are switched on."""
    autoscaling = {"enableInTreeAutoscaling": True, "autoscalerOptions": {"securityContext": _CONFINED}}
    return {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"},
        **({} if site.queue else autoscaling),
        "headGroupSpec": {
            "serviceType": "ClusterIP",
            "rayStartParams": {"num-cpus": "0", "num-gpus": "0", **_store(head)},
            "template": {"spec": _pod(site, site.head_image(), head)},
        },
        "workerGroupSpecs": groups,
    }
