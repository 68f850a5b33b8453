"""Damages a record, or a file's bytes, in one small random way."""

import copy
import json

ODD = [
    *(None, True, 0, -1, 1.5, 10**30, 10**400, float("nan"), float("inf"), "", " ", "x", "0", "nan", "<image>", "\0"),
    *("\ud800", "[", "{}", "[1]", '{"a": 1}', "9" * 5000, "[" * 3000 + "]" * 3000, "é" * 300, b"", b"x"),
    *([], [None], [[]], [1], ["x"], [1, 2], [1, 2, 3, 4], [[1, 2], [3]], [{}], {}, {"a": None}, {"role": "user"}),
]


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def mutated(record, rng):
    holder = [copy.deepcopy(record)]
    places = list(_places(holder))
    (parent, key), (other, other_key), kind = rng.choice(places), rng.choice(places), rng.random()
    if kind < 0.1 and parent is not holder:
        del parent[key]
    elif kind < 0.2:
        parent[key] = copy.deepcopy(other[other_key])
    elif kind < 0.3:
        parent[key] = rng.choice([[parent[key]], {"text": parent[key]}, json.dumps(parent[key], default=str)])
    else:
        parent[key] = copy.deepcopy(rng.choice(ODD))
    return holder[0]


def damaged(content, rng):
    at = rng.randrange(min(len(content), rng.choice([64, 512, len(content)])))
    rest = rng.choice([content[at + 1 :], content[at + 1 :], content[at + 5 :], b""])
    return content[:at] + bytes([rng.randrange(256)]) + rest
