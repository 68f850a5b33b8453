"""32 clients of `serve` at once, against `predict`: VQA-RAD's first questions by image.

The arguments are runs on SmolVLM. The first one is asked; the others only share its base.
"""

import base64
import json
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI

from benchmarks.measure import COMMAND, report, run
from benchmarks.workloads import WORKLOADS

CLIENTS = 32


def predicted(model: str, asked: list[tuple[str, Path]]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        given, written = Path(folder, "asked.jsonl"), Path(folder, "answers.jsonl")
        records = ({"id": str(at), "prompt": text, "image": str(image)} for at, (text, image) in enumerate(asked))
        given.write_text("\n".join(map(json.dumps, records)))
        run([*COMMAND, "predict", model, "--input", given, "--format", "pairs", "--output", written])
        lines = sorted(map(json.loads, written.read_text().splitlines()), key=lambda line: int(line["id"]))
    return [line["prediction"] for line in lines]


def main(models: list[str]) -> None:
    examples = sorted(WORKLOADS["vqa-rad"].examples(), key=lambda one: str(one[2]))
    asked = [(text, image) for text, _, image in examples[:CLIENTS] if image]
    expected = predicted(models[0], asked)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)

    def ask(question: tuple[str, Path]) -> str | None:
        url = f"data:image/jpeg;base64,{base64.b64encode(question[1].read_bytes()).decode()}"
        reply = client.chat.completions.create(
            model=Path(models[0]).stem,
            messages=[
                {
                    "role": "user",
                    "content": [
                        {"type": "image_url", "image_url": {"url": url}},
                        {"type": "text", "text": question[0]},
                    ],
                }
            ],
        )
        return reply.choices[0].message.content

    with subprocess.Popen([*COMMAND, "serve", *models, f"--port={port}"], stdout=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stdout or ():
                print(line, end="", file=sys.stderr)
                if line.startswith("Serving at"):
                    break
            with ThreadPoolExecutor(CLIENTS) as pool:
                same = sum(ours == theirs for ours, theirs in zip(pool.map(ask, asked), expected, strict=True))
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()
    counts = {"images": len({image for _, image in asked}), "distinct_answers": len(set(expected))}
    report("serving", {"as_predict": same, **counts, "exit_status": server.returncode})


if __name__ == "__main__":
    main(sys.argv[1:])
