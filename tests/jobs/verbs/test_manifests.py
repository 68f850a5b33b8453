"""The Kubernetes manifests: against KubeRay's schemas, and with `make check-manifests` against a real API server."""

import gzip
import json
import os
import re
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

import raytune_vlm
from raytune_vlm.cli import app
from raytune_vlm.jobs.verbs.kuberay import RAY_VERSION
from raytune_vlm.settings import flatten
from tests import services
from tests.harness import ROOT, command, write_recipe

pytestmark = pytest.mark.slow

ON_S3 = "data.train.0.path=s3://b/train.json", "data.train.0.images=s3://b/images", "output=s3://b/runs/My_Run"


SITE = {
    "namespace": "default",
    "service_account": "trainer",
    "node_selector": ["example.com/card=h100", "spot=y"],
    "tolerations": ["team=vision:NoSchedule", "spot"],
    "pull_secrets": ["images"],
    "model_cache": "models",
}
PATCH = """
spec:
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    workerGroupSpecs:
      - template: {spec: {priorityClassName: high, containers: [{name: ray, env: [{name: NCCL_DEBUG, value: INFO}]}]}}
"""


def printed(name, *overrides, **options):
    return raytune_vlm.kuberay(ROOT / "pipelines" / name, [*ON_S3, *overrides], check=False, **options)


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    (patch := tmp_path_factory.mktemp("patch") / "patch.yaml").write_text(PATCH)
    runs = ["s3://b/runs/a", "s3://b/runs/b"]
    return [
        printed("sweep.yaml"),
        printed("visual-chat.yaml", "scale.device=cpu", "scale.workers=2"),
        printed("qwen-vl-8-gpus.yaml", "scale.workers=[4,12]", **SITE, mlflow="http://mlflow:5000", patch=patch),
        printed("qwen-vl-8-gpus.yaml", **SITE, queue="team"),
        raytune_vlm.kuberay(runs, serve=True),
        raytune_vlm.kuberay(runs, serve=True, replicas=3, gpus_per_pod=2, **SITE, queue="team"),
    ]


@pytest.fixture(scope="module")
def manifests(variants):
    texts = [file.read_text() for file in (ROOT / "cluster").rglob("*.yaml")] + variants
    return [one for text in texts for one in yaml.safe_load_all(text) if one.get("kind") not in (None, "Kustomization")]


def strict(schema):
    """A CRD's schema, refusing the unknown fields that a server refuses."""
    if not isinstance(schema, dict):
        return schema
    closed = {key: strict(value) for key, value in schema.items() if key != "properties"}
    if "properties" in schema:
        closed |= {"properties": {k: strict(v) for k, v in schema["properties"].items()}, "additionalProperties": False}
    return closed


def templates(tree):
    """Of pods, wherever they are."""
    if isinstance(tree, dict) and "containers" in tree.get("spec", ()):
        return [tree]
    inner = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    return [found for one in inner for found in templates(one)]


def test_they_follow_kuberays_schemas(manifests, shared):
    inside = [one["spec"]["rayClusterConfig"] for one in manifests if one["kind"] == "RayService"]
    manifests = [*manifests, *({"kind": "RayCluster", "spec": one} for one in inside)]
    for kind, count in (("RayJob", 6), ("RayCluster", 3)):
        text = gzip.decompress((shared / f"kuberay/ray.io_{kind.lower()}s.yaml.gz").read_bytes())
        crd = yaml.load(text, yaml.CSafeLoader)
        schema = next(one["schema"]["openAPIV3Schema"] for one in crd["spec"]["versions"] if one["name"] == "v1")
        validator, chosen = jsonschema.Draft4Validator(strict(schema)), [m for m in manifests if m["kind"] == kind]
        assert [list(validator.iter_errors(one)) for one in chosen] == [[]] * count
        assert not validator.is_valid(chosen[0] | {"spec": chosen[0]["spec"] | {"misspelt": 1}})


def test_they_are_private_unprivileged_and_on_one_ray_version(manifests):
    values = dict(flatten(manifests))

    def all_of(suffix):
        return {value for key, value in values.items() if key.endswith(suffix)}

    pods = {key.partition(".containers.")[0] for key in values if ".containers." in key}
    assert len(pods) == 23 and all(values[f"{pod}.securityContext.runAsNonRoot"] for pod in pods)
    assert all_of(("serviceType", "spec.type")) == {"ClusterIP"} and all_of("authOptions.mode") == {"token"}
    assert (
        all_of("rayVersion")
        == {RAY_VERSION}
        == set(re.findall(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.M))
    )


