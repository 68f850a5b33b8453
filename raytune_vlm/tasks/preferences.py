"""Collates samples for a preference objective: both sides of a pair in one batch, on one prefix."""

from collections.abc import Sequence
from dataclasses import replace

from raytune_vlm.lm.branches import answering_for, with_answer, with_branches
from raytune_vlm.lm.pairs import rejected_of
from raytune_vlm.objectives.sides import ScoredRow, Side, weights_of
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.language import LanguageTask
from raytune_vlm.tasks.protocol import Batch, Sample

_CONTENT = ("tokens", "labelled", "weights", "images", "kept")


def _sides(chat: Sample, unpaired: bool) -> list[tuple[Side, Sample]]:
    """The sample's own row comes first. A validation set may hold samples that are for another phase's objective."""
    desirable, rejected = chat.row.get("desirable"), [] if unpaired else rejected_of(chat)
    side: Side = "chosen" if rejected or (unpaired and desirable) else "rejected" if desirable is False else "answer"
    if side == "rejected" and not unpaired:
        return [("answer", with_answer(chat, []))]
    return [*((side, row) for row in with_branches([chat])), *(("rejected", row) for row in rejected)]


def _about(side: Side, sample: Sample) -> ScoredRow:
    row, labels = sample.row, sum(sample.row["labelled"])
    key = fingerprint([row.get(name) or None for name in _CONTENT])[:20]
    weight = sum(row.get("weights") or [labels])
    return {"sample": str(sample.seed), "side": side, "key": key, "labels": labels, "weight": weight}


def _mismatched(task: LanguageTask, sample: Sample, chat: Sample) -> Sample:
    """The sample's prompt with its partner's answer."""
    assert sample.partner
    other = task.chats([sample.partner()], training=False)[0].row
    room = max(task.lm.options.max_length - chat.row["prompt_length"], 1)
    return with_answer(chat, other["tokens"][other["prompt_length"] :][:room])


def collate(task: LanguageTask, samples: Sequence[Sample], budget: int, training: bool, unpaired: bool) -> list[Batch]:
    """Each batch's `info` has its `rows`. In training, KTO's mismatched rows are in batches of their own, last."""

    def packed(sides: Sequence[tuple[Side, Sample]]) -> list[Batch]:
        batches = task.pack([row for _, row in sides], budget, training) if sides else []
        for batch in batches:
            batch.info["rows"] = rows = [_about(*sides[member]) for member in batch.members]
            del batch.weights["loss"]
            batch.weights |= weights_of(rows, unpaired) if training else {}
        return batches

    chats = task.chats(samples, training)
    bundled = (_sides(chat, unpaired) for chat in chats)  # a sample's loss is not a sum over its rows
    each = [[(side, replace(one, bundle=at)) for side, one in own] for at, own in enumerate(bundled)]
    sides = [*(own[0] for own in each), *(other for own in each for other in own[1:])]
    labelled = (pair for pair in zip(samples, chats, strict=True) if pair[1].row.get("desirable") is not None)
    mismatched: list[tuple[Side, Sample]] = [("mismatched", _mismatched(task, *pair)) for pair in labelled if unpaired]
    if not training:
        return answering_for(len(samples), packed(sides + mismatched))
    return answering_for(len(samples), packed(sides)) + [replace(one, members=[]) for one in packed(mismatched)]
