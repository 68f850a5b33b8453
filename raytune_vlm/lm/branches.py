"""Earlier answers that the template words otherwise once they are history.

A sample stores them as branches off its last answer's tokens. Collating makes a row of each, in the sample's group, so
that a pack computes their common beginning once; to the plan, the split and the scores it stays one sample.
"""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from raytune_vlm.data.batches import Batch, Sample

BRANCH = pa.struct(
    {
        "reused": pa.int32(),  # how many of the sample's tokens come before the branch's own
        "tokens": pa.list_(pa.int32()),
        "labelled": pa.list_(pa.bool_()),
        "prompt_length": pa.int32(),
        "weights": pa.list_(pa.float32()),
        "media": pa.int32(),  # how many of the sample's images and clips it shows
    }
)


def branches_of(sample: Sample) -> list[Sample]:
    row = sample.row
    rows = (
        {
            "tokens": row["tokens"][: branch["reused"]] + branch["tokens"],
            "labelled": [False] * branch["reused"] + branch["labelled"],
            **{name: branch[name] for name in ("prompt_length", "weights")},
            **{name: row[name][: branch["media"]] for name in ("images", "grids")},
            **{name: row[name] for name in ("group", "kept") if name in row},
        }
        for branch in row.get("branches") or ()
    )
    return [replace(sample, row=one) for one in rows]


def with_answer(chat: Sample, answer: Sequence[int]) -> Sample:
    """The prompt of the chat's last answer, and then these tokens, which alone are labelled."""
    prompt, shown = chat.row["tokens"][: chat.row["prompt_length"]], ("images", "grids", "group", "kept")
    row = {"tokens": [*prompt, *answer], "labelled": [False] * len(prompt) + [True] * len(answer)}
    return replace(chat, row=row | {name: chat.row[name] for name in ("prompt_length", *shown) if name in chat.row})


def with_branches(samples: Sequence[Sample]) -> list[Sample]:
    """The samples, and after them all their branches."""
    return [*samples, *(branch for sample in samples for branch in branches_of(sample))]


def answering_for(count: int, batches: list[Batch]) -> list[Batch]:
    """Of batches of `count` samples and their branches. A branch adds to the loss, but is no member to be scored."""
    for batch in (batch for batch in batches if max(batch.members) >= count):
        batch.info["scored"] = [at for at, member in enumerate(batch.members) if member < count]
        batch.members = [member for member in batch.members if member < count]
    return batches
