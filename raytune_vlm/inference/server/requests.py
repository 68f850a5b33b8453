"""The bodies of requests, and their limits. A field that is not declared here is refused by name."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from raytune_vlm.errors import UserError
from raytune_vlm.lm.grammar import require_decodable
from raytune_vlm.lm.json_schema import check_schema

MAX_BODY_BYTES = 32 << 20
MAX_MESSAGES = 1000
MAX_CHARACTERS = 1_000_000  # of all messages and tools
MAX_IMAGES = 16
MAX_TOKENS = 8192  # of an answer
MAX_CHOICES = 16
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_SCHEMA_CHARACTERS = 65_536
MAX_INPUTS = 256
_DATA_URL = re.compile(r"data:[\w.+/-]*(;[\w.+=-]+)*;base64,(?P<pdf>JVBER)?")


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    idle: ClassVar[dict[str, list[Any]]] = {}  # fields that are not supported, and the values that ask nothing of them
    labels: ClassVar[tuple[str, ...]] = ()  # fields that have no bearing on an answer

    @model_validator(mode="before")
    @classmethod
    def _given(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {k: v for k, v in value.items() if not (v is None or k in cls.labels or v in cls.idle.get(k, ()))}


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "high", "low"] = "auto"

    @field_validator("url")
    @classmethod
    def _embedded(cls, url: str) -> str:
        if not (found := _DATA_URL.match(url)) or found["pdf"]:
            raise ValueError("send the image itself, as data:image/png;base64,...; no address or path is opened")
        return url


class Part(Body):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _of_its_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of this type has `{self.type}`, and nothing else")
        return self


class Called(Body):
    labels = ("parsed_arguments",)  # the client adds it to a reply, which is then sent back
    name: str
    arguments: str


class Call(Body):
    labels = ("index",)
    id: str
    type: Literal["function"] = "function"
    function: Called


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Body):
    idle = {"annotations": [[]]}
    labels = ("parsed",)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], BeforeValidator(_as_parts)] = []
    reasoning_content: str | None = None
    tool_calls: list[Call] = []
    tool_call_id: str | None = None
    name: str | None = None  # of a tool's result, where it only repeats the call's

    @model_validator(mode="after")
    def _of_its_role(self) -> Self:
        owners = {"reasoning_content": "assistant", "tool_calls": "assistant", "tool_call_id": "tool", "name": "tool"}
        for field in (field for field, role in owners.items() if getattr(self, field) and role != self.role):
            raise ValueError(f"`{field}` is not supported in a {self.role} message")
        if not (self.content or self.tool_calls):
            raise ValueError("it has no `content`")
        return self

    @property
    def text(self) -> str:
        return "".join(part.text or "" for part in self.content)

    @property
    def images(self) -> list[ImageUrl]:
        return [part.image_url for part in self.content if part.image_url]


class Function(Body):
    idle = {"strict": [False]}  # arguments are not held to their schema
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class JsonSchema(Body):
    labels = ("name", "description", "strict")  # decoding is always strict
    schema_: dict[str, Any] = Field(alias="schema")

    @field_validator("schema_")
    @classmethod
    def _decodable(cls, schema: dict[str, Any]) -> dict[str, Any]:
        if len(json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"it is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters")
        try:
            require_decodable(checked := check_schema(schema))
        except UserError as error:
            raise ValueError(str(error).removeprefix("json_schema: ")) from None
        return checked


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _of_its_type(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("`json_schema` goes with the type of that name")
        return self

    @property
    def constraint(self) -> dict[str, Any] | None:
        return self.json_schema.schema_ if self.json_schema else None if self.type == "text" else {"type": "object"}


class StreamOptions(Body):
    idle = {"include_obfuscation": [False]}
    include_usage: bool = False


Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class ChatRequest(Body):
    idle = {
        **{name: [0] for name in ("frequency_penalty", "presence_penalty", "top_logprobs", "logprobs", "store")},
        "logit_bias": [{}],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
    }
    labels = ("user", "safety_identifier", "prompt_cache_key", "metadata")
    model: str
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    max_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=MAX_STOPS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    tools: list[Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    history: list[dict[str, Any]] | None = Field(None, max_length=MAX_MESSAGES)  # these two are a `Prompt`'s fields
    ocr: Any = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("messages")
    @classmethod
    def _within_limits(cls, messages: list[Message]) -> list[Message]:
        if sum(len(one.images) for one in messages) > MAX_IMAGES:
            raise ValueError(f"they are over the limit of {MAX_IMAGES} images")
        if messages[-1].role == "assistant":
            raise ValueError("the last one is the assistant's, and an answer cannot be continued")
        return messages

    @model_validator(mode="after")
    def _not_too_long(self) -> Self:
        images = {"__all__": {"content": {"__all__": {"image_url"}}}}
        texts = self.model_dump(include={"messages", "tools"}, exclude={"messages": images}, exclude_defaults=True)
        if len(json.dumps(texts, ensure_ascii=False)) > MAX_CHARACTERS:
            raise ValueError(f"messages and tools are over the limit of {MAX_CHARACTERS:,} characters")
        return self


class PredictRequest(Body):
    model: str
    inputs: list[Any] = Field(min_length=1, max_length=MAX_INPUTS)

    @field_validator("inputs")
    @classmethod
    def _as_prompts(cls, inputs: list[Any]) -> list[str]:
        if not all(isinstance(one, str | dict) for one in inputs):
            raise ValueError("each must be a text, such as SMILES, or a graph as an object")
        return [one if isinstance(one, str) else json.dumps(one) for one in inputs]