def test_the_image_has_every_extra_that_a_recipe_can_ask_for():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (installed,) = re.findall(r"'\.\[(.*)]'", (ROOT / "cluster/Dockerfile").read_text())
    assert set(installed.split(",")) == project["optional-dependencies"].keys() - {"dev", "benchmark"}
    assert any(re.match(r"ray\[.*serve", one) for one in project["dependencies"])


def test_the_job_is_sized_from_the_recipe(tmp_path):
    job = yaml.safe_load(
        printed("sweep.yaml", "scale.workers=[2,3]", "tune.concurrency=2", "data.train.0.system='$(A) ${B}'")
    )
    cluster = job["spec"]["rayClusterSpec"]
    (workers,), head = cluster["workerGroupSpecs"], cluster["headGroupSpec"]["template"]
    assert (job["metadata"]["name"], job["spec"]["entrypoint"]) == ("rv-my-run", "raytune-vlm tune /recipe/recipe.yaml")
    assert (workers["replicas"], workers["maxReplicas"]) == (1, 1) and "nvidia.com/gpu" not in json.dumps(head)
    assert workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "6"
    (tmp_path / "r.yaml").write_text(head["metadata"]["annotations"]["raytune-vlm/recipe"])
    inside = raytune_vlm.load_recipe(tmp_path / "r.yaml")
    assert (inside.data.cache, inside.scale.device, inside.data.train[0].system) == (
        "s3://b/runs/cache",
        "gpu",
        "$(A) ${B}",
    )
    assert inside.tracking.mlflow_in_output
    assert "nvidia" not in printed("visual-chat.yaml", "scale.device=cpu")
    with pytest.raises(raytune_vlm.UserError, match=r"data\.cache, output: pods share no disk"):
        printed("visual-chat.yaml", "output=here")


def test_the_service_names_an_application_that_serve_can_build(recipe, tmp_path, monkeypatch):
    from ray.serve.schema import ServeDeploySchema

    from raytune_vlm.jobs import serving

    def service(*words):
        result = CliRunner().invoke(app, ["kuberay", *map(str, words), "--serve", "--no-check"], catch_exceptions=False)
        spec = (tree := yaml.safe_load(result.stdout))["spec"]
        (application,) = ServeDeploySchema.model_validate(yaml.safe_load(spec["serveConfigV2"])).applications
        return tree["metadata"]["name"], application, spec["rayClusterConfig"]["workerGroupSpecs"][0]

    name, application, workers = service(ROOT / "pipelines/sweep.yaml", *ON_S3, "eval.max_new_tokens=9", "--replicas=3")
    sizes = {"replicas": 3, "cpus": 4, "gpus": 1}
    assert application.args == {
        "runs": {"My_Run": "s3://b/runs/My_Run"},
        "overrides": ["eval.max_new_tokens=9"],
        **sizes,
    }
    assert (name, workers["minReplicas"], workers["maxReplicas"]) == ("rv-my-run", 3, 3)
    _, application, workers = service("s3://b/a", "s3://b/lr=1/", "scale.device=cpu")
    assert list(application.args["runs"]) == ["a", "lr=1"] and "nvidia" not in json.dumps(workers)
    with pytest.raises(raytune_vlm.UserError, match="pods share no disk"):
        service(tmp_path)

    module, _, function = application.import_path.partition(":")
    args = application.args | {"runs": {"a": write_recipe(recipe, tmp_path / "a.yaml")}}
    monkeypatch.delenv("RAYTUNE_VLM_API_KEY", raising=False)
    with pytest.raises(raytune_vlm.UserError, match="RAYTUNE_VLM_API_KEY"):
        getattr(serving, function)(args)
    monkeypatch.setenv("RAYTUNE_VLM_API_KEY", "open-sesame")
    assert module == serving.__name__ and isinstance(getattr(serving, function)(args), serving.serve.Application)


