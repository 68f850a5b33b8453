"""How conversations become tokens: the `chat` part of the recipe, which other tasks build on."""

import json
import os
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from raytune_vlm import storage
from raytune_vlm.data.tables import read_text
from raytune_vlm.settings import NOT_IN_SHARDS, Settings, parse_yaml, resolve_path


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
    json_schema: Annotated[dict[str, Any] | None, NOT_IN_SHARDS] = None  # `for_shards` adds it, where there is one
    """For the task `chat`: a JSON Schema, or its file, that targets and decoding keep to. See scores.md#json."""

    def for_shards(self) -> dict[str, Any]:
        """The schema counts as text, since the order of its keys is the targets'."""
        schema = {} if self.json_schema is None else {"json_schema": json.dumps(self.json_schema)}
        return super().for_shards() | schema

    @field_validator("json_schema", mode="before")
    @classmethod
    def _read_schema(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return None
        from raytune_vlm.lm.json_schema import check_schema

        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = json.loads(value)
        elif isinstance(value, str | os.PathLike):
            if not storage.exists(path := resolve_path(value, info)) or storage.is_folder(path):
                raise ValueError(f"there is no file {path}")
            try:
                value = (
                    parse_yaml(read_text(path), path)
                    if path.endswith((".yaml", ".yml"))
                    else json.loads(read_text(path))
                )
            except json.JSONDecodeError as error:
                raise ValueError(f"{path} is not valid JSON: {error}") from None
        return check_schema(value)

    @field_validator("template", mode="before")
    @classmethod
    def _read_file(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str | os.PathLike) or value == "vicuna" or "{" in str(value):
            return value
        if not storage.exists(path := resolve_path(value, info)):
            raise ValueError(f"'{value}' is not `vicuna`, a file or Jinja text")
        return read_text(path).replace("\r\n", "\n")
