"""Rewards as users write them."""

import asyncio
import os
import signal

import numpy as np

calls = []


def spy(completions, **columns):
    calls.append({"completions": completions, **columns})
    columns["log_extra"]("length", np.arange(len(completions)))
    columns["log_metric"]("seen", len(completions))
    import torch

    return [None, *[torch.tensor(2.0)] * (len(completions) - 1)]


def solved(completions, worked_solution):
    return [None if right is None else one[0]["content"] == right for one, right in zip(completions, worked_solution)]  # noqa: B905


def wide(image, images, **_):
    assert [[one] for one in image] == images
    return np.array([one.width for one in image])


def told(completions, **_):
    if isinstance(found := calls[-1], Exception):
        raise found
    return found


async def waits(completions, **_):
    """Ends only once the other group's call has begun."""
    await asyncio.wait_for(calls[-1].wait(), 20)
    return [1.0] * len(completions)


async def fails_later(completions, **_):
    raise KeyError("judge")


class Judge:
    @staticmethod
    def timed(completions, log_metric, **_):
        """As math-verify, which only works on a main thread."""
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        log_metric("process", os.getpid())
        return [os._exit(3) if one[0]["content"] == "exit" else float(one[0]["content"]) for one in completions]


def makes_one(size=3):
    return spy
