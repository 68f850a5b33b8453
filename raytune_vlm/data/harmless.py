"""Declares the fields of a record about one image that look as if they mattered, and do not."""

import re
from typing import Any

from raytune_vlm.data.fields import Fields
from raytune_vlm.data.images import is_embedded, split_page
from raytune_vlm.data.unread import VERDICT

_OWN_NAME = re.compile(r"(image|img|file|screenshot)[ _-]?(local_name|(file_?)?name|path|url)?|path|name")
_ORIGIN = re.compile(r"(source|origin|original|pdf|doc|document|file)[ _-]?((file_?)?name|path|file|url|pdf)?")


def declare_class(fields: Fields) -> None:
    """A `label` such as `button` or `invoice` is no loss flag."""
    if isinstance(label := fields.values.get("label"), str) and not VERDICT.fullmatch(label.strip().lower()):
        fields.metadata("label")


def declare_origin(fields: Fields, image: Any) -> None:
    """The file name of an image that the record holds itself, and the PDF that a page was taken from."""
    file = split_page(image)[0]
    embedded = isinstance(file, str | bytes) and is_embedded(file)
    for name, value in fields.values.items():
        if isinstance(value, str) and not is_embedded(value):
            is_origin = value.lower().endswith(".pdf") and _ORIGIN.fullmatch(name)
            if is_origin or (embedded and _OWN_NAME.fullmatch(name)):
                fields.metadata(name)
