"""The folder that `collect` writes: screenshots, records in ShowUI's layouts, a recipe and a summary."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.tasks.episodes import Line
from raytune_vlm.tasks.gui.live.browser import Control
from raytune_vlm.yaml_text import dump_yaml

VERSION = 1
LONGEST_NAME = 80
_SPLITS = ("train", "validation", "test")
_FORMATS = {"elements": "showui", "phrases": "showui", "steps": "miniwob"}
_MODEL = {"name": "HuggingFaceTB/SmolVLM-256M-Instruct", "processor": {"do_image_splitting": False}}


def split_of(name: str, hold_out: float) -> str:
    """By the name alone, so that a page stays on its side when more are collected."""
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return "validation" if int.from_bytes(digest[:4], "big") < hold_out * 2**32 else "train"


def save_image(folder: str, screenshot: bytes) -> str:
    name = f"{hashlib.sha256(screenshot).hexdigest()[:24]}.png"
    storage.write(storage.join(folder, "images", name), screenshot)
    return name


def rounded(box: Sequence[float]) -> list[float]:
    return [round(edge, 4) for edge in box]


def elements_of(controls: Sequence[Control], faults: Sequence[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """The controls that their names identify, and a reason for each other one."""
    names, elements, reasons = Counter(one.name.casefold() for one in controls), [], list(faults)
    for one in controls:
        if not any(letter.isalnum() for letter in one.name):
            reasons.append("without a name")
        elif len(one.name) > LONGEST_NAME:
            reasons.append(f"with a name of over {LONGEST_NAME} characters")
        elif names[one.name.casefold()] > 1:
            reasons.append("with the name of another on their screen")
        else:
            elements.append({"instruction": one.name, "bbox": rounded(one.box)})
    return elements, [f"element(s) {reason}" for reason in reasons]


def _counts(kind: str, record: dict[str, Any]) -> dict[str, int]:
    if kind == "steps":
        return {"episodes": int(not record["step_history"]), "steps": 1}
    return {"screenshots": int(kind == "elements"), kind: len(record["element"])}


def write(folder: str, lines: Sequence[Line], options: dict[str, Any], gui: dict[str, Any]) -> dict[str, Any]:
    """A line has its `site`, `page` and `split`; `elements` and `steps` records; `left_out`; and any `reject`."""
    files: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    left_out, seen = Counter(reason for line in lines for reason in line["left_out"]), set()
    for line in lines:
        origin = {"site": line["site"], "page": line["page"]}
        for record in line["elements"]:
            if record["img_url"] in seen:  # or one screenshot could be on both sides of a split
                left_out["screenshot(s) equal to an earlier one"] += 1
            else:
                seen.add(record["img_url"])
                files["elements", line["split"]].append(kept := origin | record)
                if phrases := kept.pop("phrases", None):
                    files["phrases", line["split"]].append(kept | {"element": phrases})
        for record in line["steps"]:
            files["steps", line["split"]].append(origin | record)
    rejects = [{"site": one["site"], "page": one["page"], "reason": one["reject"]} for one in lines if one["reject"]]
    if not files:
        first = "".join(f"; {one['site']}/{one['page']}: {one['reason']}" for one in rejects[:3])
        raise UserError(f"nothing was collected{first}")
    data: dict[str, list[dict[str, str]]] = defaultdict(list)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, split in ((kind, split) for split in _SPLITS for kind in _FORMATS if (kind, split) in files):
        storage.write_lines(storage.join(folder, path := f"metadata/{kind}-{split}.jsonl"), files[kind, split])
        data[split].append({"path": path, "format": _FORMATS[kind]})
        for record in files[kind, split]:
            counts[split].update(_counts(kind, record))
    storage.write_lines(storage.join(folder, "rejects.jsonl"), rejects)
    scoring = {"max_new_tokens": 48 if any(kind == "steps" for kind, _ in files) else 16}
    recipe = {"task": "gui", "model": _MODEL, "data": dict(data), "gui": gui, "eval": scoring}
    storage.write(storage.join(folder, "recipe.yaml"), dump_yaml(recipe).encode())
    failed, tried = Counter(one["site"] for one in rejects), Counter(line["site"] for line in lines)
    summary = {
        "version": VERSION,
        "options": options,
        "counts": {split: dict(own) for split, own in counts.items()},
        "left_out": dict(left_out.most_common()),
        "warnings": [
            f"{site}: {n} of {tried[site]} gave nothing; rejects.jsonl says why." for site, n in failed.items()
        ],
    }
    storage.write_json(storage.join(folder, "collection.json"), summary)
    return summary
