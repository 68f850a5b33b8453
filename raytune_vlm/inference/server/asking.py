"""Turns a chat request into what a `Predictor` takes, or refuses what this model cannot honour."""

import base64
import secrets
from typing import Any

from raytune_vlm.data.images import EmbeddedOnly, as_file, decode
from raytune_vlm.errors import RecordError
from raytune_vlm.inference.inputs import Input, Prompt
from raytune_vlm.inference.server.errors import ApiError, unsupported
from raytune_vlm.inference.server.requests import ChatRequest, ImageUrl, Message
from raytune_vlm.lm.sampling import SamplingParams

_LOW_DETAIL = 512, 512


def holds_conversations(task: Any) -> bool:
    return hasattr(task, "message")


def offers_tools(request: ChatRequest) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def sampling_of(request: ChatRequest) -> SamplingParams:
    if len(limits := {request.max_completion_tokens, request.max_tokens} - {None}) > 1:
        raise ApiError("it differs from max_completion_tokens; give one of them", "max_tokens", "invalid_value")
    return SamplingParams(
        request.temperature if request.top_p else 0.0,  # the smallest share is the likeliest token
        request.top_p or 1.0,
        request.n,
        secrets.randbits(63) if request.seed is None else request.seed,
        request.stop,
        next(iter(limits), None),
        request.response_format.constraint,
    )


def _shown(image: ImageUrl) -> str:
    if image.detail != "low":
        return image.url
    try:
        (picture := decode(EmbeddedOnly("").load(image.url).content)).thumbnail(_LOW_DETAIL)
    except RecordError as error:
        raise ApiError(str(error), "messages", "invalid_value") from None
    return f"data:image/bmp;base64,{base64.b64encode(as_file(picture)).decode()}"


def _turn(message: Message) -> dict[str, Any]:
    """An earlier answer is only history, even one that would be no valid target."""
    turn = message.model_dump(exclude={"content", "name"}, exclude_defaults=True) | {"train": False}
    turn |= {"content": message.text}
    if message.images:
        turn["content"] = [
            {"type": "image", "url": _shown(part.image_url)} if part.image_url else {"type": "text", "text": part.text}
            for part in message.content
            if part.image_url or part.text
        ]
    return turn


def _check_tools(request: ChatRequest, task: Any) -> None:
    if request.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", "a call cannot be forced; give `auto` or `none`")
    if not offers_tools(request):
        return
    if not holds_conversations(task) or task.call_opening() is None:
        raise unsupported("tools", "this model makes no calls that can be read back")
    if not request.parallel_tool_calls:
        raise unsupported("parallel_tool_calls", "the model cannot be held to one call")
    if request.response_format.constraint is not None or task.options.json_schema is not None:
        raise unsupported("tools", "no call can be made under a JSON Schema, from response_format or the recipe")


def input_of(request: ChatRequest, tools: list[Any], task: Any) -> Input:
    """A record in the format `messages`, or a prompt. `tools` are as they were sent: a template shows their order."""
    _check_tools(request, task)
    fields = request.model_dump(include={"history", "ocr"}, exclude_none=True)
    for name in (name for name in fields if name not in task.question_fields):
        raise unsupported(name, f"a model of the task '{task.name}' does not read it")
    if holds_conversations(task):
        return {"messages": list(map(_turn, request.messages)), "tools": tools * offers_tools(request)}
    message, *others = request.messages
    if others or message.role != "user" or len(message.images) > 1 or not message.images:
        raise ApiError("this model words its own prompt; send one user message, with one image", "messages")
    if message.images[0].detail == "low":
        raise unsupported("messages[0].content", "`detail: low` would change the pixels that positions count")
    return Prompt(message.text, [message.images[0].url], fields)
