"""What a processor makes of an image's size, for the preview.

Processors resize, crop, pad and tile in many ways, and few say how. So one is given a picture whose red and green are
each pixel's x and y, and its output is read back. A black and a white picture give the scale, and show what is padding.
"""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import PIL.Image

from raytune_vlm.data.images import decode
from raytune_vlm.data.video import Clip, as_clip
from raytune_vlm.lm.tokens import Tokeniser
from raytune_vlm.tasks.view import Figure, Seen

Process = Callable[[PIL.Image.Image], Mapping[str, np.ndarray]]
_LEVEL = 1 / 255


def as_seen(figure: Figure, tokeniser: Tokeniser, images: int) -> Figure:
    """`images` is how many its sample has, since a processor may then give each less room."""
    assert figure.image
    if clip := as_clip(figure.image):
        return _clip_as_seen(figure, clip, tokeniser)
    copies = images if tokeniser.family.generic or tokeniser.family.lone_images_differ else 1
    if seen := _seen(tokeniser, decode(figure.image).size, copies):
        return replace(figure, seen=seen)
    unknown = "This is the file: the size at which the model gets it could not be read from its processor."
    return replace(figure, caption=f"{figure.caption}. {unknown}".lstrip(". "))


def _clip_as_seen(figure: Figure, clip: Clip, tokeniser: Tokeniser) -> Figure:
    made = tokeniser.clips.pixels(clip)
    if "image_grid_thw" in made:
        height, width = made["image_grid_thw"][0, 1:] * tokeniser.processor.video_processor.patch_size
    else:
        height, width = made["pixel_values"].shape[-2:]
    return replace(figure, seen=Seen((int(width), int(height))), original=(clip.width, clip.height))


@functools.lru_cache(256)
def _seen(tokeniser: Tokeniser, size: tuple[int, int], copies: int) -> Seen | None:
    processor = tokeniser.processor

    def process(image: PIL.Image.Image) -> Mapping[str, np.ndarray]:
        made = processor(text=processor.image_token * copies, images=[[image] * copies], return_tensors="pt")
        return {name: value.numpy() for name, value in made.items()}

    try:
        return measure(process, size, copies, getattr(getattr(processor, "image_processor", None), "patch_size", 0))
    except Exception:  # any model's processor, with outputs of any form
        logging.getLogger(__name__).exception("The size at which the model gets an image could not be read.")
        return None


def measure(process: Process, size: tuple[int, int], copies: int = 1, patch: int = 0) -> Seen | None:
    """`process` gives a processor's outputs for so many copies of an image. None where they form no one picture."""
    dark = process(PIL.Image.new("RGB", size, "black"))
    if "image_grid_thw" in dark:  # as Qwen-VL's, which tells: the whole image, as one grid of patches
        _, rows, columns = dark["image_grid_thw"][0].tolist()
        return Seen((columns * patch, rows * patch)) if patch and len(dark["image_grid_thw"]) == copies else None
    across, down = np.meshgrid(*((np.arange(side, dtype=np.float32) + 0.5) / side for side in size))
    ramp = PIL.Image.fromarray(np.rint(255 * np.dstack([across, down, down])).astype(np.uint8))
    black, white, placed = map(_tiles, (dark, process(PIL.Image.new("RGB", size, "white")), process(ramp)))
    own = list(zip(black, white, placed, strict=True))[: len(placed) // copies]
    tiles = [tile for one in own if (tile := _places(*one)) is not None]
    blur = 0.02 + 1 / min(size)
    # A thumbnail of the whole may come before the tiles or after them.
    choices = [_joined(some, blur) for some in (tiles, tiles[1:], tiles[:-1]) if some]
    return max(filter(None, choices), key=lambda seen: (seen.tiles, math.prod(seen.size)), default=None)


def _tiles(made: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Each is [red and green, height, width]."""
    pixels = made["pixel_values"]
    if "spatial_shapes" in made:  # as SigLIP 2's: patches row by row, and then padding
        return [_unpatched(one, *shape) for one, shape in zip(pixels, made["spatial_shapes"], strict=True)]
    if "image_position_ids" in made:  # the same, with each one's column and row
        return [
            _unpatched(one, *at.max(0)[::-1] + 1) for one, at in zip(pixels, made["image_position_ids"], strict=True)
        ]
    return list(pixels.reshape(-1, 3, *pixels.shape[-2:])[:, :2]) if pixels.shape[-3:-2] == (3,) else []


def _unpatched(patches: np.ndarray, rows: int, columns: int) -> np.ndarray:
    side = math.isqrt(patches.shape[1] // 3)
    grid = patches[: rows * columns].reshape(rows, columns, side, side, 3)[..., :2]
    return grid.transpose(4, 0, 2, 1, 3).reshape(2, rows * side, columns * side)


def _places(black: np.ndarray, white: np.ndarray, placed: np.ndarray) -> np.ndarray | None:
    """A tile without its padding, as the x and y in the image of each pixel. None if it is all padding."""
    span = white - black
    real = span[0] > span[0].max() / 2
    if not real.any():
        return None
    part = np.ix_([0, 1], real.any(1), real.any(0))
    return (placed[part] - black[part]) / span[part]


def _joined(tiles: Sequence[np.ndarray], blur: float) -> Seen | None:
    """If these tiles, row by row, are one rectangle of the image."""
    columns = sum(abs(tile[1].mean() - tiles[0][1].mean()) < _LEVEL / 2 for tile in tiles)
    if len(tiles) % columns:
        return None
    across, last = (np.concatenate([tile[0].mean(0) for tile in row]) for row in (tiles[:columns], tiles[-columns:]))
    down = np.concatenate([tile[1].mean(1) for tile in tiles[::columns]])
    if last.shape != across.shape or np.abs(last - across).max() > blur:
        return None
    (left, right), (top, bottom) = _ends(across, blur), _ends(down, blur)
    if left >= right or top >= bottom:
        return None
    return Seen((len(across), len(down)), (left, top, right, bottom), len(tiles))


def _ends(places: np.ndarray, blur: float) -> tuple[float, float]:
    """Where a line of pixels begins and ends in the image; both 0 unless they cross it evenly."""
    shares = (np.arange(len(places)) + 0.5) / len(places)
    slope, start = np.polyfit(shares, places, 1)
    if np.abs(start + slope * shares - places).max() > blur:
        return 0, 0
    near = blur / 4 + 1 / len(places)  # a pixel that is half padding is no crop
    return 0 if start < near else float(start), 1 if start + slope > 1 - near else float(start + slope)
