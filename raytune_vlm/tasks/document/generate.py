"""Generation for rows that each hold a page's prompts."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from raytune_vlm.lm.drafts import Detokeniser
from raytune_vlm.lm.generate import by_row, write
from raytune_vlm.lm.thoughts import Marks
from raytune_vlm.models.tensors import upload
from raytune_vlm.tasks.document.inputs import Vocabulary
from raytune_vlm.tasks.model import Request

# Of ids, positions and who sees whom; and of the rows that stay, where some leave.
Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


class PlainDetokeniser(Detokeniser):
    """Cream has no chat template, and so no marks."""

    marks = Marks("", "")

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, [vocabulary.end])

    def text(self, ids: Sequence[int], cut_off: bool) -> str:
        return self._decode(ids)

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokeniser.text(ids)


def continue_texts(
    run: Run,
    logits: torch.Tensor,
    layout: Mapping[str, np.ndarray],
    detokeniser: PlainDetokeniser,
    limit: int,
    penalty: float,
    request: Request,
) -> None:
    """Finishes the request's drafts. `run` has cached the pass that scored the answers; new tokens see their prompt.

    `logits` is [rows * prompts, vocabulary], at each prompt's end. An answer also ends at the position `limit`.
    """
    device, ends, unknown = logits.device, layout["prompt_ends"], detokeniser.tokeniser.unknown
    prompts, positions = np.flatnonzero(ends >= 0), layout["positions"].ravel()[ends[ends >= 0]]
    for own, position in zip(request.drafts, positions.tolist(), strict=False):  # a filler has none
        for draft in own:
            draft.begin(detokeniser, position + 1, request.max_new_tokens, limit - 1 - position)
    origins, drafts = by_row(request.drafts)
    positions, height = positions[origins], len(ends)
    pages, owners = np.divmod(prompts[origins], ends.shape[1])
    visible = upload(layout["prompt_owners"][pages] == owners[:, None], device)  # [answers, its row's keys]
    logits = logits[upload(prompts[origins], device)]
    used = torch.zeros_like(logits, dtype=torch.bool)

    def adjusted(logits: torch.Tensor) -> torch.Tensor:
        if unknown is not None:
            logits[:, unknown] = -torch.inf
        return logits if penalty == 1 else torch.where(used, torch.minimum(logits / penalty, logits * penalty), logits)

    def step(rows: np.ndarray, chosen: torch.Tensor) -> torch.Tensor:
        """A row is as wide as the most answers that a page still has; a page with fewer repeats its last."""
        nonlocal pages, positions, height, visible, used
        staying, firsts, pages, counts = np.unique(pages[rows], True, True, True)
        slots = np.arange(counts.max())
        grid = rows[firsts[:, None] + np.minimum(slots, counts[:, None] - 1)]
        cells, at = upload(grid, device), upload(np.flatnonzero(slots < counts[:, None]), device)
        itself = torch.eye(len(slots), dtype=torch.bool, device=device).expand(len(grid), -1, -1)
        seen, places = torch.cat([visible[cells], itself], -1), np.minimum(positions[grid] + 1, limit - 1)
        kept = upload(staying, device) if len(staying) < height else None
        logits = run(chosen[cells], upload(places, device), seen, kept).flatten(0, 1)[at]
        used = used.scatter_(1, chosen[:, None], True)[upload(rows, device)]
        positions, height, visible = positions[rows] + 1, len(staying), seen.flatten(0, 1)[at]
        return adjusted(logits)

    write(adjusted(logits), drafts, step, request.any_rank)
