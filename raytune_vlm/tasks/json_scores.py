"""Scores answers in JSON: how many keep to the schema, and F1 over their fields' values."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from raytune_vlm.lm.json_schema import AnswerSchema, Path

Values = Counter[tuple[Path, str]]


def field_metrics(schema: AnswerSchema) -> dict[str, Path]:
    """Each field's path, by the name of its score."""
    named: dict[str, Path] = {}
    for path in schema.fields():
        name = "field_f1_" + re.sub(r"\W+", "_", "_".join(path).lower())
        while name in named:
            name += "_"
        named[name] = path
    return named


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Without positions in lists, nulls and blank texts."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, path)
    elif isinstance(value, str):
        yield from [(path, value.strip())] * bool(value.strip())
    elif value is not None:
        yield path, json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _given(prediction: Mapping[str, Any], schema: AnswerSchema) -> Values | None:
    """None for an invalid answer."""
    with suppress(ValueError):
        return None if prediction.get("cut_off") else Counter(_leaves(schema.read(prediction["prediction"])))
    return None


def _f1(given: Values, wanted: Values) -> float:
    total = given.total() + wanted.total()
    return 2 * (given & wanted).total() / total if total else 1.0


def score(predictions: Sequence[Mapping[str, Any]], schema: AnswerSchema) -> dict[str, float]:
    """Values are counted over the whole set. A field that is in no target and no answer has no score."""
    valid, right, counted = 0, Counter[Path](), Counter[Path]()
    for one in predictions:
        found = _given(one, schema)
        valid, given = valid + (found is not None), found or Values()
        references = [Counter(_leaves(json.loads(text))) for text in (one["target"], *one.get("also_right", ()))]
        wanted = max(references, key=lambda reference: _f1(given, reference))
        right.update(path for path, _ in (given & wanted).elements())
        counted.update(path for path, _ in (given + wanted).elements())
    scores = {"json_valid": valid / len(predictions)}
    scores["field_f1"] = 2 * right.total() / counted.total() if counted else scores["json_valid"]
    for name, field in field_metrics(schema).items():
        if inside := [path for path in counted if path[: len(field)] == field]:
            scores[name] = 2 * sum(right[path] for path in inside) / sum(counted[path] for path in inside)
    return scores
