"""What a Kubernetes cluster's owners decide, which is no part of a recipe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raytune_vlm import storage
from raytune_vlm.credentials import without_secrets
from raytune_vlm.errors import UserError

NODE_GPUS = 8
_DNS_LABEL = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY, _VALUE = f"(?P<key>({_NAME}/)?{_WORD})", f"(?P<value>({_WORD})?)"
_TAINT = f"{_KEY}(={_VALUE})?(:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute))?"


def _parsed(flag: str, text: str, pattern: str, form: str) -> dict[str, Any]:
    if not (found := re.fullmatch(pattern, text)):
        raise UserError(f"{flag}: Kubernetes does not take '{text}'; give {form}")
    return {key: value for key, value in found.groupdict().items() if value is not None}


@dataclass(frozen=True)
class Site:
    """Each field is the flag of that name."""

    image: str | None = None
    cpu_image: str | None = None
    name: str | None = None
    namespace: str | None = None
    gpus_per_pod: int | None = None
    service_account: str | None = None
    model_cache: str | None = None
    queue: str | None = None
    mlflow: str | None = None
    node_selector: Sequence[str] = ()
    tolerations: Sequence[str] = ()
    pull_secrets: Sequence[str] = ()

    def __post_init__(self) -> None:
        names = [("--service-account", self.service_account), ("--model-cache", self.model_cache)]
        for flag, name in [*names, *(("--pull-secret", one) for one in self.pull_secrets)]:
            if name is not None:
                _parsed(flag, name, _NAME, "a name of lower-case letters, digits, hyphens and dots")
        for flag, name, pattern in (("--namespace", self.namespace, _DNS_LABEL), ("--queue", self.queue, _WORD)):
            if name is not None:
                _parsed(flag, name, pattern, "up to 63 lower-case letters, digits and hyphens")
        if self.name and not re.fullmatch(r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?", self.name):
            raise UserError("--name: use up to 47 lower-case letters, digits and hyphens, starting with a letter")
        if self.gpus_per_pod is not None and self.gpus_per_pod < 1:
            raise UserError("--gpus-per-pod must be 1 or more")
        if self.mlflow and without_secrets(self.mlflow) != self.mlflow:
            raise UserError("--mlflow: a manifest may not hold a secret; put MLFLOW_TRACKING_URI into the pods' Secret")
        if self.mlflow and not self.mlflow.startswith(("http://", "https://")):
            raise UserError("--mlflow: give a server's address, such as http://mlflow:5000")
        self.nodes(gpu=False)

    def metadata(self, folder: str) -> dict[str, Any]:
        name = self.name or re.sub(r"[^a-z0-9]+", "-", f"rv-{storage.name(folder).lower()}")[:40].strip("-")
        labels = self.queue and {"kueue.x-k8s.io/queue-name": self.queue}
        return present(name=name, namespace=self.namespace, labels=labels)

    def worker_image(self, gpu: bool) -> str:
        return self.image or ("raytune-vlm:gpu" if gpu else self.cpu_image or "raytune-vlm:cpu")

    def head_image(self) -> str:
        """By default the workers', with `cpu` for the word `gpu` in its tag. A digest names one image only."""
        image = self.worker_image(gpu=False)
        repository, colon, tag = image.rpartition(":")
        if self.cpu_image or not colon or "/" in tag or "@" in image:
            return self.cpu_image or image
        return f"{repository}:{re.sub('(?<![a-z])gpu(?![a-z])', 'cpu', tag)}"

    def identity(self) -> dict[str, Any]:
        """For every pod's spec."""
        secrets = [{"name": name} for name in self.pull_secrets]
        return present(serviceAccountName=self.service_account, imagePullSecrets=secrets)

    def nodes(self, gpu: bool) -> dict[str, Any]:
        """For a worker's spec."""
        selector: dict[str, str] = {}
        for text in self.node_selector:
            label = _parsed("--node-selector", text, f"{_KEY}={_VALUE}", "a node's label as key=value")
            if selector.setdefault(label["key"], label["value"]) != label["value"]:
                raise UserError(f"--node-selector: no node has two values of {label['key']}")
        form = "a taint as key, key=value or either with :NoSchedule, :PreferNoSchedule or :NoExecute"
        texts = dict.fromkeys([*["nvidia.com/gpu:NoSchedule"] * gpu, *self.tolerations])
        taints = [_parsed("--toleration", text, _TAINT, form) for text in texts]
        tolerations = [taint | {"operator": "Equal" if "value" in taint else "Exists"} for taint in taints]
        return present(nodeSelector=selector, tolerations=tolerations)


def present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
