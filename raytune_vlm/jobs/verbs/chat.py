"""The verb `chat`."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from unicodedata import category

from raytune_vlm import storage
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.tables import read_text
from raytune_vlm.errors import RecordError, UserError
from raytune_vlm.jobs.run.answer import predictor_of, recipe_to_predict
from raytune_vlm.lm.sampling import GREEDY, Delta, SamplingParams
from raytune_vlm.recipe import RecipeLike, absolute
from raytune_vlm.reporting.terminal import Terminal, quiet

Message = dict[str, Any]
HELP = """/image PATH  show an image with your next message
/tool TEXT   give the result of the model's next unanswered call
/clear       start again
/quit        leave, as Ctrl-D does. Ctrl-C drops the answer that is being written."""


def _read_tools(file: str) -> list[Any]:
    if not storage.exists(path := absolute(file)) or storage.is_folder(path):
        raise UserError(f"--tools: there is no file {file}")
    with suppress(ValueError):
        if isinstance(tools := json.loads(read_text(path)), list) and all(isinstance(one, dict) for one in tools):
            return tools
    raise UserError(f"--tools: {file} must hold a JSON list of tools, as OpenAI's API takes them")


def _write(terminal: Terminal, text: str) -> None:
    """A model's control characters are not passed on."""
    terminal.console.out("".join("?" if category(one) == "Cc" and one not in "\n\t" else one for one in text), end="")


def _typed(terminal: Terminal) -> Iterator[str]:
    with suppress(KeyboardInterrupt):
        while True:
            _write(terminal, "> " * sys.stdin.isatty())
            if not (line := sys.stdin.readline()) or line.strip() == "/quit":
                return
            yield line.strip()


class _Session:
    def __init__(
        self, predictor: Any, sampling: SamplingParams, system: str | None, tools: list[Any], terminal: Terminal
    ) -> None:
        self.predictor, self.sampling, self.tools, self.terminal = predictor, sampling, tools, terminal
        self.opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.messages: list[Message] = list(self.opening)
        self.images: list[str] = []  # for the next message

    def show(self, image: str | os.PathLike[str]) -> None:
        try:
            ImageReader(storage.parent(path := absolute(image))).count(path)
        except RecordError as error:
            raise UserError(str(error)) from None
        self.images.append(path)

    def _unanswered(self) -> list[str]:
        last = max((at for at, one in enumerate(self.messages) if one["role"] != "tool"), default=None)
        calls = [] if last is None else self.messages[last].get("tool_calls", [])[len(self.messages) - last - 1 :]
        return [call["id"] for call in calls]

    def take(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if command == "/image":
            self.show(rest.strip())
        elif command == "/clear":
            self.messages, self.images = list(self.opening), []
        elif command == "/tool":
            if not (calls := self._unanswered()):
                raise UserError("the model has made no call that is waiting for a result")
            result = {"role": "tool", "tool_call_id": calls[0], "content": rest.strip()}
            self.messages += [result] if calls[1:] else [result, self._answer(result)]
        elif command.startswith("/") and command[1:].isalpha():
            self.terminal.say(HELP)
        elif line:
            images, self.images = [{"type": "image", "path": path} for path in self.images], []
            question = {"role": "user", "content": [*images, {"type": "text", "text": line}]}
            self.messages += [question, self._answer(question)]

    def _answer(self, message: Message) -> Message:
        def show(_: int, delta: Delta) -> None:
            _write(self.terminal, delta.text + "\n" * bool(delta.finish_reason))

        history = [one | {"train": False} for one in self.messages]  # so an answer that was cut off is no bad target
        record = {"messages": [*history, message], "tools": self.tools}
        (answer,) = self.predictor.predict([record], self.sampling, "messages", show)
        if answer.line.get("cut_off"):
            self.terminal.say("(cut off at the token limit; see --max-new-tokens)", style="yellow")
        return self.predictor.task.message(answer.value, sum(len(one.get("tool_calls", ())) for one in self.messages))


def chat(
    run: RecipeLike,
    overrides: Iterable[str] = (),
    system: str | None = None,
    images: Sequence[str | os.PathLike[str]] = (),
    tools: str | None = None,
    sampling: SamplingParams = GREEDY,
) -> list[Message]:
    """Answer the lines of standard input in turn, as one conversation. Returns its messages.

    `images` go with the first line. `tools` is a JSON file of their definitions; no tool is ever run.
    """
    if sampling.n > 1:
        raise UserError("a conversation goes on from one answer, so n must be 1")
    definitions = _read_tools(tools) if tools else []
    with quiet() as (terminal, _):
        predictor = predictor_of(recipe_to_predict(run, overrides), terminal.say)
        if not hasattr(predictor.task, "message"):
            raise UserError(f"the task '{predictor.task.name}' holds no conversation; use `predict --prompt`")
        session, interactive = _Session(predictor, sampling, system, definitions, terminal), sys.stdin.isatty()
        for image in images:
            session.show(image)
        if interactive:
            terminal.say(HELP)
        for line in _typed(terminal):
            try:
                session.take(line)
            except (UserError, KeyboardInterrupt) as error:
                if not interactive:  # later lines would be answered without this one
                    raise
                terminal.say(f"Error: {error}" if isinstance(error, UserError) else "\n(dropped)", style="yellow")
    return session.messages
