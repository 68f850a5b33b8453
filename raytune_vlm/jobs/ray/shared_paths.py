"""Checks that a cluster's nodes can all see a job's paths."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from raytune_vlm import storage
from raytune_vlm.errors import UserError

_WORKING_DIRECTORY = "/runtime_resources/working_dir_files/"  # where Ray unpacks a job's files on each node


def require_shared(paths: Mapping[str, str], written: Sequence[str], autoscales: bool) -> None:
    """`paths` are by recipe key, and `written` are the keys of those that must outlive the job."""
    import ray

    for key in (key for key in written if _WORKING_DIRECTORY in paths.get(key, "")):
        raise UserError(
            f"{key}: it is inside the job's working directory, which Ray deletes when the job ends; "
            "give an absolute path on shared storage, or a URI such as s3://bucket/runs/name"
        )
    local = {key: storage.locate(path)[1] for key, path in paths.items() if storage.is_local(path)}
    here = ray.get_runtime_context().get_node_id()
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    for key, path in local.items() if others or autoscales else ():
        if _WORKING_DIRECTORY not in path and not _seen_by(path, others):
            raise UserError(
                f"{key}: {path} is on this node only, and the cluster has others; "
                "give a URI such as s3://bucket/folder, or a folder that every node mounts"
            )


def _seen_by(path: str, nodes: list[str]) -> bool:
    import ray

    if not nodes:  # they are yet to be scaled up, so only a mounted volume can be shared
        return any(os.path.ismount(folder) for folder in [Path(path), *Path(path).parents][:-1])
    look = ray.remote(num_cpus=0)(os.path.exists).options

    def everywhere(probe: str) -> bool:
        return all(ray.get([look(label_selector={"ray.io/node-id": node}).remote(probe) for node in nodes]))

    folder = next(folder for folder in [Path(path), *Path(path).parents] if folder.is_dir())
    if not os.access(folder, os.W_OK):
        return everywhere(str(folder))
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-") as probe:
        return everywhere(probe.name)
