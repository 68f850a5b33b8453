"""Scores of answers as text. Each takes a sample's best reference, and ignores extra white space."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rapidfuzz.distance import LCSseq, Levenshtein

_UNSPACED = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")  # Thai, Lao, kana and Chinese characters


def _normalised(text: str) -> str:
    return " ".join(text.lower().split())


def score(predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Exact match and ANLS, which ignore letter case."""
    distances = [
        min(
            Levenshtein.normalized_distance(_normalised(one["prediction"]), _normalised(reference))
            for reference in (one["target"], *one.get("also_right", ()))
        )
        for one in predictions
    ]
    return {
        "exact_match": fmean(distance == 0 for distance in distances),
        "anls": fmean(1 - distance if distance < 0.5 else 0 for distance in distances),
    }


def _words(text: str) -> list[str]:
    """Runs of letters, their marks and digits. In a script without spaces, each character is a word."""
    kept = "".join(one if unicodedata.category(one)[0] in "LMN" else " " for one in text.lower())
    return _UNSPACED.sub(r" \1 ", kept).split()


def _rouge_l(answer: str, reference: str) -> float:
    given, wanted = _words(answer), _words(reference)
    if not (given or wanted):
        return _normalised(answer) == _normalised(reference)
    return 2 * LCSseq.similarity(given, wanted) / (len(given) + len(wanted))


def long_form(predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """ROUGE-L's F1, averaged; and the character error rate, which heeds letter case, over the whole set."""
    overlaps, edits, characters = [], 0, 0
    for one in predictions:
        answer, *references = (
            " ".join(t.split()) for t in (one["prediction"], one["target"], *one.get("also_right", ()))
        )
        overlaps.append(max(_rouge_l(answer, reference) for reference in references))
        distance, length = min((Levenshtein.distance(answer, reference), len(reference)) for reference in references)
        edits, characters = edits + distance, characters + length
    return {"rouge_l": fmean(overlaps), "cer": edits / max(characters, 1)}
