"""The server on loopback without Ray, and OpenAI's own client for it."""

import base64
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import openai
import uvicorn

from raytune_vlm.inference.server.app import Server
from raytune_vlm.lm import generate
from raytune_vlm.lm.generate import choose


def client_at(port, key="unused"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=direct)


@contextmanager
def serving(predictors, key_digest=None):
    """The client has the application as its `server`."""
    application = Server(predictors, key_digest)
    server = uvicorn.Server(uvicorn.Config(application, log_level="error", ws="none", loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener, client_at(listener.getsockname()[1]) as client:
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        client.server = application
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join(10)


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(Path(file).read_bytes()).decode()}"


def asking(text, *images, **more):
    """The messages of one question. An image is a file, or a URL as it is."""
    urls = [data_url(one) if isinstance(one, Path) else one for one in images]
    parts = [{"type": "image_url", "image_url": {"url": url, **more}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}]


def script(monkeypatch, predictor, text):
    """Makes every answer this text, and then the end token."""
    tokeniser = predictor.task.tokeniser
    ids = [*tokeniser.tokenizer.encode(text, add_special_tokens=False), tokeniser.stop_ids[0]]

    def scripted(logits, drafts):
        for row, draft in enumerate(drafts):
            logits[row, ids[len(draft.ids)]] = 1e9
        return choose(logits, drafts)

    monkeypatch.setattr(generate, "choose", scripted)
