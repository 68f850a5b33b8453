"""The sampler that every model generates through, and the loops of packs and of padded rows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from raytune_vlm.lm.drafts import Draft
from raytune_vlm.models.attention import Masked, additive
from raytune_vlm.models.tensors import upload

Rows = Sequence[Draft | None]  # None is a row that runs only to keep step with other ranks


def _within_grammars(logits: torch.Tensor, drafts: Rows) -> torch.Tensor:
    banned = np.zeros(logits.shape, bool)
    for row, draft in zip(banned, drafts, strict=True):
        if draft and draft.constraint:
            allowed = draft.constraint.allowed()[: len(row)]
            row[: len(allowed)], row[len(allowed) :] = ~allowed, True  # a head may be wider than its vocabulary
    return logits.masked_fill(upload(banned, logits.device), -torch.inf)


def _perturbed(logits: torch.Tensor, drafts: Rows) -> torch.Tensor:
    """Scores whose largest is a draw: the Gumbel-max trick, with each answer's own generator.

    Rounding, which differs between batches, then changes a token only where the best two scores nearly tie.
    """
    settings = np.ones((2, len(drafts), 1), np.float32)
    noise = torch.ones_like(logits, dtype=torch.float32)
    for row, draft in enumerate(drafts):
        if draft and draft.params.temperature:
            settings[:, row, 0] = max(draft.params.temperature, 1e-30), max(draft.params.top_p, 1e-30)
            draft.generator = draft.generator or torch.Generator(logits.device).manual_seed(draft.seed)
            noise[row].exponential_(generator=draft.generator)
    temperature, top_p = upload(settings, logits.device)
    scores = (logits.float() - logits.amax(-1, keepdim=True)) / temperature
    if (settings[1] < 1).any():
        shares, order = scores.softmax(-1).sort(dim=-1, descending=True, stable=True)
        beyond = (shares.cumsum(-1) - shares >= top_p) & (top_p < 1)
        scores.masked_fill_(beyond.scatter(1, order, beyond), -torch.inf)
    return scores - noise.clamp_(min=1e-30).log_()


def choose(logits: torch.Tensor, drafts: Rows) -> torch.Tensor:
    """Adds each row's next token to its draft, from [rows, vocabulary]. The host waits for the device once."""
    if any(draft and draft.constraint for draft in drafts):
        logits = _within_grammars(logits, drafts)
    if banned := [(row, token) for row, draft in enumerate(drafts) if draft for token in draft.banned]:
        rows, tokens = upload(np.array(banned).T.copy(), logits.device)
        logits = logits.index_put((rows, tokens), logits.new_full((), -torch.inf))
    if any(draft and draft.params.temperature for draft in drafts):
        logits = _perturbed(logits, drafts)
    chosen = logits.argmax(-1)
    for draft, token in zip(drafts, chosen.tolist(), strict=True):
        if draft:
            draft.add(token)
    return chosen


def by_row(drafts: Sequence[Sequence[Draft]]) -> tuple[np.ndarray, Rows]:
    """From each prompt's drafts: each row's prompt, and its draft. There is always a row."""
    prompts = [prompt for prompt, own in enumerate(drafts) for _ in own]
    return np.array(prompts or [0]), [*itertools.chain(*drafts)] or [None]


def write(
    logits: torch.Tensor,
    drafts: Rows,
    step: Callable[[np.ndarray, torch.Tensor], torch.Tensor],
    any_rank: Callable[[bool], bool],
) -> None:
    """Finishes the drafts. `step` gets the rows that go on and all rows' last tokens, and gives the former's logits."""
    while True:
        chosen = choose(logits, drafts)
        rows = [row for row, draft in enumerate(drafts) if draft and not draft.completion]
        if not any_rank(bool(rows)):
            return
        drafts = [drafts[row] for row in rows] or [None]
        logits = step(np.array(rows or [0]), chosen)


def continue_pack(
    run: Callable[[torch.Tensor, torch.Tensor, Masked, list[int]], torch.Tensor],
    head: Any,
    hidden: torch.Tensor,
    positions: torch.Tensor,
    prompts: Sequence[np.ndarray],
    drafts: Sequence[Sequence[Draft]],
    any_rank: Callable[[bool], bool],
    eager: bool,
) -> None:
    """Continue each prompt of a pack whose keys and values `run` has cached.

    The pass that scored the answers is the prefill too: new tokens see only their own prompt's places in it, so an
    image is computed once for all its questions and their samples. `hidden` is [pack, width] and `positions`
    [axes, pack]. `run` is also told which row of its last call, or at first which prompt, each row goes on from.
    """
    device = hidden.device
    seen = np.zeros((len(prompts), len(hidden)), bool)
    for row, prompt in enumerate(prompts):
        seen[row, prompt] = True
    visible, last = upload(seen, device), upload(np.array([prompt[-1] for prompt in prompts]), device)
    position = positions[:, last].amax(0, keepdim=True).expand(len(positions), -1)
    origins, writing = by_row(drafts)

    def step(rows: np.ndarray, chosen: torch.Tensor) -> torch.Tensor:
        nonlocal visible, position, origins
        before, origins = origins[rows], np.arange(len(rows))
        kept, earlier = upload(np.stack([rows, before]), device)
        visible = torch.cat([visible[earlier], torch.eye(len(rows), dtype=torch.bool, device=device)], 1)
        position, mask = position[:, earlier] + 1, Masked(additive(visible, hidden.dtype), eager)
        return head(run(chosen[kept][None], position[:, None], mask, before.tolist())[0])

    write(head(hidden[last[upload(origins, device)]]), writing, step, any_rank)


def continue_rows(
    model: Any, prompts: Sequence[torch.Tensor], drafts: Rows, end: int, synced: bool, **images: Any
) -> None:
    """For decoders that cannot be packed: transformers' own loop on left-padded rows, which is told our tokens."""

    def impose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        choose(logits, [draft if draft and not draft.completion else None for draft in drafts])
        tokens = np.array([[draft.ids[-1] if draft and not draft.completion else end] for draft in drafts])
        return torch.full_like(logits, -torch.inf).scatter_(1, upload(tokens, logits.device), 0.0)

    pad = torch.nn.utils.rnn.pad_sequence
    model.generate(
        input_ids=pad(prompts, batch_first=True, padding_value=end, padding_side="left"),
        attention_mask=pad([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left"),
        max_new_tokens=max((draft.limit for draft in drafts if draft), default=1),
        logits_processor=[impose],
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        eos_token_id=end,
        pad_token_id=end,
        synced_gpus=synced,
        **images,
    )
