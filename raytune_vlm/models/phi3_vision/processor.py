"""Phi-3-vision's image tiling and prompt, with the part of a transformers processor's interface that we use."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from transformers import AutoTokenizer, BatchFeature
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, make_flat_list_of_images

# The model learned with a start token after each image, because its own processor encodes each piece of text apart.
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|image|>{{ bos_token + '\\n' }}{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}"
    "<|end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{{ '\\n' }}{% endif %}"
)
_FILE = "preprocessor_config.json"
_DEFAULTS = {"num_crops": 16, "num_img_tokens": 144, "image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}


class Phi3VProcessor:
    image_token = "<|image|>"

    def __init__(self, tokenizer: Any, chat_template: str = TEMPLATE, **settings: Any) -> None:
        if unknown := settings.keys() - _DEFAULTS.keys():
            raise ValueError(f"it has no setting '{min(unknown)}', only {', '.join(_DEFAULTS)}")
        self.tokenizer, self.chat_template = tokenizer, chat_template
        self.settings: dict[str, Any] = _DEFAULTS | settings
        self.side = math.isqrt(self.settings["num_img_tokens"])  # of a tile, in tokens of 28 pixels

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], **settings: Any) -> Self:
        """From a local folder. The published template has no place for images, so only one saved by us is used."""
        saved = json.loads(Path(folder, _FILE).read_text())
        kept = {key: saved[key] for key in (*_DEFAULTS, "chat_template") if key in saved}
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if cls.image_token not in tokenizer.get_vocab():
            raise ValueError(f"its tokenizer has no {cls.image_token} token")
        return cls(tokenizer, **kept | settings)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        self.tokenizer.save_pretrained(folder)
        Path(folder, _FILE).write_text(json.dumps({**self.settings, "chat_template": self.chat_template}, indent=2))

    @property
    def image_token_ids(self) -> list[int]:
        return [self.tokenizer.convert_tokens_to_ids(self.image_token)]

    def apply_chat_template(self, messages: Sequence[Any], **options: Any) -> Any:
        return self.tokenizer.apply_chat_template(messages, chat_template=self.chat_template, **options)

    def tile(self, image: Image.Image) -> tuple[torch.Tensor, tuple[int, int]]:
        """[1 + num_crops, 3, side, side]: a thumbnail, the tiles row by row, and zeros. Also the padded size."""
        tile, most, tall = 28 * self.side, self.settings["num_crops"], image.width < image.height
        image = image.convert("RGB").transpose(Image.Transpose.TRANSPOSE) if tall else image.convert("RGB")
        aspect = image.width / image.height
        across = max(count for count in range(1, most + 1) if count * math.ceil(count / aspect) <= most)
        width, height = across * tile, max(int(across * tile / aspect), 1)
        canvas = Image.new("RGB", (width, math.ceil(height / tile) * tile), "white")
        canvas.paste(image.resize((width, height), Image.Resampling.BILINEAR), (0, (canvas.height - height) // 2))
        pixels = torch.from_numpy(np.array(canvas)).permute(2, *((1, 0) if tall else (0, 1))) / 255
        mean, spread = (torch.tensor(self.settings[name])[:, None, None] for name in ("image_mean", "image_std"))
        pixels = (pixels - mean) / spread
        tiles = pixels.unfold(1, tile, tile).unfold(2, tile, tile).permute(1, 2, 0, 3, 4).flatten(0, 1)
        thumbnail = torch.nn.functional.interpolate(pixels[None], (tile, tile), mode="bicubic")
        blanks = tiles.new_zeros(most - len(tiles), 3, tile, tile)
        return torch.cat([thumbnail, tiles, blanks]), (pixels.shape[1], pixels.shape[2])

    def token_count(self, height: int, width: int) -> int:
        """For a padded size: the tiles' and the thumbnail's lines, each with a separator, and one between the two."""
        lines, across = height // 28, width // 28
        return lines * (across + 1) + 1 + self.side * (self.side + 1)

    def __call__(self, text: str, images: Any = (), return_tensors: str | None = None, **options: Any) -> BatchFeature:
        tiled = [self.tile(image) for image in make_flat_list_of_images(images)] if images else []
        first, *rest = text.split(self.image_token)
        for (_, size), piece in zip(tiled, rest, strict=True):
            first += self.image_token * self.token_count(*size) + piece
        made = dict(self.tokenizer([first], return_token_type_ids=False, verbose=False, **options))
        if tiled:
            made["pixel_values"] = torch.stack([pixels for pixels, _ in tiled])
            made["image_sizes"] = torch.tensor([size for _, size in tiled])
        return BatchFeature(made, return_tensors)
