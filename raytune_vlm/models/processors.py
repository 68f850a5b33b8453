"""Holds a loaded processor to `model.processor`, since transformers drops or overrides a setting without a word."""

from collections.abc import Mapping
from typing import Any

_OF_LOADING = ("use_fast", "backend", "legacy", "from_slow", "fix_mistral_regex")  # these leave no attribute
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen-VL keeps them in `size`
_ABSENT = object()


def why_not_applied(processor: Any, settings: Mapping[str, Any]) -> str | None:
    for key, wanted in settings.items():
        shown = wanted if key in _OF_LOADING else _shown(processor, key)
        if shown is _ABSENT:
            return f"has no setting '{key}'"
        if not _agrees(wanted, shown):
            by_pixels = key == "size" and _shown(processor, "max_pixels") is not _ABSENT
            advice = "; set min_pixels and max_pixels instead, which win over it" * by_pixels
            return f"has {key}: {dict(shown) if key == 'size' else shown}, and not {wanted}{advice}"
    return None


def _shown(processor: Any, key: str) -> Any:
    images = getattr(processor, "image_processor", None)
    if images is not None and key in images.valid_kwargs.__annotations__:
        return images.size[_EDGES[key]] if key in _EDGES else getattr(images, key, _ABSENT)
    owners = (processor, images, getattr(processor, "tokenizer", None))
    return next((getattr(owner, key) for owner in owners if hasattr(owner, key)), _ABSENT)


def _agrees(wanted: Any, shown: Any) -> bool:
    """transformers spells sizes out, and turns lists into tuples."""
    if hasattr(shown, "get"):
        if isinstance(wanted, Mapping):
            return all(_agrees(value, shown.get(key)) for key, value in wanted.items())
        return all(value in dict(shown).values() for value in (wanted if isinstance(wanted, list) else [wanted]))
    if isinstance(wanted, list) and isinstance(shown, list | tuple):
        return len(wanted) == len(shown) and all(map(_agrees, wanted, shown))
    return isinstance(wanted, Mapping) or wanted == shown
