"""Greedy generation for rows that each hold several prompts."""

from collections.abc import Callable, Mapping

import torch

from raytune_vlm.tasks.document.inputs import Vocabulary
from raytune_vlm.tasks.model import Request


def continue_texts(
    run: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor],
    logits: torch.Tensor,
    layout: Mapping[str, torch.Tensor],
    vocabulary: Vocabulary,
    limit: int,
    penalty: float,
    request: Request,
) -> list[str]:
    """`run` has cached the pass that scored the answers, of which new tokens see only their own prompt.

    `logits` is [rows, prompts, vocabulary], at each prompt's end. An answer also ends at the position `limit`.
    """
    ends, owners = layout["prompt_ends"], layout["prompt_owners"]
    writing, positions = ends >= 0, layout["positions"].flatten()[ends]
    slots = torch.arange(ends.shape[1], device=ends.device).expand_as(ends)
    used, written = torch.zeros_like(logits, dtype=torch.bool), []
    for count in range(1, request.max_new_tokens + 1):
        if vocabulary.unknown is not None:
            logits[..., vocabulary.unknown] = -torch.inf
        if penalty != 1:
            logits = torch.where(used, torch.minimum(logits / penalty, logits * penalty), logits)
        chosen = logits.argmax(-1)
        used.scatter_(2, chosen[..., None], True)
        writing = writing & (chosen != vocabulary.end)
        written.append(chosen.where(writing, -1))
        positions = positions + 1
        writing = writing & (positions < limit - 1)
        if count == request.max_new_tokens or not request.any_rank(bool(writing.any())):
            break
        owners = torch.cat([owners, slots], 1)
        logits = run(chosen, positions.clamp(max=limit - 1), owners[:, None] == slots[:, :, None])
    answers = torch.stack(written, -1)[ends >= 0].tolist()
    return [vocabulary.text([token for token in answer if token >= 0]) for answer in answers]
