"""Takes a conversation's stored sample apart, so that each of its elements is scored."""

import json
from dataclasses import replace

from raytune_vlm.tasks.gui import compose
from raytune_vlm.tasks.gui.geometry import Frame
from raytune_vlm.tasks.gui.records import Element
from raytune_vlm.tasks.protocol import Sample


def has_several(example: str) -> bool:
    return len(json.loads(example).get("elements", ())) > 1


def apart(sample: Sample) -> list[Sample]:
    """As a source without `turns` gives them: each is asked alone, so no true answer to another is in view."""
    if not has_several(sample.row["example"]):
        return [sample]
    example, reference, samples = json.loads(sample.row["example"]), json.loads(sample.row["reference"]), []
    frame = Frame(reference["coordinates"], reference["span"])
    for at, stored in enumerate(example["elements"], 1):
        target = compose.exchange(element := Element(**stored), reference["task"], frame)[1]
        own = {"target": target, "query": element.instruction, "box": element.box}
        columns = {
            "id": f"{sample.row['id']}#{at}",
            "example": json.dumps(example | {"elements": [stored]}),
            "reference": json.dumps(reference | own | {"turn": at}),
        }
        samples.append(replace(sample, row={**sample.row, **columns}))
    return samples
