"""Turns a conversation into token ids and labels, within the length limit."""

import functools
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa

from raytune_vlm.data.fields import check_characters
from raytune_vlm.data.images import Picture
from raytune_vlm.data.video import Clip
from raytune_vlm.errors import RecordError
from raytune_vlm.lm.conversation import Conversation, Image, Text, Video
from raytune_vlm.lm.processor_inputs import ProcessorInputs
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.template import VIDEO, Template
from raytune_vlm.lm.video import ClipInputs
from raytune_vlm.models.families import Family, token_count

_KEEP_CHARACTERS = 64  # of a prompt text that is being shortened
_MAX_CHARACTERS = 10_000_000
SCHEMA = pa.schema(
    {
        "tokens": pa.list_(pa.int32()),
        "labelled": pa.list_(pa.bool_()),
        "prompt_length": pa.int32(),
        "grids": pa.list_(pa.list_(pa.int32())),
        "answers": pa.list_(pa.string()),
        "weights": pa.list_(pa.float32()),
    }
)


class TooLong(RecordError):
    """A sample is over the length limit."""


@dataclass
class Tokens:
    ids: np.ndarray  # image k's tokens are -(k + 1)
    labelled: np.ndarray
    prompt_length: int
    grids: list[tuple[int, ...]]  # rows and columns; of a clip, then each step's place in time
    target: str
    shortened: bool = False
    weights: list[float] | None = None  # of the labelled tokens, where they are not all 1
    notes: Sequence[str] = ()

    def columns(self) -> dict[str, Any]:
        """What the collator needs of a row, beside its images and group."""
        lists = {"tokens": self.ids.tolist(), "labelled": self.labelled.tolist()}
        lists |= {"weights": self.weights} if self.weights else {}
        return {**lists, "prompt_length": self.prompt_length, "grids": self.grids}

    def shared(self) -> int:
        """How many tokens come before the first image's end or, without one, before the first answer."""
        places = np.flatnonzero(self.ids == -1)
        return int(places[-1]) + 1 if len(places) else int(self.labelled.argmax()) or len(self.ids)


