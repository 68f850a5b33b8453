"""What every task's records may say of an answer: that another is rejected beside it, or that it is good or bad."""

import re
from collections.abc import Iterable

from raytune_vlm.data.fields import Fields, as_text
from raytune_vlm.errors import RecordError

REJECTED = ("rejected", "rejected_messages", "rejected_response", "rejected_answer")
LABEL = ("label", "kto_tag", "desirable")
_GOOD = re.compile(r"\+?1([.,]0*)?|t|true|y|yes|good|desirable|chosen|positive|correct|wahr|vrai")
_BAD = re.compile(r"(0|-1)([.,]0*)?|f|false|n|no|bad|undesirable|rejected|negative|incorrect|wrong|falsch|faux")
_PAIRED = re.compile(r"chosen(_messages|_response)?|rejected(_(messages|response|answer|images?|point|box|action))?")
_SETTINGS = {  # for pairs, for labels and for answers
    "chat": ("`format: preference`", "`format: kto`", "a format such as `messages` or `pairs`"),
    "gui": ("`feedback: pairs`", "`feedback: labels`", "no `feedback`"),
}
_SETTINGS["document"] = _SETTINGS["gui"]


def verdict(fields: Fields, task: str = "chat") -> bool | None:
    """Whether the record's answer is good. None only where it is to be predicted."""
    if not fields.has(*LABEL) and fields.labelled:
        raise RecordError(lacking("label", fields, task))
    text = as_text(fields.get(*LABEL)).strip().lower()
    if _GOOD.fullmatch(text) or _BAD.fullmatch(text):
        return bool(_GOOD.fullmatch(text))
    if text or fields.labelled:
        raise RecordError(f"its '{fields.name(*LABEL)}' must be true or false, 1 or 0, good or bad; not {text!r:.40}")
    return None


def advice(names: Iterable[str], task: str) -> str:
    """How to train on records with these fields, where they tell of pairs or labels; otherwise empty."""
    if task not in _SETTINGS:
        return ""
    words, (pairs, labels, _) = {re.sub(r"[ -]", "_", name) for name in names}, _SETTINGS[task]
    if any(map(_PAIRED.fullmatch, words)):
        return f"For chosen and rejected answers, give the source {pairs} and set `objective` to dpo, simpo or orpo."
    if words & set(LABEL):
        return f"For answers labelled good or bad, give the source {labels} and set `objective` to kto."
    return ""


def lacking(name: str, fields: Fields, task: str = "chat") -> str:
    """Why a record without the feedback that its source promises is rejected."""
    plain = f"For plain answers, give the source {_SETTINGS[task][2]} and set `objective` to sft."
    return f"it has no '{name}' field, only: {', '.join(fields.values):.200}. {advice(fields.values, task) or plain}"
