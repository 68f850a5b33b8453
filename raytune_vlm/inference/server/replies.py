"""Writes answers as a chat completion, whole or in chunks."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from raytune_vlm.inference.server.asking import holds_conversations, offers_tools
from raytune_vlm.inference.server.batching import Written
from raytune_vlm.inference.server.requests import ChatRequest
from raytune_vlm.lm.drafts import before_a_beginning
from raytune_vlm.lm.thoughts import CLOSE, KEY, OPEN


def _split(text: str, thinking: bool) -> dict[str, str]:
    """Into reasoning and content. With `thinking`, a thought is open before the text begins."""
    thought, closed, answer = text.partition(CLOSE)
    if not (closed or thinking or text.startswith(OPEN)):
        return {"content": text}
    return {KEY: thought.strip().removeprefix(OPEN).strip(), "content": answer.strip()}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """The id has nine letters and digits, since Mistral's templates take no other."""
    function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
    return {"id": f"c{secrets.token_hex(4)}", "type": "function", "function": function}


class Reply:
    def __init__(self, request: ChatRequest, task: Any) -> None:
        self._request, self._task, self._chats = request, task, holds_conversations(task)
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": request.model}
        self._opening: str | None = task.call_opening() if offers_tools(request) else None
        self._thinking = self._chats and task.tokeniser.template.dialect.marks.prompted
        self._texts: dict[int, str] = {}
        self._sent: dict[int, dict[str, str]] = {}
        self._done: dict[int, Written] = {}

    @property
    def finished(self) -> bool:
        return len(self._done) == self._request.n

    def _message(self, last: Written) -> tuple[dict[str, Any], str]:
        """With its finish reason."""
        assert last.completion
        text, reason = last.completion.text, last.completion.finish_reason
        message: dict[str, Any] = _split(text, False) if self._chats else {"content": text}
        if self._opening is not None and (read := self._task.message(message["content"])).get("tool_calls"):
            message |= {"content": read["content"] or None, "tool_calls": list(map(_call, read["tool_calls"]))}
            return message, "tool_calls" if reason == "stop" else reason
        return message | last.parsed, reason

    def _certain(self, text: str) -> dict[str, Any]:
        """What no later token can move into a thought or a call."""
        if not self._chats:
            return {"content": text}
        parts = _split(before_a_beginning(text, [OPEN, CLOSE]), self._thinking)
        if (opening := self._opening) is not None:
            parts["content"] = before_a_beginning(parts["content"].partition(opening)[0], [opening]) if opening else ""
        return {name: part.rstrip() for name, part in parts.items()}

    def _unsent(self, choice: int, parts: dict[str, Any]) -> dict[str, str]:
        """Text that turns out to have been a thought cannot be taken back, and the answer then follows it."""
        sent = self._sent.setdefault(choice, {})
        new = {name: (parts.get(name) or "").removeprefix(sent.get(name, "")) for name in (KEY, "content")}
        sent |= {name: parts[name] for name, text in new.items() if text}
        return {name: text for name, text in new.items() if text}

    def _usage(self) -> dict[str, int]:
        completions = [one.completion for one in self._done.values() if one.completion]
        prompt, written = completions[0].prompt_tokens, sum(one.completion_tokens for one in completions)
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}

    def whole(self, answers: Sequence[Written]) -> dict[str, Any]:
        self._done = {one.choice: one for one in answers}
        choices = [
            {"index": at, "message": {"role": "assistant", **message}, "finish_reason": reason, "logprobs": None}
            for at, (message, reason) in enumerate(self._message(self._done[at]) for at in range(self._request.n))
        ]
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage()}

    def chunks(self, more: Written) -> Iterator[dict[str, Any]]:
        counted, at = self._request.stream_options.include_usage, more.choice
        head = {**self._head, "object": "chat.completion.chunk", **({"usage": None} if counted else {})}

        def chunk(delta: dict[str, Any], reason: str | None = None, index: int = at) -> dict[str, Any]:
            return {**head, "choices": [{"index": index, "delta": delta, "finish_reason": reason, "logprobs": None}]}

        for index in () if self._texts else range(self._request.n):  # OpenAI's client needs them to begin in order
            yield chunk({"role": "assistant", "content": ""}, index=index)
        self._texts[at] = self._texts.get(at, "") + more.text
        message, reason = self._message(more) if more.completion else (self._certain(self._texts[at]), None)
        if delta := self._unsent(at, message):
            yield chunk(delta)
        if not more.completion:
            return
        for index, call in enumerate(message.get("tool_calls", ())):
            yield chunk({"tool_calls": [{"index": index, **call}]})
        if more.parsed:
            yield chunk(more.parsed)
        yield chunk({}, reason)
        self._done[at] = more
        if counted and self.finished:
            yield {**head, "choices": [], "usage": self._usage()}
