"""A pair's rejected answer, which its sample stores as branches off the chosen answer's tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raytune_vlm.data.batches import Sample
from raytune_vlm.lm.branches import BRANCH, branches_of

# `images` is null where they are the chosen side's.
REJECTED = pa.struct(
    {"rows": pa.list_(BRANCH), "images": pa.list_(pa.string()), "grids": pa.list_(pa.list_(pa.int32()))}
)


def rejected_of(chat: Sample) -> list[Sample]:
    """The row of the rejected side's last answer, and then its branches. Nothing, for a sample that is no pair."""
    if not (side := chat.row.get("rejected")):
        return []
    images = chat.row["images"] if side["images"] is None else side["images"]
    own = {"branches": side["rows"], "images": images, "grids": side["grids"]}
    return branches_of(replace(chat, row={**chat.row, **own}))


def judged(reference: dict[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """A sample's reference with its feedback. A bad answer is no target."""
    if row.get("desirable") is False:
        rest = {key: value for key, value in reference.items() if key != "also_right"}
        return rest | {"target": None, "desirable": False, "rejected": reference["target"]}
    feedback = {"rejected": row.get("rejected_answer"), "desirable": row.get("desirable")}
    return reference | {key: value for key, value in feedback.items() if value is not None}
