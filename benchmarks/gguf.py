"""Tunes a real model, exports it, converts it with llama.cpp, and compares the GGUF's answers with ours.

`text` compares token ids, on SmolLM2-135M and Alpaca. `image` compares scores, on SmolVLM-256M and VQA-RAD.
"""

import argparse
import base64
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import raytune_vlm
from benchmarks.measure import report
from benchmarks.workloads import WORKLOADS
from raytune_vlm.inference import Prompt, SamplingParams
from raytune_vlm.tasks import text_scores

Ask = Callable[[str, dict[str, Any]], Any]
NEW_TOKENS = 32


def exported(folder: Path, recipe: dict[str, Any], records: list[Any]) -> Path:
    """A merged export in fp32 of the recipe, tuned on these records. One that is there already is kept."""
    if not (merged := folder / "merged").exists():
        from tests import harness

        harness.join_group(folder)
        (folder / "train.json").write_text(json.dumps(records))
        run = harness.fit(recipe | {"output": f"{folder}/run"}, f"data.train.0.path={folder}/train.json")
        raytune_vlm.export(run.folder, merged, merge=True, dtype="fp32")
    return merged


def converted(source: Path, merged: Path, name: str, *flags: str) -> Path:
    if not (file := merged.parent / name).exists():
        command = [sys.executable, source / "convert_hf_to_gguf.py", merged, "--outfile", file, *flags]
        subprocess.run(list(map(str, command)), check=True)
    return file


@contextmanager
def served(server: str, *flags: Any) -> Iterator[Ask]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(route: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)

    command = [server, "--host", "127.0.0.1", "--port", port, "--jinja", "-c", 4096, "-np", 1, "-t", 1, *flags]
    command += ["--device", "none", "--no-mmproj-offload"]  # on the CPU, as ours is
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    ask("tokenize", {"content": ""})
                    break
                time.sleep(0.2)
            yield ask
        finally:
            process.kill()


def text(folder: Path, source: Path, server: str) -> None:
    workload = WORKLOADS["alpaca"]
    records = [one for one in json.loads(workload.file.read_text()) if len(one["output"]) < 500]
    merged = exported(folder, workload.recipe(folder / "cache", epochs=1), records[:48])
    prompts = ["\n\n".join(filter(None, [one["instruction"], one["input"]])) for one in records[48:68]]
    predictions = raytune_vlm.load_predictor(merged).predict(
        list(map(Prompt, prompts)), SamplingParams(max_new_tokens=NEW_TOKENS)
    )
    ours = [one.completions[0] for one in predictions]
    ended = sum(one.finish_reason == "stop" for one in ours)
    report("ours", {"prompts": len(ours), "tokens": sum(one.completion_tokens for one in ours), "ended": ended})
    for kind, flags in (("f32", ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]), ("f16", []), ("q8_0", [])):
        with served(server, "-m", converted(source, merged, f"{kind}.gguf", "--outtype", kind), *flags) as ask:
            theirs = []
            for prompt in prompts:
                body = ask("apply-template", {"messages": [{"role": "user", "content": prompt}]})
                theirs.append(
                    ask("completion", body | {"temperature": 0, "n_predict": NEW_TOKENS, "return_tokens": True})
                )
        pairs = list(zip(ours, theirs, strict=True))
        same_length = sum(one.prompt_tokens == other["tokens_evaluated"] for one, other in pairs)
        same_ids = sum(list(one.token_ids) == other["tokens"] for one, other in pairs)
        report(kind, {"same_prompt_length": same_length, "same_token_ids": same_ids})


def answers(ask: Ask, prompts: list[Prompt]) -> Iterator[tuple[str, int]]:
    for prompt in prompts:
        url = "data:image/jpeg;base64," + base64.b64encode(Path(prompt.images[0]).read_bytes()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt.text}]
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 12}
        reply = ask("v1/chat/completions", body)
        yield reply["choices"][0]["message"]["content"].strip(), reply["usage"]["prompt_tokens"]


def image(folder: Path, source: Path, server: str) -> None:
    workload = WORKLOADS["vqa-rad"]
    records = json.loads(workload.file.read_text())
    names = list(dict.fromkeys(one["image_name"] for one in records))
    trained = [one for one in records if one["image_name"] in names[:24]]
    merged = exported(folder, workload.recipe(folder / "cache", epochs=1), trained)
    held = sorted((image, q, answer) for q, answer, image in workload.examples() if image and image.name in names[-4:])
    prompts = [Prompt(question, [image]) for image, question, _ in held]
    ours = [one.completions[0] for one in raytune_vlm.load_predictor(merged).predict(prompts)]

    def score(name: str, given: list[tuple[str, int]]) -> None:
        lines = [{"prediction": one, "target": target} for (one, _), (*_, target) in zip(given, held, strict=True)]
        same = sum(one == mine.text for (one, _), mine in zip(given, ours, strict=True))
        figures = {"questions": len(held), "same_as_ours": same, "first_prompt_tokens": given[0][1]}
        report(name, figures | text_scores.score(lines))

    score("ours", [(one.text, one.prompt_tokens) for one in ours])
    model = converted(source, merged, "f32.gguf", "--outtype", "f32")
    tower = converted(source, merged, "mmproj-f32.gguf", "--outtype", "f32", "--mmproj")
    setter = [sys.executable, source / "gguf-py/gguf/scripts/gguf_set_metadata.py", "--force", tower]
    subprocess.run([*map(str, setter), "clip.vision.preproc_image_size", "0"], check=True)  # one tile, as in training
    with served(server, "-m", model, "--mmproj", tower, "-fa", "off", "--no-warmup") as ask:
        score("llama.cpp", list(answers(ask, prompts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["text", "image"])
    parser.add_argument("source", type=Path, help="llama.cpp's source, for its converter")
    parser.add_argument("folder", type=Path, help="where the export and the GGUFs are kept")
    parser.add_argument("--server", default="llama-server")
    arguments = parser.parse_args()
    (folder := arguments.folder.absolute() / arguments.kind).mkdir(parents=True, exist_ok=True)
    {"text": text, "image": image}[arguments.kind](folder, arguments.source, arguments.server)


if __name__ == "__main__":
    main()
