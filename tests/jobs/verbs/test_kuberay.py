"""What `kuberay` refuses, how large its pods are, and where they run."""

import json

import pytest
import yaml
from huggingface_hub import constants
from typer.testing import CliRunner

from benchmarks.gpu.architectures import qwen2_5_vl_7b
from raytune_vlm import UserError, kuberay, storage
from raytune_vlm.cli import app
from tests import services
from tests.harness import ROOT
from tests.jobs.verbs.test_manifests import PATCH, templates

pytestmark = pytest.mark.slow

RECIPE = ROOT / "pipelines/qwen-vl-8-gpus.yaml"
OF_7B = "model.name=qwen/7b", "model.processor={}"


@pytest.fixture(scope="module", autouse=True)
def hub_cache(tmp_path_factory):
    """The hub is off, and its cache has Qwen2.5-VL with its 7B and its 72B decoder, without weights."""
    cache, (config, processor) = tmp_path_factory.mktemp("hub"), qwen2_5_vl_7b()
    large = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64}
    for name, sizes in (
        ("7b", {}),
        ("72b", large | {"num_key_value_heads": 8, "layer_types": ["full_attention"] * 80}),
    ):
        config.text_config.update(sizes)
        for part in (config, processor):
            part.save_pretrained(cache / f"models--qwen--{name}/snapshots" / ("a" * 40))
        storage.write(str(cache / f"models--qwen--{name}/refs/main"), b"a" * 40)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield


def job(*overrides, check=False, **options):
    return yaml.safe_load(kuberay(RECIPE, overrides, check=check, **options))


def groups(tree):
    return (tree["spec"].get("rayClusterSpec") or tree["spec"]["rayClusterConfig"])["workerGroupSpecs"]


def gib(tree):
    """Memory, shared memory and disk of a worker's pod."""
    pod = groups(tree)[0]["template"]["spec"]
    asked, shared = pod["containers"][0]["resources"]["requests"], pod["volumes"][0]["emptyDir"]["sizeLimit"]
    return [int(size.removesuffix("Gi")) for size in (asked["memory"], shared, asked["ephemeral-storage"])]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.targets=[q_prj]"], "no linear"),
        (["model.processor={max_pixel: 5}"], "max_pixel"),
        (["model.quantization=nf4", "scale.zero=3"], "cannot go with ZeRO-3"),
        (["data.train.0.format=lava"], "did you mean 'llava'"),
        (["objective={name: grpo, rewards: [exact]}"], "exact"),
        (["tune.space.lora.targets={grid: [[nothing]]}"], "no linear"),
    ],
)
def test_it_refuses_what_check_would(overrides, message):
    with pytest.raises(UserError, match=message):
        job(*OF_7B, *overrides, check=True)


@pytest.mark.parametrize(("task", "form"), [("gui", "showui"), ("document", "docvqa"), ("graph", "node_link")])
def test_every_task_is_checked_without_its_data(task, form):
    recipe = {"task": task, "model": {} if task == "graph" else {"name": "qwen/7b"}, "output": "s3://b/run"}
    recipe["data"] = {"train": [{"path": "s3://b/train.json", "format": form}]}
    assert yaml.safe_load(kuberay(recipe))["kind"] == "RayJob"
    with pytest.raises(UserError, match=f"did you mean '{form}'"):
        kuberay(recipe, [f"data.train.0.format={form}x"])


def test_pods_grow_with_the_model(capfd):
    lora = gib(job(*OF_7B, check=True))
    assert "Each GPU must hold 17 GiB" in capfd.readouterr().err
    full = "model.name=qwen/72b", "model.processor={}", "lora={rank: 0}", "scale.zero=3", "scale.workers=32"
    sharded, offloaded = gib(job(*full, check=True)), gib(job(*full, "scale.offload_optimizer=true", check=True))
    served = gib(job(*OF_7B, check=True, serve=True))
    billions = 73e9 / 2**30
    assert lora == [232, 22, 36] and served == [34, 8, 36]
    assert sharded[0] > 4 * billions and sharded[2] == pytest.approx(20 + 6 * billions, abs=2)
    assert offloaded[0] - sharded[0] == pytest.approx(18 * billions * 8 / 32, abs=2)  # a pod's share of Adam's state


def test_a_model_that_only_the_pods_can_read_gets_a_warning_and_plain_sizes(capfd):
    assert job("model.name=our/private", check=True)["spec"] == job("model.name=our/private")["spec"]
    assert (said := capfd.readouterr()).out == "" and "neither checked nor sized" in said.err


def test_a_model_on_s3_is_checked_without_reading_its_weights_or_the_data(model, tmp_path, monkeypatch):
    server, variables = services.start_s3(tmp_path)
    try:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        storage.copy_folder(model("qwen3vl"), "s3://bucket/model")
        assert gib(job("model.name=s3://bucket/model", check=True))[0] < gib(job())[0]
        with pytest.raises(UserError, match=r"has no config\.json"):
            job("model.name=s3://bucket/other", check=True)
    finally:
        server.stop()
    log = (tmp_path / "s3.log").read_text()
    assert (
        "GET /bucket/model/config.json" in log
        and "GET /bucket/model/model.safetensors " not in log
        and "my-bucket" not in log
    )


