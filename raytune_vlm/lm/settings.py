"""How conversations become tokens: the `chat` part of the recipe, which other tasks build on."""

import os
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from raytune_vlm import storage
from raytune_vlm.data.tables import read_text
from raytune_vlm.settings import Settings, resolve_path


class ChatOptions(Settings):
    template: str | None = None
    """Instead of the model's chat template: `vicuna`, a Jinja file, or Jinja text."""
    max_length: int = Field(4096, ge=8)
    """Most tokens in a sample, images included."""
    max_prompt_length: int | None = Field(None, ge=4)
    """Most tokens before a sample's last answer. A longer prompt makes the sample overlong."""
    overlong: Literal["shorten", "reject"] = "shorten"
    """`shorten` cuts the end of a paper's body, or the middle of the longest prompt text; never an image or answer."""
    special_tokens: list[str] = []
    """Special tokens that keep their meaning in your text and in predictions, such as `<|box_start|>`."""
    thinking: bool | None = None
    """`true` trains on the data's reasoning and prompts for it; `false` leaves it out. See templates.md#thinking."""

    @field_validator("template", mode="before")
    @classmethod
    def _read_file(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str | os.PathLike) or value == "vicuna" or "{" in str(value):
            return value
        if not storage.exists(path := resolve_path(value, info)):
            raise ValueError(f"'{value}' is not `vicuna`, a file or Jinja text")
        return read_text(path).replace("\r\n", "\n")
