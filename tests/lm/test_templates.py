"""Every template that TRL ships, against what the template itself gives at inference."""

import itertools
import json
import re
from contextlib import suppress
from datetime import datetime
from unittest import mock

import jinja2
import numpy as np
import pytest
import transformers as tf
from PIL import Image

from raytune_vlm.data.images import Picture
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.conversation import Conversation
from raytune_vlm.lm.saved_template import original
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.thoughts import after_thought
from raytune_vlm.lm.tokens import Tokeniser
from raytune_vlm.models.families import Family
from raytune_vlm.tasks.chat.settings import ChatSource
from raytune_vlm.tasks.chat.turns import read_turns
from tests import published

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts", "parameters": SCHEMA}}]
SYSTEM = {"role": "system", "content": "Brevity"}
IMAGE = {"type": "image"}


def user(text, images=0):
    return {"role": "user", "content": [*[IMAGE] * images, {"type": "text", "text": text}] if images else text}


def said(text, *cities, thought=None):
    calls = [
        {"type": "function", "id": f"{city:0<9}", "function": {"name": "weather", "arguments": {"city": city}}}
        for city in cities
    ]
    more = {"tool_calls": calls, "reasoning_content": thought}
    return {"role": "assistant", "content": text, **{key: value for key, value in more.items() if value}}


def result(city, text):
    return {"role": "tool", "content": text, "tool_call_id": f"{city:0<9}"}


LATER = [user("Spain?"), said("Madrid")]
PLAIN = {
    "single": [user("France?"), said("Paris")],
    "several": [user("France?"), said("Paris"), user("Italy?"), said("Rome"), *LATER],
    "system": [SYSTEM, user("France?"), said("Paris"), *LATER],
    "images": [user("France?", 2), said("Paris"), user("Italy?", 1), said("Rome")],
    "tools": [SYSTEM, user("Norway?"), said("", "Oslo"), result("Oslo", "Snow"), said("Cold"), *LATER],
    "rounds": [
        *[user("Both?"), said("Looking", "Oslo"), result("Oslo", "Snow")],
        *[said("", "Cairo"), result("Cairo", "Sunny"), said("Mixed")],
    ],
    "parallel": [
        *[user("Both?"), said("", "Oslo", "Cairo"), result("Oslo", "Snow"), result("Cairo", "Sunny")],
        *[said("Mixed"), *LATER],
    ],
}
REASONED = {
    "reasoning": [user("France?"), said("Paris", thought="Seine"), user("Italy?"), said("Rome", thought="Tiber")],
    "reasoned tools": [
        *[user("Norway?"), said("", "Oslo", thought="Fjords"), result("Oslo", "Snow")],
        *[said("Cold", thought="Frozen"), *LATER],
    ],
}

