"""What preference objectives know of a batch's rows. Loader processes make it, so it needs no torch."""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

# KTO's good and bad answers are `chosen` and `rejected`. An `answer` is a plain sample's, in a validation set.
Side = Literal["answer", "chosen", "rejected", "mismatched"]


class ScoredRow(TypedDict):
    sample: str  # the visit that it belongs to
    side: Side
    key: str  # of its content, under which its reference is cached
    labels: int
    weight: float  # of those labels
    log_prob: NotRequired[float]
    reference: NotRequired[float]


def weights_of(rows: Sequence[ScoredRow], unpaired: bool) -> dict[str, float]:
    """What each of the loss's sums is a sum over."""
    chosen, rejected = (len({row["sample"] for row in rows if row["side"] == side}) for side in ("chosen", "rejected"))
    samples, tokens = chosen + rejected * unpaired, sum(row["weight"] for row in rows if row["side"] == "chosen")
    weights = {"loss": samples, "nll": tokens, "reward_accuracy": samples}
    return weights | {"reward_chosen": chosen, "reward_rejected": rejected}
