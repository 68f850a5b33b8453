"""The sampler that every model generates through, and the loops of packs and of padded rows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from raytune_vlm.lm.drafts import Draft
from raytune_vlm.models.decoding import AnswerCache, Decoding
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
            noise[row].uniform_(generator=draft.generator).log_().neg_()  # twice as fast as `exponential_` on a CPU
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


def _placed(before: Sequence[int]) -> np.ndarray:
    """A place for each row, from those of the rows that they go on from. As many as can stay where they are."""
    places, free = np.full(len(before), -1), set(range(len(before)))
    for row, place in enumerate(before):
        if place in free:
            places[row] = place
            free.remove(place)
    places[places < 0] = sorted(free)
    return places


def continue_pack(
    run: Callable[[torch.Tensor, torch.Tensor, Decoding, list[int]], torch.Tensor],
    head: Any,
    hidden: torch.Tensor,
    positions: torch.Tensor,
    prompts: Sequence[np.ndarray],
    cache: Any,
    drafts: Sequence[Sequence[Draft]],
    any_rank: Callable[[bool], bool],
) -> None:
    """Continue each prompt of a pack whose keys and values are in `cache`.

    The pass that scored the answers is the prefill too: new tokens see only their own prompt's places in it, so an
    image is computed once for all its questions and their samples. Samples that have written the same so far are one
    row. `hidden` is [pack, width] and `positions` [axes, pack]. `run` is also told which row of its last call, or at
    first which prompt, each row goes on from.
    """
    device = hidden.device
    seen = np.zeros((len(prompts), len(hidden)), bool)
    for row, prompt in enumerate(prompts):
        seen[row, prompt] = True
    visible, last = upload(seen, device), upload(np.array([prompt[-1] for prompt in prompts]), device)
    position = positions[:, last].amax(0, keepdim=True).expand(len(positions), -1)
    row_of, writing = by_row(drafts)
    answers = AnswerCache(cache, max(draft.limit if draft else 1 for draft in writing))

    def step(going: np.ndarray, _: torch.Tensor) -> torch.Tensor:
        nonlocal visible, position, row_of, writing
        writing = [writing[at] for at in going]
        pairs = np.stack([row_of[going], [draft.ids[-1] if draft else 0 for draft in writing]])
        distinct, which = np.unique(pairs, axis=1, return_inverse=True)
        places = _placed(distinct[0].tolist())
        row_of, rows = places[which.ravel()], np.ascontiguousarray(distinct[:, places.argsort()])
        earlier, tokens = upload(rows, device)
        visible, position = visible[earlier], position[:, earlier] + 1
        answers.advance(rows[0], len(going))
        output = run(tokens[None], position[:, None], Decoding(visible, answers), rows[0].tolist())
        return head(output[0])[upload(row_of, device)]

    write(head(hidden[last])[upload(row_of, device)], writing, step, any_rank)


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
