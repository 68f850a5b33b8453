"""What a chat source may say."""

from typing import Any, Literal

from pydantic import ValidationInfo, field_validator, model_validator

from raytune_vlm.data.settings import Source
from raytune_vlm.data.video import Sampling
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.settings import resolve_path
from raytune_vlm.tasks.chat import columns, dataset_info

__all__ = ["ChatOptions", "ChatSource"]


class ChatSource(Source):
    fields: dict[str, str] = {}
    """Your name for a field of the format, such as `{image: image_name, answer: label}`."""
    roles: dict[str, Literal["system", "user", "assistant", "tool", "tool_call"]] = {}
    """What your names for roles stand for, such as `{customer: user, agent: assistant}`."""
    system: str | None = None
    """The system message of records that have none."""
    prompt: str | None = None
    """A Jinja template that makes the prompt of a record's fields, for the formats that have a prompt field."""
    answer: str | None = None
    """The same for the answer, such as `{{ choices[answer] }}`."""
    answer_lists: Literal["auto", "json", "alternatives", "lines"] = "auto"
    """How an answer that is a list is trained. `auto` is JSON, but alternatives for `qa`'s `answers` and its texts."""
    each_answer: bool = False
    """Make a sample of every answer of a conversation, so that all are predicted and their tool calls scored."""
    video: Sampling = Sampling()
    entry: str | None = None
    """With `format: llamafactory`, the data set's name in the `dataset_info.json` at `path`."""

    @model_validator(mode="before")
    @classmethod
    def _from_dataset_info(cls, given: Any, info: ValidationInfo) -> Any:
        """The entry is written out, so a run's saved recipe says what it read."""
        if not isinstance(given, dict) or not (given.get("format") == "llamafactory" or given.get("entry")):
            return given
        if given.get("format") != "llamafactory" or not (given.get("entry") and given.get("path")):
            raise ValueError("`format: llamafactory` goes with an `entry`, and the `path` of its dataset_info.json")
        found = dataset_info.source_of(resolve_path(given["path"], info), str(given["entry"]))
        merged = {key: found[key] | (given.get(key) or {}) for key in ("fields", "roles")}
        return found | {key: value for key, value in given.items() if key not in ("path", "format", "entry")} | merged

    @field_validator("prompt", "answer")
    @classmethod
    def _names_fields(cls, template: str | None) -> str | None:
        if template is not None:
            columns.variables(template)
        return template