# By a pattern for the beginning of a template's name; the first that fits counts.
REJECTED = {"gptoss": ["parallel"], "llama3_1_v2": [], "llama3_1": ["parallel"], "llama3_2": ["parallel"], "": []}
DROP_TEXT_OF_CALLS = ("llama3_1", "llama3_2", "muse_glimmer")
THINKING = {
    "deepseekv3_v[56]": {"thinking": True},
    "mistral_large|mistral_medium": {"reasoning_effort": "high"},
    "": {},
}
ENDS = {  # of an answer, and of a call where that has another
    "cohere2": ["<|END_RESPONSE|>"],
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "gemma4_v[26]": ["<turn|>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm.*training": ["<|user|>", "<|observation|>"],
    "olmo3_instruct.*training": ["<|im_end|>"],
    "glm|olmo": ["<|endoftext|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
IMAGE_TOKENS = {
    "qwen2_5_vl|qwen3_vl|qwen3_[568]": "<|image_pad|>",
    "gemma3": "<start_of_image>",
    "gemma4|diffusion_gemma|glm5_3_flash": "<|image|>",
    "idefics|smolvlm|llava|lfm2_2_5_vl": "<image>",
    "deepseekv4": "<｜deepseek_image｜>",  # noqa: RUF001
    "inkling": "<|unused_200054|>",
    "mistral_large|mistral_medium": "[IMG]",
    "muse": "<|patch|>",
    "": None,
}


def entry(table, name):
    return next(value for pattern, value in table.items() if re.match(pattern, name))


def parts(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def words(message):
    """What a message says, in words that no other has."""
    texts = [part["text"] for part in parts(message["content"]) if part.get("text")]
    return texts + [call["function"]["arguments"]["city"] for call in message.get("tool_calls", ())]


def reworded(messages, tools, calls, listed, folded):
    """As docs/reference/templates.md says that a template gets what it has no place for."""
    messages, found = [dict(one) for one in messages], []
    if listed and tools:
        system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
        messages.insert(0, {"role": "system", "content": f"{system}You can call these tools:\n{json.dumps(tools)}"})
    if folded and messages[0]["role"] == "system":
        messages[:2] = [user(messages[0]["content"] + "\n\n" + messages[1]["content"])]
    for one in messages:
        if calls == "quoted" and "tool_calls" in one:
            functions = (call["function"] for call in one["tool_calls"])
            quoted = [function | {"arguments": json.dumps(function["arguments"])} for function in functions]
            one["tool_calls"] = [call | {"function": f} for call, f in zip(one["tool_calls"], quoted, strict=True)]
        if calls in ("written", "joined"):
            written = [json.dumps(call["function"]) for call in one.pop("tool_calls", ())]
            one["content"] = "\n".join(filter(None, [one["content"], *written])) if written else one["content"]
            if one["role"] == "tool" and calls == "joined" and found[-1]["role"] == "user":
                one["content"] = found.pop()["content"] + "\n" + one["content"]
            one["role"] = one["role"].replace("tool", "user")
        found.append(one)
    return found, None if listed else tools


class Case:
    """One template with one setting."""

    def __init__(self, name, thinking, source=None):
        self.name, self.thinking, self.source = name, thinking, source or published.source(name)
        self.processor = self.tokenizer = published.tokenizer_for(name)
        if token := entry(IMAGE_TOKENS, name):
            if token not in self.tokenizer.get_added_vocab():
                self.tokenizer.add_tokens([token], special_tokens=True)
            images = tf.CLIPImageProcessor(size={"height": 16, "width": 16}, do_center_crop=False)
            self.processor = tf.LlavaProcessor(images, self.tokenizer, 8, image_token=token)
        options = ChatOptions(template=self.source, thinking=thinking)
        self.tokeniser, self.sees = Tokeniser(self.processor, Family("", {}, ()), options), bool(token)

    def shaped(self, messages):
        """A model that sees is given parts."""
        keep = [not self.sees or one["role"] == "tool" or not one["content"] for one in messages]
        return [m if same else m | {"content": parts(m["content"])} for m, same in zip(messages, keep, strict=True)]

    def published(self, messages, tools, prompt):
        variables = {"enable_thinking": bool(self.thinking), **(entry(THINKING, self.name) if self.thinking else {})}
        variables |= {"chat_template": self.source, "add_generation_prompt": prompt, "tokenize": False}
        clock = mock.patch("transformers.utils.chat_template_utils.datetime", Clock)
        with clock, suppress(jinja2.TemplateError, TypeError):
            return self.tokenizer.apply_chat_template(self.shaped(messages), tools, **variables)
        return ""

    def saved(self, messages, tools, prompt):
        options = {"tools": tools, "add_generation_prompt": prompt, "tokenize": False}
        return self.tokenizer.apply_chat_template(self.shaped(messages), **options)

    def least_rewording(self, messages, tools):
        """With which the published template shows all that the last answer depends on."""
        wanted = [w for one in messages[:-1] for w in words(one) if one["role"] != "assistant" or w != one["content"]]
        for way in itertools.product(("own", "quoted", "written", "joined"), (False, True), (False, True)):
            text = self.published(*reworded(messages[:-1], tools, *way), True)
            text = re.sub(r"(Oslo|Cairo)0+", "", text)  # the calls' ids
            if all(word in text for word in [*wanted, *["Forecasts"] * bool(tools)]):
                return way
        raise AssertionError("no wording shows everything")

    def ids(self, text):
        pictures = [Image.new("RGB", (16, 16))] * text.count(self.processor.image_token) if self.sees else []
        given = {"images": pictures} if pictures else {}
        return np.ravel(self.processor(text=text, add_special_tokens=False, **given)["input_ids"]).tolist()

    def tokens(self, messages, tools=None):
        count = sum(parts(one["content"]).count(IMAGE) for one in messages)
        conversation = Conversation(read_turns(messages, ChatSource(path="/", format="")), tools or [])
        return self.tokeniser(conversation, [Picture(str(at), b"", 16, 16) for at in range(count)])

    def trained(self, tokens):
        """Each run of labels, after all the tokens before it."""
        for row in (*tokens.branches, tokens):
            ids = np.where(row.ids < 0, self.tokeniser.image_id or 0, row.ids).tolist()
            for start, stop in np.flatnonzero(np.diff([False, *row.labelled, False])).reshape(-1, 2):
                yield ids[:start], ids[start:stop]

    def check(self, messages):
        tools = TOOLS if any("tool_calls" in one for one in messages) else None
        tokens, answers = (
            self.tokens(messages, tools),
            [at for at, m in enumerate(messages) if m["role"] == "assistant"],
        )
        trained, way = list(self.trained(tokens)), self.least_rewording(messages, tools)
        assert len(trained) == len(answers)
        for at in answers:
            prompt = self.published(*reworded(messages[:at], tools, *way), True)
            assert self.saved(messages[:at], tools, True) == prompt
            asked = self.ids(prompt)
            (labels,) = (labels for before, labels in trained if before == asked)
            text, answer = self.tokenizer.decode(labels), messages[at]
            self.check_answer(text, labels, answer, [one for one in messages if one is not answer], way[0], tokens)
            after = self.saved(messages[: at + 1], tools, False).removeprefix(prompt)
            assert after.lstrip().startswith(text.lstrip())  # SentencePiece decodes no space at a text's beginning
            own = self.published(*reworded(messages[: at + 1], tools, *way), False)
            needed = answer.get("reasoning_content", "</think>" * prompt.endswith("<think>"))
            if own.startswith(prompt) and needed in own[len(prompt) :]:
                assert after.startswith(own[len(prompt) :])
        assert (len(asked), len(tokens.ids)) == (tokens.prompt_length, len(asked) + len(labels))
        assert after_thought(tokens.target) == answer["content"]
        assert self.tokeniser.text(labels[:-1]) == tokens.target
        assert self.tokens(messages[:-1], tools).ids.tolist() == tokens.ids[: len(asked)].tolist()  # as in `predict`

    def check_answer(self, text, labels, answer, others, calls, tokens):
        ends, stops = entry(ENDS, self.name), self.tokeniser.stop_ids
        end = ends[-1] if "tool_calls" in answer and calls == "own" else ends[0]
        assert text.endswith(end) and [at for at, one in enumerate(labels) if one in stops] == [len(labels) - 1]
        dropped = calls == "own" and "tool_calls" in answer and self.name.startswith(DROP_TEXT_OF_CALLS)
        missing = [word for word in [*words(answer), answer.get("reasoning_content", "")] if word not in text]
        assert missing == [answer["content"]] * bool(dropped and answer["content"])
        assert not missing or "text beside a tool call" in tokens.notes[0]
        foreign = [word for one in others for word in [*words(one), one.get("reasoning_content")] if word]
        assert not [word for word in [*foreign, "Forecasts"] if word in text]
        if "tool_calls" not in answer:
            thought, written = answer.get("reasoning_content"), self.tokeniser.text(labels[:-1])
            pattern = rf"(<think>)?\s*{thought}\s*</think>\s*" * bool(thought) + answer["content"]
            assert re.fullmatch(pattern, written)


class Clock(datetime):
    @classmethod
    def now(cls):
        return datetime(2025, 1, 1)


@pytest.mark.parametrize("name", published.TEMPLATES)
def test_each_answer_is_trained_after_the_prompt_that_inference_gives(name):
    usual, rejected = Case(name, None), []
    for title, messages in PLAIN.items():
        try:
            if usual.sees or title != "images":
                usual.check(messages)
        except RecordError as error:
            assert str(error) == "the chat template has no place for several tool calls in one turn"
            rejected.append(title)
    assert rejected == entry(REJECTED, name)
    try:  # without the setting, reasoning is rejected, counted or trained
        notes = usual.tokens(REASONED["reasoning"]).notes
    except RecordError as error:
        assert "set `thinking` to true" in str(error)
    else:
        if notes != ["have reasoning that is left out; `thinking: true` trains on it"]:
            usual.check(REASONED["reasoning"])

    thinking = Case(name, True)
    for messages in (*REASONED.values(), PLAIN["tools"]):
        thinking.check(messages)
    source, thinks = original(thinking.tokeniser.template.source)
    assert thinks and source.rstrip() == original(thinking.source)[0].rstrip()
