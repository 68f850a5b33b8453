"""Finds a record's images and videos, and puts each where its text asks for it."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raytune_vlm.data.fields import IMAGE, Fields, as_list
from raytune_vlm.data.images import ImageReader, Picture
from raytune_vlm.data.unread import is_blank, is_media
from raytune_vlm.data.video import MAX_BYTES, Clip, Sampling, from_file, from_frames
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.conversation import Conversation, Image, Part, Text, Turn, Video
from raytune_vlm.tasks.sources import require_extra

VIDEO = ("video", "videos", "video_path", "video_name")
_MAYBE_IMAGE = (
    "file_name",
    "filename",
    "img",
    "imgs",
    "img_path",
    "image_file",
    "image_paths",
    "jpg",
    "jpeg",
    "png",
    "webp",
)
# The line break belongs to the mark: a template spaces images itself.
_MARK = re.compile(r"\n?<(?:(image|video)|image[ _](\d+)|\|image_(\d+)\||img>([^<>\n]+)</img)>\n?")


def _images(fields: Fields, sees: bool) -> list[Any]:
    """Names that may mean something else count only where they hold an image, and the model reads images."""
    if not is_blank(found := fields.get(*IMAGE)) or "image" in fields.renamed or not sees:
        return [] if is_blank(found) else as_list(found)
    numbered = sorted((int(m[1]), name) for name in fields.values if (m := re.fullmatch(r"image[ _-]?(\d+)", name)))
    if filled := [fields.get(name) for _, name in numbered if not is_blank(fields.values[name])]:
        return filled
    return next((as_list(fields.get(name)) for name in _MAYBE_IMAGE if is_media(fields.values.get(name))), [])


def _videos(fields: Fields) -> list[Any]:
    """Under a singular name, a list of images is one clip's frames."""
    found = as_list(fields.get(*VIDEO))
    are_frames = all(
        isinstance(one, str) and re.search(r"\.(png|jpe?g|webp|bmp)$", one, re.IGNORECASE) for one in found
    )
    return [found] if found and are_frames else found


def _split(part: Part, kinds: set[str], images: list[Any], named: set[int]) -> Iterator[Part]:
    if not isinstance(part, Text):
        yield part
        return
    after = 0
    for mark in _MARK.finditer(part.text):
        kind, number, path = mark[1], int(mark[2] or mark[3] or 0), mark[4]
        if kind in kinds or (number and images) or (path and "img" in kinds and is_media(path)):
            if number > len(images):
                raise RecordError(f"it refers to image {number}, but has {len(images)} image(s)")
            if (text := part.text[after : mark.start()]).strip():
                yield replace(part, text=text)
            yield Video(None) if kind == "video" else Image(images[number - 1] if number else path)
            after = mark.end()
            named.add(number - 1)
    if part.text[after:].strip():
        yield replace(part, text=part.text[after:])


def place_media(turns: list[Turn], fields: Fields, marks_are_text: bool) -> None:
    """At the record's marks or empty parts or, if it has none, before the first question."""
    sees = fields.sees
    images, videos, named = _images(fields, sees), _videos(fields), set[int]()
    has_parts = {type(part) for turn in turns for part in turn.parts}  # beside such parts, a mark is only text
    kinds = {"image"} if Image not in has_parts and (images or (sees and not marks_are_text)) else set()
    kinds |= ({"video"} if videos and Video not in has_parts else set()) | ({"img"} if sees else set())
    for turn in (turn for turn in turns if turn.role == "user" or (images + videos and turn.role != "assistant")):
        if "image" in kinds or any(isinstance(part, Text) and _MARK.search(part.text) for part in turn.parts):
            turn.parts = [piece for part in turn.parts for piece in _split(part, kinds, images, named)]
    images = [image for at, image in enumerate(images) if at not in named]
    for kind, given in ((Video, videos), (Image, images)):
        places = [(turn, at) for turn in turns for at, part in enumerate(turn.parts) if part == kind(None)]
        name = kind.__name__.lower()
        if (places or kind in has_parts) and len(places) != len(given):
            raise RecordError(f"it has {len(places)} <{name}> mark(s) but {len(given)} {name}(s)")
        for (turn, at), reference in zip(places, given, strict=False):
            turn.parts[at] = kind(reference)
        if given and not places:
            answers = (part for turn in turns if turn.role == "assistant" for part in turn.parts)
            if any(isinstance(part, Text) and f"<{name}>" in part.text for part in answers):
                raise RecordError(f"its only <{name}> mark is in an answer, and a model here writes only text")
            if (first := next((turn for turn in turns if turn.role == "user"), None)) is None:
                raise RecordError("it has images but no user turn to put them in")
            first.parts[:0] = map(kind, given)


def load_media(
    conversation: Conversation, images: ImageReader, sampling: Sampling
) -> tuple[Conversation, list[Picture]]:
    """Its pictures and clips, in order. A file of several pages becomes as many images."""
    turns, media = [], list[Picture]()
    for turn in conversation.turns:
        turns.append(replace(turn, parts=[]))
        for part in turn.parts:
            loaded = images.pages(part.reference) if isinstance(part, Image) else []
            media += [_clip(part.reference, images, sampling)] if isinstance(part, Video) else loaded
            turns[-1].parts += [part] * (len(loaded) or 1)
    return replace(conversation, turns=turns), media


def _clip(reference: Any, images: ImageReader, sampling: Sampling) -> Clip:
    if isinstance(reference, list):
        return from_frames(reference, images.load, sampling)
    require_extra("video", "av", "reading a video file")
    try:
        return _sampled(images.content(reference, MAX_BYTES), sampling)
    except RecordError as error:
        raise RecordError(f"video {reference!s:.80}: {error}") from None


_sampled = functools.lru_cache(1)(from_file)  # a clip's questions mostly follow each other
