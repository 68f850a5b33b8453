"""Turns the recipe's phases into the plan, and says what is due at a step: its rate, an evaluation."""

import math
from collections.abc import Sequence

from raytune_vlm.data.plan import PhasePlan, Plan, apportion
from raytune_vlm.data.settings import Share, Source
from raytune_vlm.data.shards import SampleSet
from raytune_vlm.errors import UserError
from raytune_vlm.settings import suggest
from raytune_vlm.training.settings import EvalSettings, Phase, TrainSettings


def shares_of(phase: Phase, sources: Sequence[Source]) -> list[Share | None]:
    """Each source's share of a phase, or None where the phase leaves it out."""
    names = [source.name for source in sources if source.name]
    for name in phase.sources or ():
        if name not in names:
            known = suggest(name, names) if names else "give the sources in data.train a `name`"
            raise UserError(f"train.phases: no training source is named '{name}'; {known}")
    shares: list[Share | None] = list(sources)
    if isinstance(phase.sources, dict):
        shares = [phase.sources.get(source.name or "") for source in sources]
    elif phase.sources is not None:
        shares = [source if source.name in phase.sources else None for source in sources]
    used = [share for share in shares if share]
    if not used:
        raise UserError("train.phases: a phase has no sources" if sources else "data.train: is required")
    if any(share.weight for share in used) and not all(share.weight and share.repeat == 1 for share in used):
        raise UserError("data.train: give every source a weight, or mix by repeat alone")
    return shares


def make_plan(train: TrainSettings, sources: Sequence[Source], sets: Sequence[SampleSet]) -> Plan:
    planned = []
    for phase, settings in zip(train.phases or [Phase()], train.by_phase(), strict=True):
        shares = [share if one.count else None for share, one in zip(shares_of(phase, sources), sets, strict=True)]
        sizes = [one.count * share.repeat if share else 0 for share, one in zip(shares, sets, strict=True)]
        if not any(sizes):
            raise UserError("train.phases: a phase's sources were all held out for validation")
        weights = [(share.weight or size) if share else 0 for share, size in zip(shares, sizes, strict=True)]
        quotas = apportion(settings.epoch_samples or sum(sizes), weights)
        steps = settings.max_steps or settings.epochs * math.ceil(sum(quotas) / settings.global_batch_size)
        planned.append(PhasePlan(quotas, settings.global_batch_size, steps, train.group_size, train.replacement))
    return Plan(sets, planned, train.seed)


def is_scored(step: int, plan: Plan, scoring: EvalSettings) -> bool:
    """Whether an evaluation follows this step."""
    if scoring.every:
        return step % scoring.every == 0 or step == plan.steps
    return plan.ends_epoch(step, scoring.every_epochs)


def learning_rate(settings: TrainSettings, step: int, total: int, to_zero: bool = False) -> float:
    """The rate of a phase's `step`, from 1. It peaks at the last step of warm-up and ends at the floor.

    A floor of 0 would waste the last step, so it lies one step later, except in runs that began `to_zero`.
    """
    wanted = math.ceil(settings.warmup_ratio * total) if settings.warmup_steps is None else settings.warmup_steps
    warmup, peak, floor = min(max(wanted, 1), total), settings.lr, settings.min_lr
    one_cycle = settings.schedule == "one_cycle"
    if step < warmup:
        if one_cycle:
            return peak - (peak - peak / 25) * (1 + math.cos(math.pi * (step - 1) / (warmup - 1))) / 2
        if settings.warmup_shape == "log":
            return floor + (peak - floor) * math.log(step + 1) / math.log(warmup + 1)
        return floor + (peak - floor) * step / warmup
    if settings.schedule == "constant" or step == warmup:
        return peak
    floor = floor or (peak / 250_000 if one_cycle else 0)
    done = (step - warmup) / (total - warmup + (0 if floor or to_zero else 1))
    return floor + (peak - floor) * (1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2)
