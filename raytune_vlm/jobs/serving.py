"""The server as a Ray Serve application. A RayService names `application` by its import path."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray import serve

from raytune_vlm.inference.server import access
from raytune_vlm.jobs.ray.runtime import model_environment
from raytune_vlm.jobs.run.answer import predictor_of, recipe_to_predict
from raytune_vlm.recipe import Recipe

DRAIN_SECONDS = 30  # for the requests that a stopping replica still has
_ONGOING = 512  # above the server's own limit, so that it is the one to refuse, and in OpenAI's shape


def _keep_to_loopback() -> None:
    """Serve opens a port of its own in each replica, on every interface, whatever the node's address."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    if ray.util.get_node_ip_address() == "127.0.0.1":
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


@serve.ingress()
class Replica:
    """It holds every model, so that they share their base."""

    def __init__(self, recipes: Mapping[str, Recipe], key_digest: str | None, threads: int) -> None:
        import torch

        from raytune_vlm.inference.server.app import Server

        _keep_to_loopback()
        torch.set_num_threads(threads)
        say = logging.getLogger("ray.serve").warning
        self.server = Server({name: predictor_of(recipe, say) for name, recipe in recipes.items()}, key_digest)

    def __serve_build_asgi_app__(self) -> Any:
        return self.server

    def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        if not self.server.batcher.alive:
            raise RuntimeError("the models' thread has ended")

    async def weight_bytes(self) -> int:
        return self.server.weights.held


def bound(
    recipes: Mapping[str, Recipe], key_digest: str | None, replicas: int, cpus: int, gpus: int, **options: Any
) -> Any:
    """`cpus` and `gpus` are each replica's."""
    deployment = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus, "runtime_env": model_environment()},
        max_ongoing_requests=_ONGOING,
        max_queued_requests=_ONGOING,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        graceful_shutdown_wait_loop_s=0.5,
        **options,
    )
    return deployment.bind(recipes, key_digest, cpus)


def application(args: dict[str, Any]) -> Any:
    """From a Serve config's `args`. Such a server listens on every interface, and so needs its key."""
    digest = access.key_digest("0.0.0.0")
    overrides: Sequence[str] = args["overrides"]
    recipes = {name: recipe_to_predict(run, overrides) for name, run in args["runs"].items()}
    return bound(recipes, digest, args["replicas"], args["cpus"], args["gpus"])
