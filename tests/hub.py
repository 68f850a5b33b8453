"""Mocks of the Hugging Face hub's data sets and uploads, on loopback."""

import hashlib
import http.server
import json
import threading
from base64 import b64decode
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from raytune_vlm.data import hub

NEW, OLD = "a" * 40, "b" * 40


@contextmanager
def _as_hub(handler, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield address
        server.shutdown()


def serve(tmp_path, monkeypatch):
    """Serves `commits`, each a mapping of files, as the data set `me/set`."""
    state = SimpleNamespace(commits={}, fetched=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            api, found, rest = unquote(urlsplit(self.path).path).partition("/datasets/me/set/")
            verb, revision, name = [*rest.split("/", 2), "", ""][:3]
            files = state.commits.get(commit := {"main": NEW, "v1": OLD}.get(revision, revision))
            if not found or files is None:
                return self.answer(b"", commit, "RevisionNotFound" if found else "RepoNotFound")
            if api:
                tree = [{"type": "file", "path": one, "size": len(files[one]), "oid": "0"} for one in files]
                return self.answer(
                    json.dumps(tree if verb == "tree" else {"id": "me/set", "sha": commit}).encode(), commit
                )
            state.fetched += [name] * (self.command == "GET")
            self.answer(files.get(name, b""), commit, None if name in files else "EntryNotFound")

        do_HEAD = do_GET

        def answer(self, body, commit, error=None):
            self.send_response(404 if error else 200)
            headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
            for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *arguments):
            pass

    def move_to(node):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / node))
        hub._names_at.cache_clear()

    with _as_hub(Handler, monkeypatch):
        move_to("driver")
        state.move_to = move_to
        yield state


def serve_uploads(monkeypatch):
    """Takes models into `repositories`, each with its `private` flag and `files`. Only `token` may write."""
    state = SimpleNamespace(repositories={}, token="hf_mock")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not (found := state.repositories.get(name := "/".join(urlsplit(self.path).path.split("/")[3:5]))):
                return self.answer({"error": "Repository not found"}, 404)
            self.answer({"id": name, "private": found.private, "siblings": [{"rfilename": f} for f in found.files]})

        def do_POST(self):
            body, parts = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path.split("/")
            if self.headers["Authorization"] != f"Bearer {state.token}":
                return self.answer({"error": "Invalid credentials"}, 401)
            if parts[2] == "validate-yaml":
                return self.answer({})
            if parts[2] == "repos":
                asked = json.loads(body)
                private = asked.get("private") or asked.get("visibility") == "private"
                name = f"{asked['organization']}/{asked['name']}"
                status = 409 if name in state.repositories else 200
                state.repositories.setdefault(name, SimpleNamespace(private=private, files={}))
                return self.answer({"url": f"{address}/{name}"}, status)
            if parts[5] == "preupload":
                mode = {"uploadMode": "regular", "shouldIgnore": False}
                return self.answer({"files": [{"path": one["path"], **mode} for one in json.loads(body)["files"]]})
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            state.repositories[name := "/".join(parts[3:5])].files |= {
                f["path"]: b64decode(f["content"]) for f in files
            }
            self.answer({"commitUrl": f"{address}/{name}/commit/{NEW}", "commitOid": NEW})

        def answer(self, value, status=200):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with _as_hub(Handler, monkeypatch) as address:
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setenv("HF_TOKEN", state.token)
        yield state
