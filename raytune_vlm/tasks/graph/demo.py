"""The demo's data: small coloured graphs, labelled by whether two red nodes are neighbours."""

import json
import random
from pathlib import Path
from typing import Any

_SIZES = {"train": 2000, "validation": 200}
_RECIPE = """\
# Do two red nodes touch? Every graph has three, so only the edges can tell.
task: graph
model: # a tiny transformer that starts at random
  hidden_size: 64
  heads: 4
  intermediate_size: 128
  aggregation: sum
  initializer_range: 0.1
  pooling: mean
graph:
  labels: reds
  node_attributes: colour
  indices: ordered
  scope: 16
data:
  train: [{path: data/train.jsonl, format: node_link}]
  validation: [{path: data/validation.jsonl, format: node_link}]
train: {epochs: 4, global_batch_size: 32, lr: 3e-3, schedule: cosine, warmup_ratio: 0.1}
output: run
"""


def _graph(rng: random.Random, touching: bool) -> dict[str, Any]:
    """A random tree with up to two more edges. Its colours are dealt until they give the label."""
    while True:
        count = rng.randint(7, 11)
        edges = {(rng.randrange(node), node) for node in range(1, count)}
        edges |= {(min(pair), max(pair)) for pair in (rng.sample(range(count), 2) for _ in range(rng.randint(0, 2)))}
        for _ in range(20):
            reds = set(rng.sample(range(count), 3))
            if any(reds.issuperset(edge) for edge in edges) == touching:
                colours = ["red" if node in reds else rng.choice(["blue", "green"]) for node in range(count)]
                return {
                    "reds": "touch" if touching else "apart",
                    "nodes": [{"id": node, "colour": colour} for node, colour in enumerate(colours)],
                    "edges": [{"source": source, "target": target} for source, target in sorted(edges)],
                }


def write_demo(folder: Path) -> str:
    rng = random.Random(0)
    for split, size in _SIZES.items():
        records = ({"id": f"{split}-{at}", **_graph(rng, at % 2 == 0)} for at in range(size))
        (folder / "data" / f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return _RECIPE
