"""Words what `check` finds, for the terminal and the preview page."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from raytune_vlm.tasks.view import View


def sentences(summary: Mapping[str, Any]) -> list[str]:
    records, memory, cache = summary["records"], summary["memory"], summary["cache_bytes"]
    lines = [
        f"{summary['steps']:,} training steps over about {summary['tokens']:,} tokens; "
        f"{records['rejected']:,} record(s) rejected."
    ]
    if memory:
        parts = ", ".join(f"{name} {decimal(size)}" for name, size in memory["bytes"].items())
        lines += [
            f"{memory['trainable']:,} of {memory['parameters']:,} parameters train.",
            f"A worker needs about {decimal(sum(memory['bytes'].values()))} of {memory['device'].upper()} memory for "
            f"a micro-batch of {memory['micro_batch_tokens']:,} tokens: {parts}.",
        ]
    features = f", and about {decimal(cache['features'])} of image features" * bool(cache["features"])
    return [*lines, f"The cache takes {decimal(cache['shards'])} of shards{features}."]


def leaks(summary: Mapping[str, Any]) -> list[str]:
    return [
        f"{count:,} of {summary['records'][split]:,} {split} samples share an image, a graph or an opening prompt "
        "with training samples, so their scores may flatter the model."
        for split, count in summary["overlap"].items()
        if count
    ]


def sample_lines(view: View) -> list[str]:
    """A sample's text, with the middle of each long piece left out."""
    lines = ["The first sample, with what is trained between « and »:"]
    for title, pieces in view.passages.items():
        texts = (one.text if len(one.text) < 700 else f"{one.text[:300]} … {one.text[-300:]}" for one in pieces)
        forms = ({"trained": "«{}»", "image": "[{}]"}.get(one.kind, "{}") for one in pieces)
        lines.append(f"  {title}: " + "".join(map(str.format, forms, texts)).replace("\n", "\n    "))
    return lines
