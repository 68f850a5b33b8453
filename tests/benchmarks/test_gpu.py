"""The GPU command, and the tracer that stands in for a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.spec import DEFAULTS, BareSpec
from benchmarks.gpu.trace import DEVICE, traced
from raytune_vlm.models.tensors import upload
from raytune_vlm.recipe import load_recipe
from tests.harness import ROOT

ABSENT = "ray deepspeed pydantic pyarrow mlflow bitsandbytes datasets optuna pandas rapidfuzz sklearn scipy kernels av"
TINY = ["--tiny", "--screenshots=1", "--batch-size=2"]


@pytest.mark.slow
def test_it_runs_with_only_torch_transformers_and_peft(tmp_path):
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT.split()})); "
    code += "runpy.run_module('benchmarks.gpu', run_name='__main__')"
    arguments = [sys.executable, "-c", code, *TINY, f"--output={tmp_path}/gpu.md"]
    subprocess.run(arguments, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    report = (tmp_path / "gpu.md").read_text()
    assert report.count("| same |  | ok |") == len(command.FAMILIES) + 2
    assert re.search(r"\| ours \| [\d.]+ \| [\d.]+x \|", report)


@pytest.mark.slow
def test_it_fails_when_the_runtime_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr("raytune_vlm.models.families.base.Family.positions", lambda _, ids, grids: 0 * ids[None])
    assert command.main([*TINY, "--families=llama", f"--output={tmp_path}/gpu.md"]) == 1
    assert "| FAILED |" in (tmp_path / "gpu.md").read_text()


@pytest.mark.slow
def test_the_plain_loop_takes_eight_times_the_flops(tmp_path):
    assert command.main(["--trace", f"--output={tmp_path}/gpu.md"]) == 0
    assert float(re.search(r"\| ours \| [\d.]+ \| ([\d.]+)x", (tmp_path / "gpu.md").read_text())[1]) > 8


def test_its_settings_are_the_recipes_defaults(model):
    real = load_recipe({"model": {"name": model("qwen3vl")}, "data": {}}).make_task().lm
    for section, values in DEFAULTS.items():
        assert values == {name: getattr(getattr(real, section), name) for name in values}
    bare = BareSpec(Path(model("qwen3vl")), ["fast.packing=false", "model.attention=sdpa"])
    assert (bare.family, bare.why_not_packed, bare.files.config) == (real.family, None, real.files.config)
    assert (bare.fast.packing, bare.model.attention) == (False, "sdpa")


def test_a_trace_counts_live_bytes_and_flops():
    with traced() as trace:
        x = torch.empty(100, 50, dtype=torch.bfloat16, device=DEVICE)
        for _ in range(2):  # the second result comes from its cache, and a view takes nothing
            assert (x @ x.T)[:10].shape == (10, 100)
        assert (trace.live, trace.peak, trace.flops) == (10_000, 30_000, {torch.bfloat16: 2 * 2 * 100 * 50 * 100})


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 1], 1),
        (lambda x: x[[0, 2]], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x + torch.tensor([1], device=x.device), 1),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 1),  # which is not pinned
        (lambda x: x[upload(torch.arange(2).numpy(), x.device)] * torch.tensor(2), 0),
    ],
)
def test_a_trace_sees_the_host_wait(action, waits):
    with traced() as trace:
        action(torch.arange(4, device=DEVICE))
    assert trace.waits.total() == waits


def test_a_trace_refuses_mixed_devices_and_dtypes():
    with traced():
        x = torch.ones(4, 4, dtype=torch.bfloat16, device=DEVICE)
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(4)
        with pytest.raises(RuntimeError, match=r"(?i)float"):
            x @ x.float()