@pytest.mark.skipif(
    "KUBE_TOOLS" not in os.environ, reason="`make check-manifests` installs the API server and runs this"
)
def test_a_real_api_server_accepts_them(variants, shared, tmp_path):
    tools, (client, peer, port) = Path(os.environ["KUBE_TOOLS"]), (services.free_port() for _ in range(3))
    subprocess.run(["openssl", "genrsa", "-out", tmp_path / "key", "2048"], check=True, capture_output=True)
    (tmp_path / "tokens").write_text("test,admin,admin,system:masters\n")
    store, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    etcd = f"--data-dir={tmp_path}/etcd --listen-client-urls={store} "
    etcd += f"--advertise-client-urls={store} --listen-peer-urls={peers}"
    server = (
        f"--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} "
        f"--cert-dir={tmp_path} --token-auth-file={tmp_path}/tokens --endpoint-reconciler-type=none "
        f"--service-account-key-file={tmp_path}/key --service-account-signing-key-file={tmp_path}/key "
        "--service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24"
    )

    def kubectl(*arguments, text=None):
        address = (
            f"--server=https://127.0.0.1:{port}",
            "--token=test",
            f"--certificate-authority={tmp_path}/apiserver.crt",
        )
        words = [tools / "kubectl", *address, f"--cache-dir={tmp_path}/cache", *arguments]
        return subprocess.run(words, input=text, capture_output=True, text=True, cwd=ROOT, env={"HOME": str(tmp_path)})

    with ExitStack() as stack:
        stack.callback(services.Service([tools / "etcd", *etcd.split()], tmp_path / "etcd.log").stop)
        stack.callback(services.Service([tools / "kube-apiserver", *server.split()], tmp_path / "api.log").stop)
        services.wait_until(lambda: not kubectl("get", "namespace", "default").returncode, "the API server", 60)
        for crd in (shared / "kuberay").glob("*.yaml.gz"):
            assert not kubectl(
                "apply", "--server-side", "-f-", text=gzip.decompress(crd.read_bytes()).decode()
            ).returncode
        services.wait_until(lambda: not kubectl("get", "rayjobs,rayclusters").returncode, "the CRDs", 30)
        job, dry = printed("sweep.yaml"), ("apply", "--dry-run=server")
        done = [kubectl(*dry, "-k", "cluster"), kubectl(*dry, "-k", "cluster/jobs"), kubectl(*dry, "-f-", text=job)]
        assert [(one.stdout.count("created"), one.stderr) for one in done] == [(6, ""), (2, ""), (1, "")]
        assert "unknown field" in kubectl(*dry, "-f-", text=job.replace("maxReplicas", "maxReplica")).stderr
        serves = not kubectl("get", "rayservices").returncode  # where that CRD is absent, its cluster stands in
        for text in variants:
            if (tree := yaml.safe_load(text))["kind"] == "RayService" and not serves:
                text = json.dumps(tree | {"kind": "RayCluster", "spec": tree["spec"]["rayClusterConfig"]})
            assert ((one := kubectl(*dry, "-f-", text=text)).stdout.count("created"), one.stderr) == (1, "")

        # A CRD checks only the shape of a pod's template. Its meaning is checked when the operator makes the pod.
        rules = "pod-security.kubernetes.io/enforce=restricted"
        assert not kubectl("label", "namespace", "default", rules).returncode
        for account in ("default", "trainer"):
            assert not kubectl("create", "serviceaccount", account).returncode
        assert not kubectl("create", "priorityclass", "high").returncode
        pods = [
            {"apiVersion": "v1", "kind": "Pod", **template, "metadata": template.get("metadata", {}) | {"name": "p"}}
            for text in variants
            for template in templates(yaml.safe_load(text))
        ]
        one = kubectl(*dry, "-f-", text="\n".join(map(json.dumps, pods)))
        assert (one.stdout.count("created"), one.stderr) == (18, "")

        # The commands of docs/reference/cluster.md. There is no operator and no node, so the objects are only stored.
        (tmp_path / "credentials.env").write_text("AWS_ACCESS_KEY_ID=test\n")
        flags = "--image", "my-images/raytune-vlm:gpu", "--no-check"
        job = command("kuberay", ROOT / "pipelines/qwen-vl-8-gpus.yaml", *flags)
        done = [
            kubectl("create", "secret", "generic", "raytune-vlm", f"--from-env-file={tmp_path}/credentials.env"),
            kubectl("apply", "-f", "-", text=job),
            kubectl("create", "secret", "generic", "ray-token", "--from-literal=auth_token=test"),
            kubectl("apply", "-k", "cluster"),
            kubectl("apply", "-k", "cluster/jobs"),
        ]
        assert [(one.stdout.count("created"), one.stderr) for one in done] == [(n, "") for n in (1, 1, 1, 6, 2)]
