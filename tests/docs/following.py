"""Follows the guides in docs/guides as a reader would.

`python -m tests.docs.following FOLDER [GUIDE ...]` does so word for word, with the real models.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests import services

ROOT = Path(__file__).parents[2]
GUIDES = sorted(file.stem for file in (ROOT / "docs/guides").glob("*.md"))
_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def _cluster(stack, models):
    """A bucket and a Ray head on loopback stand for the reader's. Returns the environment and the words to change."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rv")))  # short, for Ray's sockets
    s3, variables = services.start_s3(folder)
    stack.callback(s3.stop)
    cache = {"HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))}
    cluster = services.Cluster(folder, variables | cache)
    stack.callback(cluster.stop)
    cluster.start_head()
    uris = {name: f"s3://bucket/models/{Path(local).name}" for name, local in models.items()}  # pods share no disk
    copies = "".join(f"; storage.copy_folder({models[name]!r}, {uri!r})" for name, uri in uris.items())
    _run([sys.executable, "-c", f"from raytune_vlm import storage{copies}"], folder, cluster.environment, "")
    return cluster.environment, {"my-bucket": "bucket", "http://127.0.0.1:8265": cluster.url, **uris}


def _serve(command, stack, folder, environment):
    server = services.Service(
        ["bash", "-c", f"cd {folder} && exec {command}"], log := folder / "serve.log", environment
    )
    stack.callback(server.stop)
    stack.callback(server.process.wait, 90)
    stack.callback(server.process.terminate)
    services.wait_until(lambda: "Serving at" in log.read_text() or server.process.poll() is not None, "the server", 300)
    assert server.process.poll() is None, log.read_text()
    return log.read_text()


def _run(command, folder, environment, typed):
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, input=typed, text=True, timeout=1800, **options)
    assert not done.returncode and "Traceback" not in done.stdout, f"{command[-1]}\n{done.stdout}"
    return done.stdout


def follow(guide, folder, models, changes):
    """Saves each recipe and runs each command in `folder`, and yields them with what they print.

    `models` are folders to use for hub names, and `changes` are other words to replace.
    A `typed` block is the input of the command before it. `kubectl` is left out, since there is no live cluster.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("examples", "cluster"):
        if not (folder / name).exists():
            (folder / name).symlink_to(ROOT / name)
    text = (ROOT / f"docs/guides/{guide}.md").read_text()
    with ExitStack() as stack:
        environment, places = _cluster(stack, models) if "ray job submit" in text else (dict(os.environ), models)
        for old, new in {"8000": services.free_port(), **places, **changes}.items():
            text = text.replace(old, str(new))
        blocks = _BLOCK.findall(text)
        for (kind, block), (next_kind, after) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
            if kind == "yaml":
                (folder / re.match(r"# (\S+\.yaml)\n", block)[1]).write_text(block)
            elif block.startswith("raytune-vlm serve"):
                yield block, _serve(block, stack, folder, environment)
            elif kind in ("sh", "python") and not block.startswith("kubectl"):
                shell = ["bash", "-ec"] if kind == "sh" else [sys.executable, "-c"]
                yield block, _run([*shell, block], folder, environment, after * (next_kind == "typed"))
    promised = set(re.findall(r"`(runs/[\w./-]+)`", text))
    assert not (missing := [name for name in promised if not (folder / name).exists()]), missing
    for kind, block in blocks:
        if kind in ("csv", "jsonl"):
            assert any(file.read_text().startswith(block) for file in folder.glob(f"data/*/*.{kind}")), block


if __name__ == "__main__":
    for guide in sys.argv[2:] or GUIDES:
        started = time.monotonic()
        for block, printed in follow(guide, Path(sys.argv[1]).absolute(), {}, {}):
            print(f"$ {block}{printed}", flush=True)
        print(f"Followed {guide} in {time.monotonic() - started:.0f} s.\n", flush=True)
