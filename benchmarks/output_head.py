"""Our log-probabilities against PyTorch's `linear_cross_entropy`, forward and backward, at SmolVLM-256M's size."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks.measure import report
from raytune_vlm.models.head import add_log_probs

WIDTH, VOCABULARY = 576, 49280


def compare(labels: int, trains: bool) -> dict[str, float]:
    """Each one's best time of five, taken in turns, as a multiple of ours."""
    head = torch.nn.Linear(WIDTH, VOCABULARY, bias=False).requires_grad_(trains)
    hidden, targets = torch.randn(labels, WIDTH, requires_grad=True), torch.randint(VOCABULARY, (labels,))
    add_log_probs(head)

    def theirs(chunk: int | None) -> Callable[[], torch.Tensor]:
        options = torch.nn.LinearCrossEntropyOptions(
            **({"batch_chunk_size": chunk, "chunking_method": None} if chunk else {})
        )
        return lambda: F.linear_cross_entropy(hidden, head.weight, targets, reduction="none", options=options)

    ways = {"ours": lambda: head(hidden, targets), "torch": theirs(None), "torch_with_our_chunks": theirs(680)}
    best = dict.fromkeys(ways, float("inf"))
    for name in [*ways] * 5:
        started = time.process_time()
        ways[name]().sum().backward()
        best[name] = min(best[name], time.process_time() - started)
    return {name: seconds / best["ours"] for name, seconds in best.items()}


if __name__ == "__main__":
    for count in (48, 1024):
        for trainable in (False, True):
            report(f"{count} labels, {'trained' if trainable else 'frozen'} head", compare(count, trainable))
