"""The built-in rewards of answers that are text or JSON. Each is a score of one line of predictions."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from raytune_vlm.lm.json_schema import AnswerSchema
from raytune_vlm.lm.thoughts import CLOSE, OPEN, without_thoughts
from raytune_vlm.tasks import json_scores, text_scores
from raytune_vlm.tasks.protocol import BuiltInReward

Line = Mapping[str, Any]


def likeness(metric: str, line: Line) -> float | None:
    return text_scores.score([without_thoughts(line)])[metric] if line["target"] else None


def _has_fields(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _field_f1(schema: AnswerSchema | None, line: Line) -> float | None:
    line = without_thoughts(line)
    wanted = [text for text in (line["target"], *line.get("also_right", ())) if text and (schema or _has_fields(text))]
    if not wanted:
        return None
    line |= {"target": wanted[0], "also_right": wanted[1:]}
    return json_scores.score([line], schema or AnswerSchema({}))["field_f1"]


def _json_valid(schema: AnswerSchema, line: Line) -> float:
    return json_scores.score([without_thoughts(line) | {"target": "null", "also_right": []}], schema)["json_valid"]


def _thinks_first(prompted: bool, line: Line) -> float:
    """`prompted` says that the prompt has opened the thought."""
    thought, _, answer = line["prediction"].strip().partition(CLOSE)
    parts = thought.removeprefix(OPEN), answer
    is_whole = all(part.strip() and OPEN not in part and CLOSE not in part for part in parts)
    return float(is_whole and (prompted or thought.startswith(OPEN)) and not line.get("cut_off"))


def offered(schema: AnswerSchema | None, prompted: bool) -> dict[str, BuiltInReward]:
    return {
        "exact_match": functools.partial(likeness, "exact_match"),
        "anls": functools.partial(likeness, "anls"),
        "field_f1": functools.partial(_field_f1, schema),
        "format": functools.partial(_json_valid, schema) if schema else functools.partial(_thinks_first, prompted),
    }
