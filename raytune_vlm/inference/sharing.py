"""Keeps one copy of the weights that several loaded models have in common."""

from collections import defaultdict

import torch


class SharedWeights:
    """Runs on one base then cost an adapter each, whatever their ranks, targets and fully trained parts.

    Each stays a model of its own, so there is no active adapter to switch. None of them may be trained afterwards.
    """

    def __init__(self) -> None:
        self._known: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.held = 0  # bytes

    def add(self, model: torch.nn.Module) -> None:
        """Call it before the model's first pass, which may make copies of weights in another layout."""
        for name, parameter in model.named_parameters():
            known, own = self._known[name.replace(".base_layer", "")], parameter.data
            alike = (one for one in known if (one.dtype, one.device) == (own.dtype, own.device))
            if (same := next((one for one in alike if torch.equal(one, own)), None)) is None:
                known.append(own)
                self.held += own.nbytes
            else:
                parameter.data = same
