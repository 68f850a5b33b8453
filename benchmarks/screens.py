"""Draws screens whose buttons are laid out at random, with their boxes, in the `showui` format."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIDE, BUTTONS = 512, 6
LABELS = ["Save", "Open", "Delete", "Search", "Share", "Print", "Help", "Cancel", "Upload", "Login", "Next", "Edit"]
_COLOURS = ["#1a7f37", "#0b5cad", "#9a6700", "#b42318", "#6639ba", "#24324a"]
_PAPERS = ["#eef1f5", "#fbf7ee", "#ffffff", "#eaf4ee"]


def _layout(rng: random.Random) -> list[tuple[int, int, int, int]]:
    while True:
        boxes: list[tuple[int, int, int, int]] = []
        for _ in range(200):
            width, height = rng.randint(130, 180), rng.randint(56, 84)
            left, top = rng.randint(4, SIDE - width - 4), rng.randint(4, SIDE - height - 4)
            if all(left > r + 8 or left + width < x - 8 or top > b + 8 or top + height < y - 8 for x, y, r, b in boxes):
                boxes.append((left, top, left + width, top + height))
            if len(boxes) == BUTTONS:
                return boxes


def write_screens(folder: Path, name: str, count: int) -> Path:
    """A screen depends only on its file's name, so no layout is in two sets. Returns the metadata file."""
    for part in ("images", "metadata"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    records, font = [], ImageFont.load_default(32)
    for number in range(count):
        rng = random.Random(file := f"{name}-{number}.png")
        image = Image.new("RGB", (SIDE, SIDE), rng.choice(_PAPERS))
        pen, elements = ImageDraw.Draw(image), []
        for label, box in zip(rng.sample(LABELS, BUTTONS), _layout(rng), strict=True):
            pen.rounded_rectangle(box, 10, rng.choice(_COLOURS))
            pen.text(((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), label, "white", font, anchor="mm")
            elements.append({"instruction": label, "bbox": [edge / SIDE for edge in box]})
        image.save(folder / "images" / file)
        records.append({"id": file, "img_url": file, "element": elements})
    (metadata := folder / "metadata" / f"{name}.json").write_text(json.dumps(records))
    return metadata