class Tokeniser:
    def __init__(
        self, processor: Any, family: Family, options: ChatOptions, section: str = "chat", config: Any = None
    ) -> None:
        self.processor, self.family, self.options, self.section = processor, family, options, section
        self.template = Template(processor, options.template, family.bare_template, options.special_tokens)
        self.clips = ClipInputs(processor, family, config)
        self.tokenizer = self.template.tokenizer
        processor.chat_template = self.tokenizer.chat_template = self.template.source  # so that it is saved too
        self.stop_ids: list[int] = self.tokenizer.convert_tokens_to_ids(self.template.end_tokens)
        token = self.template.image_token
        self.image_id = self.tokenizer.convert_tokens_to_ids(token) if token else None
        self.expansion = functools.lru_cache(4096)(self._expand)
        self.generic = ProcessorInputs(processor) if family.generic else None
        spelled = family.generic or family.image_text_merges
        self._spellings = functools.lru_cache(4096)(ProcessorInputs(processor).spellings) if spelled else None
        bos = self.tokenizer.bos_token_id
        self._bos = bos if family.bare_template and self.tokenizer("")["input_ids"][:1] == [bos] else None

    def pixels(self, image: PIL.Image.Image) -> dict[str, np.ndarray]:
        made = self.processor(text=self.template.image_token, images=[image], return_tensors="pt")
        return {name: made[name].numpy() for name in self.family.pixel_inputs}

    def text(self, ids: Sequence[int]) -> str:
        """Without special tokens, but for those that the recipe keeps."""
        runs = itertools.groupby(ids, lambda one: self.tokenizer.convert_ids_to_tokens(one) in self.template.kept)
        return "".join(self.tokenizer.decode(list(run), skip_special_tokens=not kept) for kept, run in runs).strip()

    def _expand(self, width: int, height: int) -> tuple[np.ndarray, tuple[int, int]]:
        """What the processor puts in place of an image of this size."""
        blank = PIL.Image.new("RGB", (width, height))
        try:
            made = self.processor(text=self.template.image_token, images=[blank], add_special_tokens=False)
        except ValueError as error:
            raise RecordError(f"the processor refuses an image of {width}x{height}: {error}") from None
        ids = np.asarray(made["input_ids"][0])
        return ids, self.family.grid(made, int((ids == self.image_id).sum()))

    def resized(self, size: Sequence[int]) -> Sequence[int]:
        """The width and height at which Qwen-VL sees an image. Other families have no one such size."""
        if not self.family.grid_positions:
            return size
        images = self.processor.image_processor
        return [cells * images.patch_size * images.merge_size for cells in self.expansion(*size)[1][::-1]]

    def _encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Token ids, and the characters each covers."""
        spelled = self.template.reveal(text)
        pieces = [text] if spelled == text else re.split(f"({self.template.special.pattern})", text)
        ids, offsets, start = [], [], 0
        for at, piece in enumerate(pieces):  # odd pieces are the template's own special tokens
            encoded = self.tokenizer(
                spelled[start : start + len(piece)],
                add_special_tokens=False,
                return_offsets_mapping=True,
                split_special_tokens=spelled != text and at % 2 == 0,
                verbose=False,
            )
            ids += encoded["input_ids"]
            offsets += [(start + low, start + high) for low, high in encoded["offset_mapping"]]
            start += len(piece)
        return np.array(ids), np.array(offsets)

    def _tokenise(self, conversation: Conversation, media: Sequence[Picture]) -> Tokens:
        rendered, pictures = self.template.render(conversation), [one for one in media if not isinstance(one, Clip)]
        if self.image_id is not None and (shown := rendered.text.count(self.processor.image_token)) != len(pictures):
            raise RecordError(f"the chat template shows {shown} of its {len(pictures)} image(s)")
        clips = {at: self.clips.spelling(one) for at, one in enumerate(media) if isinstance(one, Clip)}
        if clips and (shown := rendered.text.count(VIDEO)) != len(clips):
            raise RecordError(f"the chat template shows {shown} of its {len(clips)} video(s)")
        if clips:  # their text can merge with the text around it, so it is encoded in place
            rendered = rendered.spelled_out(VIDEO, [text for text, _ in clips.values()])
        if self._spellings:  # and so is an image's on the generic path
            sizes = tuple((picture.width, picture.height) for picture in pictures)
            rendered, media = rendered.spelled_out(self.processor.image_token, self._spellings(sizes)), ()
        ids, offsets = self._encode(rendered.text)
        if self._bos not in (None, ids[0]):
            ids, offsets = np.insert(ids, 0, self._bos), np.insert(offsets, 0, 0, axis=0)
        weights = np.zeros(len(ids), np.float32)
        for start, stop, weight in rendered.spans:
            weights[(offsets[:, 1] > start) & (offsets[:, 0] < stop)] = weight
        weights[0] = 0
        ids, widths, grids = self._with_media(ids, media, {at: grid for at, (_, grid) in clips.items()})
        if self._spellings and not self.generic:
            ids, grids = self.family.number_images(self.processor, ids, self._spellings(sizes))
        weights, prompt_length = np.repeat(weights, widths), int(widths[offsets[:, 1] <= rendered.prompt_end].sum())
        if rendered.spans and not weights.any():
            raise RecordError("it has no token to learn from")
        end = np.flatnonzero(weights)[-1] + 1 if rendered.spans else len(ids)  # what follows teaches nothing
        uneven = weights[weights > 0].tolist() if (weights % 1).any() or weights.max() > 1 else None
        return Tokens(
            ids[:end], weights[:end] > 0, prompt_length, grids, rendered.target, False, uneven, rendered.notes
        )

    def _with_media(
        self, ids: np.ndarray, media: Sequence[Picture], clips: dict[int, tuple[int, ...]]
    ) -> tuple[np.ndarray, np.ndarray, list[tuple[int, ...]]]:
        """The ids with each image's mark expanded, how many each of the old ones became, and the grids."""
        slots = np.flatnonzero((ids == self.image_id) | (ids == (self.clips.token_id if clips else self.image_id)))
        widths, grids, expansions = np.ones(len(ids), int), [], {}
        for at, one in enumerate(media):
            if grid := clips.get(at):
                ids[slots[: token_count(grid)]], slots = -at - 1, slots[token_count(grid) :]
            else:
                expansion, grid = self.expansion(one.width, one.height)
                expansions[slots[0]] = np.where(expansion == self.image_id, -at - 1, expansion)
                widths[slots[0]], slots = len(expansion), slots[1:]
            grids.append(grid)
        ids, stops = np.repeat(ids, widths), np.cumsum(widths)
        for slot, expansion in expansions.items():
            ids[stops[slot] - len(expansion) : stops[slot]] = expansion
        return ids, widths, grids

    def __call__(self, conversation: Conversation, pictures: Sequence[Picture]) -> Tokens:
        _check(conversation, pictures, self.image_id is not None)
        tokens = self._tokenise(conversation, pictures)
        whole, options = tokens, self.options
        while True:
            over, over_prompt = len(tokens.ids) - options.max_length, 0
            if options.max_prompt_length:
                over_prompt = tokens.prompt_length - options.max_prompt_length
            if (excess := max(over, over_prompt)) <= 0:
                return tokens
            if options.overlong == "reject" or not (shorter := self._shorten(conversation, excess)):
                what, key = (f"it has {len(whole.ids)}", "max_length")
                if over <= 0:
                    what, key = f"its prompt has {whole.prompt_length}", "max_prompt_length"
                raise TooLong(f"{what} tokens and cannot be made to fit {self.section}.{key}, {getattr(options, key)}")
            conversation = shorter
            tokens = replace(self._tokenise(conversation, pictures), shortened=True)

    def _shorten(self, conversation: Conversation, excess: int) -> Conversation | None:
        candidates = [
            (part.body, len(part.text), at, place, part)
            for at, turn in enumerate(conversation.turns)
            for place, part in enumerate(turn.parts)
            if turn.role != "assistant" and isinstance(part, Text)
            if len(part.text) > (0 if part.body else _KEEP_CHARACTERS + 1)
        ]
        if not candidates:
            return None
        *_, at, place, part = max(candidates, key=lambda candidate: candidate[:4])
        starts = [*self._encode(part.text)[1][:, 0], len(part.text)]
        kept = max(len(starts) - 1 - excess, 0)
        if part.body:
            text = part.text[: min(starts[kept], len(part.text) - 1)]
        else:  # the instruction is usually at one end and the question at the other
            head = max(starts[kept // 2], _KEEP_CHARACTERS // 2)
            tail = min(starts[-1 - (kept - kept // 2)], len(part.text) - _KEEP_CHARACTERS // 2)
            head = min(head, len(part.text) - _KEEP_CHARACTERS // 2 - 2)
            text = part.text[:head] + " " + part.text[max(tail, head + 2) :]
        turns = [replace(turn, parts=list(turn.parts)) for turn in conversation.turns]
        turns[at].parts[place] = replace(part, text=text)
        return replace(conversation, turns=turns)


def _check(conversation: Conversation, pictures: Sequence[Picture], takes_images: bool) -> None:
    if pictures and not takes_images:
        raise RecordError("it has an image or a video, and the model reads only text")
    for turn in conversation.turns:
        text = "".join(part.text for part in turn.parts if isinstance(part, Text))
        if len(text) > _MAX_CHARACTERS:
            raise RecordError(f"a turn is over the limit of {_MAX_CHARACTERS:,} characters")
        if turn.role == "assistant" and any(isinstance(part, Image | Video) for part in turn.parts):
            raise RecordError("an assistant turn holds an image or a video")
        if turn.role == "assistant" and not text.strip() and not turn.calls:
            raise RecordError("an assistant turn is empty")
        check_characters(text + json.dumps([turn.role, turn.calls, turn.extras], ensure_ascii=False, default=str))
    check_characters(json.dumps([conversation.tools, conversation.also_right], ensure_ascii=False, default=str))
