"""Compiles the walks' loops with Numba. Without it they run as plain Python, and give the same walks."""

import importlib.util
from collections.abc import Callable
from typing import Any

COMPILED = importlib.util.find_spec("numba") is not None


def kernel(*arguments: str) -> Callable[[Any], Any]:
    """`arguments` name the types of the one signature to compile. Without them, the callers decide."""
    if not COMPILED:
        return lambda function: function
    from numba import njit, types

    known = {  # a read-only type takes writable arrays too, so that nothing is compiled twice
        "count": types.int64,
        "edges": types.Array(types.int64, 2, "C", readonly=True),
        "flags": types.Array(types.boolean, 1, "C", readonly=True),
        "numbers": types.int64[::1],
        "noise": types.float64[::1],
    }
    return njit(tuple(known[name] for name in arguments), cache=True) if arguments else njit(cache=True)
