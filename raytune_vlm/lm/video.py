"""A clip's text and pixels, as the model's own video processor makes them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raytune_vlm.data.batches import Arrays
from raytune_vlm.data.video import Clip
from raytune_vlm.errors import RecordError
from raytune_vlm.models.families import Family


class ClipInputs:
    def __init__(self, processor: Any, family: Family, config: Mapping[str, Any]) -> None:
        self.processor, self.family, self.config = processor, family, config
        self._spelling = functools.lru_cache(1024)(self._spell)

    @property
    def token_id(self) -> int:
        """Of the token that a frame's features take the place of."""
        return self.processor.tokenizer.convert_tokens_to_ids(self.family.frame_token(self.processor))

    def _process(self, frames: np.ndarray, indices: Sequence[int], fps: float, count: int) -> Any:
        about = {"total_num_frames": count, "fps": fps, "duration": count / fps, "frames_indices": list(indices)}
        options = {"video_metadata": [about], "do_sample_frames": False, "input_data_format": "channels_last"}
        text = self.family.video_mark(self.processor)
        return self.processor(text=text, videos=[frames], add_special_tokens=False, return_tensors="pt", **options)

    def _spell(self, width: int, height: int, indices: Sequence[int], *rate: Any) -> tuple[str, tuple[int, ...]]:
        try:
            made = self._process(np.zeros((len(indices), height, width, 3), np.uint8), indices, *rate)
        except ValueError as error:
            raise RecordError(f"the processor refuses a video of {width}x{height}: {error}") from None
        ids = made["input_ids"][0]
        text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text, self.family.video_grid(made, int((ids == self.token_id).sum()), self.config)

    def spelling(self, clip: Clip) -> tuple[str, tuple[int, ...]]:
        """What the processor puts in the clip's place, and the grid of its tokens."""
        if not self.family.video_inputs or not hasattr(self.processor, "video_processor"):
            raise RecordError("it has a video, and the model reads none; SmolVLM2 and Qwen-VL do, on their fast paths")
        return self._spelling(clip.width, clip.height, clip.indices, clip.fps, clip.count)

    def pixels(self, clip: Clip) -> Arrays:
        """Under the names of an image's, since the tower takes both alike."""
        made = self._process(clip.frames(), clip.indices, clip.fps, clip.count)
        names = zip(self.family.pixel_inputs, self.family.video_inputs, strict=True)
        return {name: made[own].numpy() for name, own in names}
