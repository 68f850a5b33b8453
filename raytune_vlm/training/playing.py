"""Has a model play live episodes: on the ranks of a run, or alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from raytune_vlm.lm.drafts import drafts_of
from raytune_vlm.lm.sampling import GREEDY, SamplingParams
from raytune_vlm.tasks.episodes import Episodes, Line, Player
from raytune_vlm.tasks.model import Request
from raytune_vlm.tasks.protocol import Batch, Sample, Step, TaskCollator

if TYPE_CHECKING:
    from raytune_vlm.training.updates.supervised import Supervised


@torch.no_grad()
def _answers(
    model: Callable[..., Any],
    samples: Sequence[Sample],
    batches: Iterable[Batch],
    request: Request,
    sampling: SamplingParams = GREEDY,
) -> list[str]:
    texts: dict[int, str] = {}
    for batch in batches:
        drafts = [drafts_of(sampling, samples[member].row["id"]) for member in batch.members]
        written = model(batch, replace(request, predict=True, scores=False, drafts=drafts))[1]
        texts.update(zip(batch.members, written, strict=True))
    return [texts[at] for at in range(len(samples))]


def play_alone(
    model: Callable[..., Any],
    task: TaskCollator,
    episodes: Episodes,
    numbers: Iterable[int],
    budget: int,
    max_new_tokens: int,
    sampling: SamplingParams = GREEDY,
) -> list[Line]:
    with Player(episodes, numbers) as player:
        while asked := player.asked:
            batches = task.collate(asked, budget, False)
            player.answer(_answers(model, asked, batches, Request(max_new_tokens=max_new_tokens), sampling))
    return player.lines


def play_on_ranks(ranks: "Supervised", player: Player, budget: int, max_new_tokens: int) -> Iterator[int]:
    """Yields, before each move and at the end, how many episodes all ranks have finished.

    The ranks move together, and one whose episodes are over runs fillers, as ZeRO-3 needs.
    """
    engine = ranks.engine
    engine.deepspeed.eval()
    while True:
        asked = player.asked
        finished, playing = ranks.peers.table([len(player.lines), len(asked)]).sum(0).tolist()
        yield int(finished)
        if not playing:
            return
        agreed = ranks.agree(Step(0, engine.task.collate(asked, budget, False) if asked else [], []))
        request = ranks.request(agreed, Request(max_new_tokens=max_new_tokens))
        player.answer(_answers(engine.deepspeed, asked, agreed.batches, request))
