"""Only the weights that load are fetched, from the hub or a store; a gated model says what to do."""

import hashlib
import http.server
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from raytune_vlm import UserError, storage
from raytune_vlm.models import files
from raytune_vlm.models.settings import ModelSettings

COMMIT = "c" * 40
SHARDS = ["model-1.safetensors", "model-2.safetensors"]
SPARE = ["consolidated.safetensors", "pytorch_model.bin"]


def index(*names):
    return json.dumps({"weight_map": {f"weight{at}": name for at, name in enumerate(names)}})


LAYOUTS = [
    ({"model.safetensors.index.json": index(*SHARDS)}, SHARDS, SPARE),
    ({}, ["model.safetensors"], SPARE),
    ({}, ["pytorch_model.bin"], ["adapter_model.safetensors"]),
    ({"pytorch_model.bin.index.json": index("part.bin")}, ["part.bin"], ["pytorch_model.fp32.bin"]),
    ({"config.json": '{"transformers_weights": "own.safetensors"}'}, ["own.safetensors"], ["model.safetensors"]),
]


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The model org/model, on loopback. As on the hub, anyone may list the files of a gated one."""
    state = SimpleNamespace(files={"config.json": "{}"}, gated=False)

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            listed = [
                {"type": "file", "path": name, "size": len(text), "oid": "0"} for name, text in state.files.items()
            ]
            about = json.dumps(listed if "/tree/" in self.path else {"id": "org/model", "sha": COMMIT})
            is_file = "/resolve/" in self.path
            body = (state.files[self.path.rpartition("/")[2]] if is_file else about).encode()
            self.send_response(401 if state.gated and is_file else 200)
            self.send_header(*(("X-Error-Code", "GatedRepo") if state.gated and is_file else ("X-Repo-Commit", COMMIT)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_GET

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    here = f"http://127.0.0.1:{server.server_port}"
    changes = {"HUGGINGFACE_CO_URL_TEMPLATE": here + "/{repo_id}/resolve/{revision}/{filename}", "ENDPOINT": here}
    changes |= {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    for name, value in (changes | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    files._snapshot.cache_clear()
    yield state
    files._snapshot.cache_clear()
    server.shutdown()
    server.server_close()


def weights_in(folder):
    return sorted(file.name for file in Path(folder).iterdir() if file.suffix != ".json")


@pytest.mark.parametrize(("small", "needed", "spare"), LAYOUTS)
def test_from_the_hub(repository, small, needed, spare):
    repository.files |= small | {name: name for name in needed + spare}
    found = files.find_model(ModelSettings(name="org/model"))
    assert weights_in(found.folder(weights=False)) == [] and weights_in(found.folder(weights=True)) == needed


@pytest.mark.parametrize(("small", "needed", "spare"), LAYOUTS)
def test_from_a_store(tmp_path, monkeypatch, small, needed, spare):
    for name, text in ({"config.json": "{}"} | small | {name: name for name in needed + spare}).items():
        storage.write(f"{tmp_path}/model/{name}", text.encode())
    found = files.find_model(ModelSettings(name=f"{tmp_path}/model"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "is_local", lambda uri: False)
    assert weights_in(found.folder(weights=True)) == needed


def test_a_repository_without_weights_says_so(repository):
    with pytest.raises(UserError, match=r"has no \.safetensors weights"):
        files.find_model(ModelSettings(name="org/model")).folder(weights=True)


def test_a_gated_model_names_the_token(repository):
    repository.gated = True
    with pytest.raises(UserError, match=r"'org/model' is gated\. Accept its terms.*HF_TOKEN"):
        files.find_model(ModelSettings(name="org/model"))