@pytest.mark.parametrize(
    ("workers", "options", "pods"),  # for each group: GPUs in a pod, and its first, fewest and most replicas
    [
        ("8", {}, [(8, 1, 0, 1)]),
        ("2", {}, [(2, 1, 0, 1)]),
        ("11", {}, [(8, 1, 0, 1), (3, 1, 0, 1)]),
        ("[4,20]", {}, [(8, 1, 0, 2), (4, 0, 0, 1)]),
        ("[3,8]", {"gpus_per_pod": 2}, [(2, 2, 0, 4)]),
        ("[4,20]", {"queue": "team"}, [(8, 2, 2, 2), (4, 1, 1, 1)]),
        ("1", {"serve": True, "replicas": 3}, [(1, 3, 3, 3)]),
    ],
)
def test_pods_take_whole_nodes_and_no_gpu_too_many(workers, options, pods):
    found = []
    for group in groups(job(f"scale.workers={workers}", **options)):
        gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
        found.append((gpus, group["replicas"], group["minReplicas"], group["maxReplicas"]))
        assert group["rayStartParams"]["num-cpus"] == str(4 * gpus)
    assert found == pods


def test_the_flags_reach_the_pods():
    flags = (
        "--no-check --image=r:5000/gpu:v2-gpu --namespace=ml --service-account=trainer --pull-secret=a --pull-secret=b "
        "--node-selector=size=1e3 --toleration=team=vision:NoExecute --model-cache=models --queue=team "
        "--mlflow=http://mlflow:5000"
    )
    text = CliRunner().invoke(app, ["kuberay", str(RECIPE), *flags.split()], catch_exceptions=False).stdout
    tree = yaml.safe_load(text)
    submitter, head, worker = pods = [one["spec"] for one in templates(tree)]
    assert tree["metadata"] == {
        "name": "rv-qwen-vl",
        "namespace": "ml",
        "labels": {"kueue.x-k8s.io/queue-name": "team"},
    }
    assert tree["spec"]["shutdownAfterJobFinishes"] and "Autoscaling" not in text and "ephemeral" not in text
    assert [pod["containers"][0]["image"] for pod in pods] == ["r:5000/gpu:v2-cpu"] * 2 + ["r:5000/gpu:v2-gpu"]
    for pod in pods:
        assert (pod["serviceAccountName"], pod["imagePullSecrets"]) == ("trainer", [{"name": "a"}, {"name": "b"}])
    assert "size: '1e3'" in text and not {"nodeSelector", "tolerations"} & {*head, *submitter}
    assert worker["tolerations"][1] == {"key": "team", "value": "vision", "effect": "NoExecute", "operator": "Equal"}
    assert worker["volumes"][1]["persistentVolumeClaim"] == {"claimName": "models"}
    assert {"name": "MLFLOW_TRACKING_URI", "value": "http://mlflow:5000"} in head["containers"][0]["env"]


@pytest.mark.parametrize(
    "options",
    [
        {"namespace": "My Team"},
        {"node_selector": "h100"},
        {"node_selector": ["a=1", "a=2"]},
        {"tolerations": ["a:noschedule"]},
        {"gpus_per_pod": 0},
        {"mlflow": "http://me:hunter2@mlflow"},
        {"patch": "absent.yaml"},
    ],
)
def test_a_bad_flag_is_named(options):
    with pytest.raises(UserError, match="^--" + next(iter(options)).replace("_", "-").removesuffix("s")) as error:
        job(**options)
    assert "hunter2" not in str(error.value)


def test_a_patch_is_merged_by_name(tmp_path):
    def with_patch(text):
        (tmp_path / "patch.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return job("scale.workers=12", patch=tmp_path / "patch.yaml")

    tree, plain = with_patch(PATCH + "  backoffLimit: null"), job("scale.workers=12")
    assert tree["spec"]["ttlSecondsAfterFinished"] == 600 and "backoffLimit" not in tree["spec"]
    for group, before in zip(groups(tree), groups(plain), strict=True):
        assert group["template"]["spec"].pop("priorityClassName") == "high"
        assert group["template"]["spec"]["containers"][0]["env"].pop() == {"name": "NCCL_DEBUG", "value": "INFO"}
        assert group == before
    assert json.dumps(with_patch(PATCH.replace("- template", "- groupName: rest\n        template"))).count("NCCL") == 1
    bad = {
        "- a": "laid out",
        "kind: RayService": "is for",
        "spec: []": "mapping",
        PATCH.replace("name: ray, ", ""): "name",
    }
    for text, message in bad.items():
        with pytest.raises(UserError, match=message):
            with_patch(text)
