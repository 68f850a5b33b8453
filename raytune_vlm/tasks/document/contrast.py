"""The contrastive loss between words and the patches that they lie on."""

import torch

TEMPERATURE = 0.07


def contrastive_sum(vectors: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
    """Half the loss of each of 2K vectors, summed: K words, and then their K patches.

    `patches` is [K], equal where two words lie on one patch. A word's positive is its patch; a patch's are its word
    and its own other entries. No vector is compared with itself. Without pairs the sum is 0, and still has a gradient.
    """
    count = len(patches)
    unit = torch.nn.functional.normalize(vectors.float(), dim=-1)
    itself = torch.eye(2 * count, dtype=torch.bool, device=vectors.device)
    log_p = (unit @ unit.T / TEMPERATURE).masked_fill(itself, -torch.inf).log_softmax(-1)
    positive = itself.roll(count, 1)
    positive[count:, count:] = patches[:, None] == patches
    positive &= ~itself
    return -0.5 * (log_p.where(positive, 0).sum(-1) / positive.sum(-1)).sum()
