"""Samples a video's frames, and keeps them as one picture: a contact sheet, which notes where each frame came from."""

import hashlib
import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image, PngImagePlugin
from pydantic import Field, model_validator

from raytune_vlm.data.images import MAX_PIXELS, Picture, decode
from raytune_vlm.errors import RecordError
from raytune_vlm.settings import Settings

MAX_BYTES, MAX_FRAMES = 1 << 30, 100_000  # of a video's file
_KEY = "raytune_vlm clip 1"  # the number is the format's version
# Only files that hold their own frames: a playlist would have FFmpeg open other files and addresses.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,flv,ogg,asf,gif"


class Sampling(Settings):
    fps: float = Field(2, gt=0)
    """Frames taken for each second. A list of frames is taken to have this rate."""
    max_frames: int = Field(16, ge=2, multiple_of=2)
    """Most frames of a clip; a longer one is sampled more thinly."""
    max_side: int = Field(512, ge=32)
    """A frame's longer side is reduced to this many pixels."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.max_frames * self.max_side**2 > MAX_PIXELS // 2:
            raise ValueError(f"max_frames of max_side squared may be at most {MAX_PIXELS // 2:,} pixels")
        return self

    def indices(self, count: int, fps: float) -> tuple[int, ...]:
        """The middles of equal stretches. Their number is even, since Qwen-VL encodes frames in pairs."""
        taken = min(max(2 * math.ceil(count / fps * self.fps / 2 - 1e-9), 2), self.max_frames)
        return tuple((2 * at + 1) * count // (2 * taken) for at in range(taken))


@dataclass(frozen=True)
class Clip(Picture):
    """Its width and height are a frame's."""

    indices: tuple[int, ...]  # of the sampled frames, among all `count`
    fps: float
    count: int

    def frames(self) -> np.ndarray:
        """[frames, height, width, 3]"""
        sheet = np.asarray(decode(self.content))
        cells = sheet.reshape(-1, self.height, sheet.shape[1] // self.width, self.width, 3).swapaxes(1, 2)
        return cells.reshape(-1, self.height, self.width, 3)[: len(self.indices)].copy()


def as_clip(content: bytes) -> Clip | None:
    """The clip that a shard's image is, if it is one."""
    if _KEY.encode() not in content[:128]:
        return None
    width, height, indices, fps, count = json.loads(Image.open(io.BytesIO(content)).info[_KEY])
    return Clip(hashlib.sha256(content).hexdigest()[:32], content, width, height, tuple(indices), fps, count)


def _reduced(frame: Image.Image, side: int) -> Image.Image:
    frame.thumbnail((side, side), Image.Resampling.BICUBIC)
    return frame


def _clip(frames: Sequence[Image.Image], indices: Sequence[int], fps: float, count: int) -> Clip:
    (width, height), columns = frames[0].size, math.ceil(len(frames) ** 0.5)
    if any(frame.size != (width, height) for frame in frames):
        raise RecordError("its frames differ in size")
    sheet = Image.new("RGB", (columns * width, -(-len(frames) // columns) * height), "white")
    for at, frame in enumerate(frames):
        sheet.paste(frame, (at % columns * width, at // columns * height))
    (about := PngImagePlugin.PngInfo()).add_text(_KEY, json.dumps([width, height, indices, fps, count]))
    sheet.save(file := io.BytesIO(), "PNG", pnginfo=about, compress_level=1)
    clip = as_clip(file.getvalue())
    assert clip
    return clip


def from_frames(references: Sequence[Any], load: Any, sampling: Sampling) -> Clip:
    """`load` gives a frame's Picture, and is asked only for those that are sampled."""
    indices = sampling.indices(len(references), sampling.fps)
    frames = [_reduced(decode(load(references[at]).content), sampling.max_side) for at in indices]
    return _clip(frames, indices, sampling.fps, len(references))


def from_file(content: bytes, sampling: Sampling) -> Clip:
    import av

    def opened() -> Any:
        return av.open(io.BytesIO(content), options={"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"})

    try:
        with opened() as file:
            if not file.streams.video:
                raise RecordError("it has no picture")
            stream = file.streams.video[0]
            count = sum(bool(packet.size) and not packet.is_discard for packet in file.demux(stream))
            fps = float(stream.average_rate or stream.guessed_rate or 0)
            if not (0 < count <= MAX_FRAMES and fps and stream.width * stream.height <= MAX_PIXELS):
                size = f"{count:,} frames of {stream.width}x{stream.height} at {fps:g} a second"
                raise RecordError(f"it has {size}; the limits are {MAX_FRAMES:,} frames and {MAX_PIXELS:,} pixels")
        indices, frames = sampling.indices(count, fps), {}
        with opened() as file:
            for at, frame in zip(range(indices[-1] + 1), file.decode(video=0), strict=False):
                if at in indices:
                    frames[at] = _reduced(frame.to_image().rotate(frame.rotation, expand=True), sampling.max_side)
    except av.FFmpegError as error:
        raise RecordError(f"it cannot be decoded as a video: {error.strerror}") from None
    if indices[-1] not in frames:
        raise RecordError(f"it is cut short: fewer than its {count:,} frames can be decoded")
    return _clip([frames[at] for at in indices], indices, fps, count)
