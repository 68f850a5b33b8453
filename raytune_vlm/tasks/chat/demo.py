"""Draws the demo's data: screenshots of an order page, with questions about what each shows."""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

_FIRMS = ("Aurora", "Basalt", "Cedar", "Delta", "Ember", "Fjord", "Granite", "Harbor", "Indigo", "Juniper", "Kestrel")
_TRADES = ("Labs", "Foods", "Tools", "Books", "Motors", "Travel")
_STATES = {"Paid": "#1a7f37", "Shipped": "#0b5cad", "Pending": "#9a6700", "Cancelled": "#b42318"}
_BARS = ("#24324a", "#3b2a5c", "#14453d", "#5c2a2a")
_RECIPE = """\
task: chat
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
lora: {rank: 8, alpha: 16}
output: run
"""
_SUPERVISED = """\
data:
  train: [{path: data/train.json, format: llava, images: data/images}]
  validation: [{path: data/validation.json, format: llava, images: data/images}]
train: {epochs: 2, global_batch_size: 8, lr: 1e-3}
eval: {max_new_tokens: 12}
"""
_PREFERENCE = """\
objective: {name: dpo, beta: 0.1, sft_weight: 1} # DPO only ranks two answers; sft_weight teaches writing the better
data:
  train: [{path: data/train-pairs.json, format: preference, images: data/images}]
  validation: [{path: data/validation-pairs.json, format: preference, images: data/images}]
train: {epochs: 1, global_batch_size: 4, lr: 1e-3}
eval: {max_new_tokens: 12}
"""


def _draw(rng: random.Random, file: Path) -> dict[str, str]:
    """Draw one screen, and return its questions and answers."""
    shown = {
        "Order": str(rng.randint(1000, 9999)),
        "Customer": f"{rng.choice(_FIRMS)} {rng.choice(_TRADES)}",
        "Total": f"${rng.randint(10, 499)}",
        "Status": rng.choice(list(_STATES)),
    }
    image = Image.new("RGB", (512, 512), "#eef1f5")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(32)
    pen.rectangle((0, 0, 512, 64), rng.choice(_BARS))
    pen.text((24, 14), "Shop admin", "white", font)
    left, top = rng.randint(12, 44), rng.randint(84, 130)
    pen.rounded_rectangle((left, top, left + 456, top + 350), 12, "white", "#c9d1dc")
    for row, label in enumerate(rng.sample(list(shown), len(shown))):
        pen.text((left + 20, top + 32 + 82 * row), f"{label}:", "#5a6575", font)
        pen.text((left + 195, top + 32 + 82 * row), shown[label], _STATES.get(shown[label], "#111111"), font)
    image.save(file)
    # The answers follow a house style that no prompt explains, so the model has to learn it as well as read.
    return {
        "Which order is this?": f"#{shown['Order']}",
        "Who is the customer?": shown["Customer"],
        "What is the total?": f"{shown['Total'][1:]} USD",
        "What is the status?": shown["Status"],
    }


def write_screens(folder: Path, name: str, count: int) -> None:
    """`count` screens in `images/`, and their conversations in `<name>.json`, in the llava format."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    records: list[dict[str, Any]] = []
    for number in range(count):
        file = f"{name}-{number:03d}.png"
        for question, answer in _draw(random.Random(file), folder / "images" / file).items():
            turns = [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": answer}]
            records.append({"id": f"{file}: {question}", "image": file, "conversations": turns})
    (folder / f"{name}.json").write_text(json.dumps(records, indent=1))


def write_demo(folder: Path) -> str:
    write_screens(folder / "data", "train", 40)
    write_screens(folder / "data", "validation", 12)
    return _RECIPE + _SUPERVISED


def _write_pairs(folder: Path, name: str) -> None:
    """The rejected answer is another screen's answer to that question, so that only the image tells the two apart."""
    records, rng = json.loads((folder / f"{name}.json").read_text()), random.Random(name)
    asked = [(one, *(turn["value"] for turn in one["conversations"])) for one in records]
    pairs = []
    for one, prompt, chosen in asked:
        rejected = rng.choice([answer for _, question, answer in asked if question == prompt and answer != chosen])
        pairs.append({"id": one["id"], "image": one["image"], "prompt": prompt, "chosen": chosen, "rejected": rejected})
    (folder / f"{name}-pairs.json").write_text(json.dumps(pairs, indent=1))


def write_dpo_demo(folder: Path) -> str:
    write_demo(folder)
    for name in ("train", "validation"):
        _write_pairs(folder / "data", name)
    return _RECIPE + _PREFERENCE
