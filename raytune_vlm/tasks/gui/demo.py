"""Draws screens of labelled buttons, with their boxes, in the `showui` format: for the demo and for benchmarks."""

import functools
import itertools
import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

SIDE, BUTTONS = 512, 6
LABELS = ["Save", "Open", "Delete", "Search", "Share", "Print", "Help", "Cancel", "Upload", "Login", "Next", "Edit"]
_COLOURS = ["#1a7f37", "#0b5cad", "#9a6700", "#b42318", "#6639ba", "#24324a"]
_PAPERS = ["#eef1f5", "#fbf7ee", "#ffffff", "#eaf4ee"]
_RECIPE = """\
task: gui
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
lora: {rank: 16, alpha: 32}
data:
  train: [{path: data/metadata/train.json, format: showui}]
  validation: [{path: data/metadata/validation.json, format: showui}]
gui:
  image_position: first
  prompts: {locate: ["Give [x, y] of this button:"], point: ""}
output: run
"""
_SUPERVISED = """\
train: {epochs: 1, global_batch_size: 4, lr: 7e-4}
eval: {max_new_tokens: 14, every: 1000} # only before and after
"""
_REINFORCED = """\
train:
  global_batch_size: 4
  schedule: constant
  phases:
    - {max_steps: 22, lr: 7e-4} # enough to write a point, and to hit now and then
    - max_steps: 24
      lr: 2e-4
      objective: {name: grpo, rewards: [click], rollouts: 8, max_new_tokens: 14}
eval: {max_new_tokens: 14} # scored before, and after each phase
"""

Box = tuple[int, int, int, int]


class Button(NamedTuple):
    label: str
    box: Box
    colour: str


Arrangement = Callable[[random.Random], list[Button]]


def _layout(rng: random.Random) -> list[Box]:
    while True:
        boxes: list[Box] = []
        for _ in range(200):
            width, height = rng.randint(130, 180), rng.randint(56, 84)
            left, top = rng.randint(4, SIDE - width - 4), rng.randint(4, SIDE - height - 4)
            if all(left > r + 8 or left + width < x - 8 or top > b + 8 or top + height < y - 8 for x, y, r, b in boxes):
                boxes.append((left, top, left + width, top + height))
            if len(boxes) == BUTTONS:
                return boxes


def scattered(rng: random.Random) -> list[Button]:
    """Six buttons, anywhere and of any colour."""
    labels, boxes = rng.sample(LABELS, BUTTONS), _layout(rng)
    return [Button(label, box, rng.choice(_COLOURS)) for label, box in zip(labels, boxes, strict=True)]


def quartered(orders: Sequence[Sequence[int]], rng: random.Random) -> list[Button]:
    """A button in the middle of each quarter, in one of these orders. A label always has the same colour."""
    buttons, middles = [], (SIDE // 4, 3 * SIDE // 4)
    for at, (x, y) in zip(rng.choice(orders), itertools.product(middles, repeat=2), strict=True):
        across, down = rng.randint(90, 116), rng.randint(44, 84)
        buttons.append(Button(LABELS[at], (x - across, y - down, x + across, y + down), _COLOURS[at]))
    return buttons


def write_screens(folder: Path, name: str, count: int, buttons: Arrangement = scattered, type_size: int = 32) -> Path:
    """A screen depends only on its file's name, so the sets are drawn apart. Returns the metadata file."""
    for part in ("images", "metadata"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    records, font = [], ImageFont.load_default(type_size)
    for number in range(count):
        rng = random.Random(file := f"{name}-{number}.png")
        image = Image.new("RGB", (SIDE, SIDE), rng.choice(_PAPERS))
        pen, elements = ImageDraw.Draw(image), []
        for label, box, colour in buttons(rng):
            pen.rounded_rectangle(box, 10, colour)
            pen.text(((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), label, "white", font, anchor="mm")
            elements.append({"instruction": label, "bbox": [edge / SIDE for edge in box]})
        image.save(folder / "images" / file)
        records.append({"id": file, "img_url": file, "element": elements})
    (metadata := folder / "metadata" / f"{name}.json").write_text(json.dumps(records))
    return metadata


def write_quarters(folder: Path) -> list[tuple[int, ...]]:
    """The demos' screens. No order of buttons is in both sets; returns the orders that are in neither."""
    orders, used = list(itertools.permutations(range(len(_COLOURS)), 4)), set()
    random.Random(0).shuffle(orders)
    for name, count, own in (("train", 68, orders[60:]), ("validation", 12, orders[:60])):
        file = write_screens(folder, name, count, functools.partial(quartered, own), type_size=44)
        for screen in json.loads(file.read_text()):
            used.add(tuple(LABELS.index(one["instruction"]) for one in screen["element"]))
    return [order for order in orders if order not in used]


def write_demo(folder: Path) -> str:
    write_quarters(folder / "data")
    return _RECIPE + _SUPERVISED


def write_grpo_demo(folder: Path) -> str:
    write_quarters(folder / "data")
    return _RECIPE + _REINFORCED
