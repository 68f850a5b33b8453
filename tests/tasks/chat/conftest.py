import json

import pytest

from raytune_vlm.data.shards import read_rows
from raytune_vlm.lm.branches import branches_of
from raytune_vlm.tasks.protocol import Sample
from tests import harness, tiny
from tests.harness import ready_for


@pytest.fixture
def read(recipe_for, tmp_path):
    """Reads a file, and returns each sample as text with its labels in «», and the rejects."""
    tiny.picture(tmp_path / "a.png", 1, (56, 56))
    tiny.picture(tmp_path / "b.png", 2, (56, 112))

    def run(content, form, *overrides, name="data.json", kind="qwen2vl", **source):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        recipe = recipe_for(kind)
        place = {} if "dataset" in source else {"path": str(tmp_path / name)}
        recipe["data"] = {
            "train": [{**place, "format": form, **source}],
            "cache": str(tmp_path / ".cache"),
        }
        events = []
        run.ready = ready = ready_for(recipe, *overrides, sink=events.append)
        run.said = harness.said(events)
        run.rows = [row for shard in ready.sets["train"][0].shards for row in read_rows(shard.uri).to_pylist()]
        branches = (one.row for row in run.rows for one in branches_of(Sample(row, (), None)))
        run.branches = [show(ready.task.tokeniser.tokenizer, row) for row in branches]
        return [show(ready.task.tokeniser.tokenizer, row) for row in run.rows], [
            (r["record"], r["reason"]) for r in ready.rejects
        ]

    return run


def show(tokenizer, row):
    text, inside = "", False
    for token, labelled in zip(row["tokens"], row["labelled"], strict=True):
        text += ("«" if labelled else "»") * (labelled != inside) + (
            tokenizer.decode(token) if token >= 0 else str(-token)
        )
        inside = labelled
    return text.replace("<|vision_start|>", "[").replace("<|vision_end|>", "]") + "»" * inside
