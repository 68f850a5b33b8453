"""A mock of the Hugging Face hub's data sets, on loopback."""

import hashlib
import http.server
import json
import threading
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from raytune_vlm.data import hub

NEW, OLD = "a" * 40, "b" * 40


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

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        move_to("driver")
        state.move_to = move_to
        yield state
        server.shutdown()
