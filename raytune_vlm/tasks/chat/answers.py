"""An answer that is a list or an object: one JSON text, or several right answers."""

import json
from typing import Any

from raytune_vlm.data.fields import Fields, as_list, as_text
from raytune_vlm.errors import RecordError

ALTERNATIVES = "have several answers, taken as alternatives of which the first is trained; see `answer_lists`"


def whole(value: Any, lists: str = "auto") -> str:
    if isinstance(value, list) and lists != "lines":
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value)


def _references(value: Any, may_be_text: bool = True) -> list[str]:
    """VQAv2 has a list of `{answer: ...}`, and SQuAD `{text: [...], answer_start: [...]}`."""
    texts = []
    for one in as_list(value, may_be_text):
        wrapped = isinstance(one, dict) and ("answer" in one or {"text", "answer_start"} <= one.keys())
        texts += _references(one.get("answer", one.get("text"))) if wrapped else [whole(one)]
    return [text for text in texts if text.strip()]


def read_answers(fields: Fields, *names: str) -> list[str]:
    """The one to train on, and then the others that count as right. None in a record that is only to be predicted."""
    value = fields.need(*names) if fields.labelled else fields.get(*names)
    lists, plural = fields.source.answer_lists, fields.name(*names) == "answers"
    items = as_list(value, may_be_text=True)
    texts = names[0] == "answer" and items and all(isinstance(item, str) for item in items)
    spans = isinstance(value, dict) and "answer_start" in value
    if lists == "alternatives" or (lists == "auto" and (plural or texts or spans)):
        found = _references(value, may_be_text=not plural)
    else:
        found = [text for text in [whole(value, lists)] if text.strip()]
    if fields.labelled and not found:
        raise RecordError(f"its '{fields.name(*names)}' is empty")
    return found
