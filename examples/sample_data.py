"""Writes the small, made-up data set of a guide in docs/guides into data/NAME: python examples/sample_data.py NAME."""

import argparse
import csv
import functools
import itertools
import json
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from raytune_vlm import storage
from raytune_vlm.tasks.chat import demo as chat
from raytune_vlm.tasks.document import demo as document
from raytune_vlm.tasks.gui import demo as gui


def write_csv(file: Path, header: str, rows: Iterable[Sequence[Any]]) -> None:
    with file.open("w", newline="") as out:
        csv.writer(out, lineterminator="\n").writerows([header.split(), *rows])


def taken(file: Path) -> list[dict[str, Any]]:
    """The records of a demo's file, which is then removed."""
    records = json.loads(file.read_text())
    file.unlink()
    return records


def orders(folder: Path) -> None:
    chat.write_screens(folder, "order", 30)
    turns = ((one["image"], *(turn["value"] for turn in one["conversations"])) for one in taken(folder / "order.json"))
    rows = ((f"images/{image}", question.removeprefix("<image>\n"), answer) for image, question, answer in turns)
    write_csv(folder / "questions.csv", "image question answer", rows)
    chat.write_screens(folder / "new", "new", 3)
    taken(folder / "new/new.json")


def receipts(folder: Path) -> None:
    document.write_receipts(folder, "receipt", 30)
    questions = json.loads((folder / "receipt.json").read_text())
    (folder / "receipt.json").rename(folder / "questions.json")
    records = (
        {"image": image, "answer": dict(zip(("shop", "date", "total"), (q["answers"][0] for q in own), strict=True))}
        for image, own in itertools.groupby(questions, lambda one: one["image"])
    )
    storage.write_lines(str(folder / "labels.jsonl"), records)
    document.write_receipts(folder / "new", "new", 3)
    taken(folder / "new/new.json")


def support(folder: Path) -> None:
    parameters = {"type": "object", "properties": {"order": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in ("track", "cancel")]
    asked = {
        "track": ("Where is order {}?", "Has {} been sent yet?", "I am waiting for order {}."),
        "cancel": ("Please cancel order {}.", "I no longer want {}.", "Call off order {}."),
    }
    results = {"track": ("shipped", "packed", "delayed"), "cancel": ("cancelled",)}
    rng, chats, pairs = random.Random(0), [], []
    for name in ("track", "cancel") * 20:
        order, status = rng.randint(1000, 9999), rng.choice(results[name])
        messages = [
            {"role": "user", "content": rng.choice(asked[name]).format(order)},
            {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {"order": order}}}]},
            {"role": "tool", "content": status},
            {"role": "assistant", "content": (answer := f"Order {order} is {status}.")},
        ]
        chats.append({"messages": messages, "tools": tools})
        pairs.append({"prompt": messages[:3], "tools": tools, "chosen": f"{answer} Anything else?", "rejected": answer})
    storage.write_lines(str(folder / "chats.jsonl"), chats)
    storage.write_lines(str(folder / "pairs.jsonl"), pairs[:20])
    (folder / "tools.json").write_text(json.dumps(tools))


def screens(folder: Path) -> None:
    buttons = functools.partial(gui.quartered, list(itertools.permutations(range(6), 4)))
    rows = (
        (f"images/{screen['img_url']}", one["instruction"], *(round(edge * gui.SIDE) for edge in one["bbox"]))
        for screen in taken(gui.write_screens(folder, "screen", 50, buttons, type_size=44))
        for one in screen["element"]
    )
    write_csv(folder / "clicks.csv", "image instruction x1 y1 x2 y2", rows)
    (folder / "metadata").rmdir()


def molecules(folder: Path) -> None:
    """The label is RDKit's estimate of logP."""
    from rdkit import Chem
    from rdkit.Chem.Crippen import MolLogP

    rings = ("c1ccc({})cc1", "C1CCC({})CC1", "c1ccc({})nc1", "C1CC({})OC1", "c1cc({})sc1", "C1CN({})CC1")
    ends = ("C", "O", "N", "Cl", "CC", "OC", "CCCC", "C(=O)O", "C(N)=O", "C(F)(F)F")
    made = itertools.product(("C", "CCC", "OC", "NC", "ClC", "FC"), rings, ends)
    random.Random(0).shuffle(smiles := [start + ring.format(end) for start, ring, end in made])
    rows = [(one, round(MolLogP(Chem.MolFromSmiles(one)), 2)) for one in smiles]
    write_csv(folder / "measured.csv", "smiles logp", rows[5:])
    write_csv(folder / "new.csv", "smiles", (row[:1] for row in rows[:5]))


if __name__ == "__main__":
    writers = {write.__name__: write for write in (orders, receipts, support, screens, molecules)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=writers)
    (folder := Path("data", parser.parse_args().name)).mkdir(parents=True, exist_ok=True)
    writers[folder.name](folder)
    print(f"Wrote {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
