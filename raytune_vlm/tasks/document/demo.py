"""Draws the demo's data: receipts, their OCR as Tesseract would write it, and questions about each."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_WIDTH, _HEIGHT, _MARGIN, _LINE = 400, 480, 28, 44
_OWNERS = ("Alder", "Birch", "Corner", "Dune", "Elm", "Ferry", "Garden", "Hill", "Island", "Lake", "Market", "North")
_SHOPS = ("Bakery", "Cafe", "Deli", "Grocer", "Kiosk", "Pantry")
_GOODS = ("Apples", "Bread", "Butter", "Cheese", "Coffee", "Eggs", "Honey", "Juice", "Milk", "Rice", "Soup", "Tea")
_HEADER = "level page_num block_num par_num line_num word_num left top width height conf text"
_RECIPE = """\
task: document
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
lora: {rank: 8, alpha: 16}
data: # the OCR of receipts/a.png is receipts/a.tsv
  train: [{path: data/train.json, format: docvqa}]
  validation: [{path: data/validation.json, format: docvqa}]
train: {epochs: 2, global_batch_size: 6, lr: 1e-3}
eval: {max_new_tokens: 14}
output: run
"""


def _contents(rng: random.Random) -> tuple[list[tuple[str, str]], dict[str, str]]:
    """A receipt's lines, each a left and a right part; and its questions with their answers."""
    shop = f"{rng.choice(_OWNERS)} {rng.choice(_SHOPS)}"
    day, month, year = rng.randint(13, 28), rng.randint(1, 12), rng.randint(2019, 2025)
    cents = {name: 10 * rng.randint(8, 60) for name in rng.sample(_GOODS, rng.randint(2, 4))}
    total = sum(cents.values())
    cents |= {"Total": total, "Cash": total // 500 * 500 + 500}
    lines = [(shop.upper(), ""), ("Date", f"{day}/{month:02d}/{year}")]
    lines += [(name, f"{amount / 100:.2f}") for name, amount in cents.items()]
    # The answers follow a house style that no prompt explains, so the model has to learn it as well as read.
    return lines, {
        "Which shop is this from?": shop,
        "What is the date?": f"{year}-{month:02d}-{day}",
        "What is the total?": f"EUR {total / 100:.2f}",
    }


def _draw(lines: list[tuple[str, str]], rng: random.Random, file: Path) -> None:
    """The receipt, and beside it the TSV file of its words."""
    image = Image.new("RGB", (_WIDTH, _HEIGHT), rng.choice(["#ffffff", "#fbf7ee", "#f1f1ee"]))
    pen, font, first = ImageDraw.Draw(image), ImageFont.load_default(28), rng.randint(24, 90)
    rows: list[list[object]] = [[*_HEADER.split()], [1, 1, 0, 0, 0, 0, 0, 0, _WIDTH, _HEIGHT, -1, ""]]
    for line, (label, value) in enumerate(lines):
        words, y = label.split(), first + _LINE * line
        starts = [_MARGIN + font.getlength("".join(f"{word} " for word in words[:at])) for at in range(len(words))]
        placed = [*zip(words, starts, strict=True), *[(value, _WIDTH - _MARGIN - font.getlength(value))] * bool(value)]
        for number, (word, x) in enumerate(placed, 1):
            pen.text((x, y), word, "#222222", font)
            left, top, right, bottom = map(round, pen.textbbox((x, y), word, font))
            rows.append([5, 1, 1, 1, line + 1, number, left, top, right - left, bottom - top, 100, word])
        if line == 1 or line == len(lines) - 3:
            pen.line((_MARGIN, y + _LINE - 5, _WIDTH - _MARGIN, y + _LINE - 5), "#999999")
    image.save(file)
    file.with_suffix(".tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))


def write_receipts(folder: Path, name: str, count: int) -> None:
    """`count` receipts in `receipts/`, and their questions in `<name>.json`, in the docvqa format."""
    (folder / "receipts").mkdir(parents=True, exist_ok=True)
    records = []
    for number in range(count):
        rng = random.Random(file := f"receipts/{name}-{number:03d}.png")
        lines, answers = _contents(rng)
        _draw(lines, rng, folder / file)
        records += [
            {"id": f"{name}-{number:03d}-{at}", "image": file, "question": question, "answers": [answer]}
            for at, (question, answer) in enumerate(answers.items(), 1)
        ]
    (folder / f"{name}.json").write_text(json.dumps(records, indent=1))


def write_demo(folder: Path) -> str:
    write_receipts(folder / "data", "train", 36)
    write_receipts(folder / "data", "validation", 12)
    return _RECIPE
