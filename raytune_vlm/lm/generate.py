"""Greedy generation for a whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from raytune_vlm.models.attention import Masked, additive
from raytune_vlm.models.tensors import upload


def continue_pack(
    run: Callable[[torch.Tensor, torch.Tensor, Masked, list[int]], torch.Tensor],
    head: Any,
    hidden: torch.Tensor,
    positions: torch.Tensor,
    prompts: Sequence[np.ndarray],
    stop_ids: Sequence[int],
    max_new_tokens: int,
    any_rank: Callable[[bool], bool],
    eager: bool,
) -> list[list[int]]:
    """Continue each prompt of a pack whose keys and values `run` has cached.

    The pass that scored the answers is the prefill too: new tokens see only their own prompt's places in it, so an
    image is computed once for all its questions. `hidden` is [pack, width] and `positions` [axes, pack].
    `run` is also told which rows of its last call go on.
    """
    device = hidden.device
    seen = np.zeros((len(prompts), len(hidden)), bool)
    for row, prompt in enumerate(prompts):
        seen[row, prompt] = True
    visible, last = upload(seen, device), upload(np.array([prompt[-1] for prompt in prompts]), device)
    states, position = hidden[last], positions[:, last].amax(0, keepdim=True).expand(len(positions), -1)
    answers: list[list[int]] = [[] for _ in prompts]
    writing: list[list[int] | None] = list(answers)  # None is a row kept only because another rank is not done
    for count in range(1, max_new_tokens + 1):
        chosen = head(states).argmax(-1)
        rows = []
        for row, (answer, token) in enumerate(zip(writing, chosen.tolist(), strict=True)):
            if answer is not None and token not in stop_ids:
                answer.append(token)
                rows.append(row)
        if count == max_new_tokens or not any_rank(bool(rows)):
            break
        writing, rows = [writing[row] for row in rows] or [None], rows or [0]
        kept = upload(np.array(rows), device)
        visible = torch.cat([visible[kept], torch.eye(len(rows), dtype=torch.bool, device=device)], 1)
        position = position[:, kept] + 1
        states = run(chosen[kept][None], position[:, None], Masked(additive(visible, hidden.dtype), eager), rows)[0]
    return answers


def continue_rows(
    model: Any, prompts: Sequence[torch.Tensor], stop_ids: Sequence[int], limit: int, synced: bool, **images: Any
) -> list[list[int]]:
    """For decoders that cannot be packed: transformers' own generation, on left-padded rows."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad(prompts, batch_first=True, padding_value=stop_ids[0], padding_side="left")
    output = model.generate(
        input_ids=ids,
        attention_mask=pad([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left"),
        max_new_tokens=limit,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        eos_token_id=list(stop_ids),
        pad_token_id=stop_ids[0],
        synced_gpus=synced,
        **images,
    )
    return [[token for token in row if token not in stop_ids] for row in output[:, ids.shape[1] :].tolist()]
