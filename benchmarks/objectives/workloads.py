"""The work that both sides do. Each reads the same file, in TRL's layout."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rapidfuzz import fuzz

from benchmarks.workloads import ALPHA, RANK, SHARED, SMOLLM, SMOLVLM, WORKLOADS

Record = dict[str, Any]
ROLLOUTS = 8
LR = 1e-6  # TRL's default, at which rollouts stay as long as in the steps that TRL is timed on


def likeness(completions: Sequence[Any], solution: Sequence[str], **_: Any) -> list[float]:
    """A reward that seldom ties, so that no group's backward pass is saved."""
    texts = [one[0]["content"] for one in completions]
    return [fuzz.ratio(text, wanted) / 100 - len(text) / 1e4 for text, wanted in zip(texts, solution, strict=True)]


def _turn(role: str, content: str) -> list[Record]:
    return [{"role": role, "content": content}]


def _chart_pairs(_: Path) -> Iterator[Record]:
    """The rejected answer is the nearest other one in the file."""
    charts = list({one[2]: one for one in WORKLOADS["chartqa"].examples()}.values())
    for at, (question, answer, image) in enumerate(charts):
        wrong = next(other for _, other, _ in charts[at:] + charts if other != answer)
        sides = {"chosen": _turn("assistant", answer), "rejected": _turn("assistant", wrong)}
        yield {"prompt": _turn("user", question), **sides, "images": [str(image)]}


def _screenshots(_: Path) -> Iterator[Record]:
    seen = set()
    for file in sorted(SHARED.glob("gui/screenagent/clicks/*/*.json")):
        step = json.loads(file.read_text())
        if (content := (image := file.parent / "images" / step["saved_image_name"]).read_bytes()) not in seen:
            seen.add(content)
            prompt = _turn("user", f"{step['current_task'].strip()}\nSay where to click, as [x, y].")
            place = next(one["mouse_position"] for one in step["actions"] if "mouse_position" in one)
            yield {"prompt": prompt, "solution": str([place["width"], place["height"]]), "images": [str(image)]}


def _text_pairs(file: Path) -> Iterator[Record]:
    roles = {"system": "system", "human": "user", "gpt": "assistant"}
    for one in json.loads(file.read_text()):
        prompt = [{"role": roles[turn["from"]], "content": turn["value"]} for turn in one["conversations"]]
        yield {"prompt": prompt, **{side: _turn("assistant", one[side]["value"]) for side in ("chosen", "rejected")}}


def _instructions(_: Path) -> Iterator[Record]:
    for question, answer, _image in WORKLOADS["alpaca"].examples():
        yield {"prompt": _turn("user", question), "solution": answer}


@dataclass(frozen=True)
class Workload:
    model: str
    source: Callable[[Path], Iterator[Record]]
    records: int
    epochs: int
    batch_size: int  # pairs or prompts
    peer_sizes: tuple[int, ...]  # of TRL's micro-batch, in pairs or rollouts; the fastest counts
    new_tokens: int = 0  # of a rollout, under GRPO

    def write(self, file: Path, pairs: Path, count: int | None = None) -> None:
        records = islice(self.source(pairs), count or self.records)
        file.write_text("".join(json.dumps(one) + "\n" for one in records))

    def recipe(self, file: Path, cache: Path) -> dict[str, Any]:
        grpo = {"name": "grpo", "rollouts": ROLLOUTS, "max_new_tokens": self.new_tokens}
        source = {"path": str(file), "format": "prompts" if self.new_tokens else "preference"}
        return {
            "model": {"name": self.model, "processor": {"do_image_splitting": False} if self.model == SMOLVLM else {}},
            "objective": grpo | {"rewards": [f"{__name__}:likeness"]} if self.new_tokens else "dpo",
            "lora": {"rank": RANK, "alpha": ALPHA},
            "data": {"train": [source], "cache": str(cache)},
            "train": {"epochs": self.epochs, "global_batch_size": self.batch_size, "lr": LR},
        }


WORK = {
    "dpo-images": Workload(SMOLVLM, _chart_pairs, 48, epochs=3, batch_size=8, peer_sizes=(1, 4)),
    "grpo-images": Workload(SMOLVLM, _screenshots, 48, epochs=1, batch_size=4, peer_sizes=(2, 8), new_tokens=32),
    "dpo-text": Workload(SMOLLM, _text_pairs, 24, epochs=1, batch_size=8, peer_sizes=(1, 2)),
    "grpo-text": Workload(SMOLLM, _instructions, 24, epochs=1, batch_size=4, peer_sizes=(4, 8), new_tokens=64),
}
