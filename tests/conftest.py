import functools
import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_NUM_THREADS="1",  # the models are tiny, and a second thread would only spin
    RAY_worker_niceness="0",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    PYTHONPATH=str(Path(__file__).parents[1]),
    PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
)
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
    os.environ.pop(name, None)
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With two processes, one takes every Ray test, in order, and the other fills the time that Ray spends waiting."""
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))


def pytest_collection_finish():
    gc.freeze()  # DeepSpeed and `export` collect garbage, and would walk all the imports each time


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("session")
    os.environ["XDG_CACHE_HOME"] = str(folder / "user-cache")
    return folder


@pytest.fixture(scope="session")
def model(home):
    """The folder of a tiny model, by the name of its function in `tiny`."""
    from tests import tiny

    return functools.cache(lambda kind: tiny.save_model(kind, home / kind))


@pytest.fixture(scope="session")
def recipe_for(home, model):
    """A recipe of six steps over 22 samples, with 7 more for validation."""
    from tests import harness, tiny

    harness.join_group(home)

    @functools.cache
    def source(name, count, images):
        return tiny.write_chats(home / ("pictures" if images else "text"), name, count, images)

    def make(kind="smolvlm"):
        images = "vision_config" in (text := Path(model(kind), "config.json").read_text()) or "phi3_v" in text
        return {
            "model": {"name": model(kind)},
            "lora": {"rank": 4, "alpha": 8},
            "data": {
                "train": [{"path": source("train", 22, images), "format": "messages"}],
                "validation": [{"path": source("validation", 7, images), "format": "messages"}],
                "cache": str(home / "cache"),
            },
            "train": {"epochs": 2, "global_batch_size": 8, "lr": 5e-3, "eps": 1e-4, "min_lr": 1e-3},
            "eval": {"max_new_tokens": 4},
            "output": str(home / "runs" / kind),
        }

    return make


@pytest.fixture
def recipe(recipe_for, tmp_path):
    return recipe_for() | {"output": str(tmp_path / "run")}


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("RAYTUNE_VLM_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip("the public sample data is absent; RAYTUNE_VLM_SHARED names its folder")
    return folder


@pytest.fixture(scope="module")
def visit():
    """Opens a page's file in Chromium."""
    from tests.browser import chromium

    with chromium() as opener:
        yield opener


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    from tests.hub import serve

    yield from serve(tmp_path, monkeypatch)
