"""The verb `kuberay`."""

import functools
import os
from collections.abc import Iterable, Sequence

from raytune_vlm.errors import UserError
from raytune_vlm.jobs.kube.cluster import RAY_VERSION as RAY_VERSION
from raytune_vlm.jobs.kube.job import ray_job
from raytune_vlm.jobs.kube.service import ray_service
from raytune_vlm.jobs.kube.site import Site
from raytune_vlm.jobs.kube.text import as_yaml, patched, read_patch
from raytune_vlm.jobs.run.names import listed
from raytune_vlm.recipe import RecipeLike, load_recipe
from raytune_vlm.reporting.terminal import quiet


def kuberay(
    recipe: RecipeLike | Sequence[RecipeLike],
    overrides: Iterable[str] = (),
    image: str | None = None,
    name: str | None = None,
    serve: bool = False,
    replicas: int = 1,
    *,
    cpu_image: str | None = None,
    namespace: str | None = None,
    gpus_per_pod: int | None = None,
    service_account: str | None = None,
    node_selector: Sequence[str] = (),
    tolerations: Sequence[str] = (),
    pull_secrets: Sequence[str] = (),
    model_cache: str | None = None,
    queue: str | None = None,
    mlflow: str | None = None,
    patch: str | os.PathLike[str] | None = None,
    check: bool = True,
) -> str:
    """A RayJob, as YAML, with a cluster of its own and the recipe inside it. Notes go to standard error.

    With `serve`, a RayService for the run in the recipe's output, or for a list of the URIs of runs and exports.
    The other arguments are the command's flags, which docs/reference/commands.md describes.
    """
    first, *others = listed(recipe)
    if not serve and (others or replicas != 1):
        raise UserError("--replicas and several runs go with --serve")
    lists = [[one] if isinstance(one, str) else one for one in (node_selector, tolerations, pull_secrets)]
    site = Site(image, cpu_image, name, namespace, gpus_per_pod, service_account, model_cache, queue, mlflow, *lists)
    changes = read_patch(patch) if patch else {}
    with quiet(to_stderr=True) as (terminal, _):
        once = functools.cache(terminal)  # a sweep's trials repeat their notes
        if serve:
            manifest = ray_service([first, *others], list(overrides), site, replicas, check, once)
        else:
            manifest = ray_job(load_recipe(first, overrides), site, check, once)
    return as_yaml(patched(manifest, changes))
