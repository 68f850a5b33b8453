"""Turns a conversation into token ids and labels, within the length limit."""

import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import PIL.Image
import pyarrow as pa

from raytune_vlm.data.fields import check_characters
from raytune_vlm.data.images import Picture
from raytune_vlm.data.video import Clip
from raytune_vlm.errors import EmptyRecord, RecordError
from raytune_vlm.lm import image_forms, shortening
from raytune_vlm.lm.branches import BRANCH
from raytune_vlm.lm.conversation import Conversation, Image, Text, Turn, Video
from raytune_vlm.lm.pairs import REJECTED
from raytune_vlm.lm.processor_inputs import ProcessorInputs
from raytune_vlm.lm.rows import EncodedRow, RowEncoder
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.special_tokens import STAND_INS, VIDEO
from raytune_vlm.lm.template import Rendered, Template
from raytune_vlm.lm.video import ClipInputs
from raytune_vlm.models.families import Family, token_count

_MANY_ANSWERS, _LONG_TEXT = 8, 100_000  # from which a conversation is first fitted in a cheaper way
_MAX_CHARACTERS = 10_000_000
SCHEMA = pa.schema(
    {
        "tokens": pa.list_(pa.int32()),
        "labelled": pa.list_(pa.bool_()),
        "prompt_length": pa.int32(),
        "grids": pa.list_(pa.list_(pa.int32())),
        "answers": pa.list_(pa.string()),
        "weights": pa.list_(pa.float32()),
        "branches": pa.list_(BRANCH),
        "rejected": REJECTED,
        "rejected_answer": pa.string(),
        "desirable": pa.bool_(),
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
    turn: int = 0  # how many turns come before its last answer
    media: int = 0  # how many images and clips it shows; on the generic path they have no grids
    branches: Sequence["Tokens"] = ()  # earlier answers whose prompts or words differ from the history in `ids`
    prompt: Sequence[Turn] = ()  # the turns before its last answer

    def prompt_turns(self) -> dict[str, str]:
        """The column from which a user's reward gets its `prompts`."""
        return {"prompt_turns": json.dumps([turn.message() for turn in self.prompt], default=str)}

    rejected: "Tokens | None" = None  # the other side of a pair
    images: list[str] | None = None  # of a rejected side with images of its own: their keys
    desirable: bool | None = None

    def columns(self) -> dict[str, Any]:
        """What the collator needs of a row, beside its images and group."""
        lists = {"tokens": self.ids.tolist(), "labelled": self.labelled.tolist()}
        lists |= {"weights": self.weights} if self.weights else {}
        branches = {"branches": list(map(self._stored, self.branches))} if self.branches else {}
        return {**lists, "prompt_length": self.prompt_length, "grids": self.grids, **branches, **self.feedback()}

    def feedback(self) -> dict[str, Any]:
        """The columns of a pair's rejected side, or of a label."""
        if not (other := self.rejected):
            return {} if self.desirable is None else {"desirable": self.desirable}
        rows = list(map(self._stored, [other, *other.branches]))
        side = {"rows": rows, "images": other.images, "grids": other.grids}
        return {"rejected": side, "rejected_answer": other.target}

    def rows(self) -> list["Tokens"]:
        """Itself and its branches, and then those of its rejected side."""
        return [self, *self.branches, *(self.rejected.rows() if self.rejected else ())]

    def _reused(self, branch: "Tokens") -> int:
        most = min(int(branch.labelled.argmax()), len(self.ids))
        return int(np.append(self.ids[:most] != branch.ids[:most], True).argmax())

    def _stored(self, branch: "Tokens") -> dict[str, Any]:
        reused = self._reused(branch)
        own = {"reused": reused, "tokens": branch.ids[reused:].tolist(), "labelled": branch.labelled[reused:].tolist()}
        return own | {"prompt_length": branch.prompt_length, "weights": branch.weights, "media": branch.media}

    def size(self) -> int:
        """How many tokens a pack holds for it."""
        return len(self.ids) + sum(len(branch.ids) - self._reused(branch) for branch in self.rows()[1:])

    def shared(self) -> int:
        """How many tokens come before the first image's end or, without one, before the first answer."""
        places = np.flatnonzero(self.ids == -1)
        return int(places[-1]) + 1 if len(places) else int(self.labelled.argmax()) or len(self.ids)


class Tokeniser:
    def __init__(
        self, processor: Any, family: Family, options: ChatOptions, section: str = "chat", config: Any = None
    ) -> None:
        self.processor, self.family, self.options, self.section = processor, family, options, section
        self.template = Template(
            processor, options.template, family.bare_template, options.special_tokens, options.thinking
        )
        self._rows = RowEncoder(self.template)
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
        other = image_forms.pixels_among_others(self.processor, image) if self.family.lone_images_differ else {}
        return {name: made[name].numpy() for name in self.family.pixel_inputs} | other

    def text(self, ids: Sequence[int], cut_off: bool = False) -> str:
        """An answer, with no special tokens but those that the recipe keeps and those that mark its calls."""
        dialect = self.template.dialect
        return dialect.marks.readable(self.decode(ids, dialect.answer_tokens), cut_off)

    def decode(self, ids: Sequence[int], shown: frozenset[str] = frozenset()) -> str:
        """Without special tokens, but for these and those that the recipe keeps."""
        shown |= self.template.kept
        runs = itertools.groupby(ids, lambda one: self.tokenizer.convert_ids_to_tokens(one) in shown)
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

    def _spelled_out(self, rendered: Rendered, media: Sequence[Picture]) -> Rendered:
        """A clip's text can merge with the text around it, so it is encoded in place. So is a generic image's."""
        pictures, clips = ([one for one in media if isinstance(one, Clip) == wanted] for wanted in (False, True))
        if self.image_id is not None and (shown := rendered.text.count(self.processor.image_token)) != len(pictures):
            raise RecordError(f"the chat template shows {shown} of its {len(pictures)} image(s)")
        if clips:
            spellings = [self.clips.spelling(cast(Clip, clip))[0] for clip in clips]
            if (shown := rendered.text.count(VIDEO)) != len(clips):
                raise RecordError(f"the chat template shows {shown} of its {len(clips)} video(s)")
            rendered = rendered.spelled_out(VIDEO, spellings)
        if self._spellings:
            sizes = tuple((picture.width, picture.height) for picture in pictures)
            rendered = rendered.spelled_out(self.processor.image_token, self._spellings(sizes))
        return rendered

    def _tokenise(self, conversation: Conversation, media: Sequence[Picture]) -> Tokens:
        last = self.template.render(conversation)
        counts = (sum(not isinstance(part, Text) for part in turn.parts) for turn in conversation.turns)
        shown = [media[:count] for count in itertools.accumulate(counts, initial=0)]  # before each turn
        shown[last.turn] = media
        rows = self._rows([self._spelled_out(one, shown[one.turn]) for one in [*last.earlier, last]])
        own, *branches = (self._tokens(row, shown[row.last.turn]) for row in rows)
        return replace(own, branches=branches[::-1], prompt=conversation.turns[: own.turn])

    def _tokens(self, row: EncodedRow, media: Sequence[Picture]) -> Tokens:
        rendered, ids, offsets = row.last, row.ids.copy(), row.offsets
        if self._bos not in (None, ids[0]):
            ids, offsets = np.insert(ids, 0, self._bos), np.insert(offsets, 0, 0, axis=0)
        weights = np.zeros(len(ids), np.float32)
        for start, stop, weight in row.spans:
            weights[(offsets[:, 1] > start) & (offsets[:, 0] < stop)] = weight
        weights[0] = 0
        clips = {at: self.clips.spelling(one)[1] for at, one in enumerate(media) if isinstance(one, Clip)}
        ids, widths, grids = self._with_media(ids, () if self._spellings else media, clips)
        if self._spellings and not self.generic:
            spellings = self._spellings(tuple((one.width, one.height) for one in media))
            ids, grids = self.family.number_images(self.processor, ids, spellings)
        weights, prompt_length = np.repeat(weights, widths), int(widths[offsets[:, 1] <= rendered.prompt_end].sum())
        if rendered.spans and not weights.any():
            raise RecordError("it has no token to learn from")
        end = np.flatnonzero(weights)[-1] + 1 if rendered.spans else len(ids)  # what follows teaches nothing
        uneven = weights[weights > 0].tolist() if (weights % 1).any() or weights.max() > 1 else None
        about = rendered.target, False, uneven, rendered.notes, rendered.turn, len(media)
        return Tokens(ids[:end], weights[:end] > 0, prompt_length, grids, *about)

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
                if self.family.lone_images_differ:
                    expansion, grid = image_forms.expansion(self.processor, expansion, len(media))
                expansions[slots[0]] = np.where(expansion == self.image_id, -at - 1, expansion)
                widths[slots[0]], slots = len(expansion), slots[1:]
            grids.append(grid)
        ids, stops = np.repeat(ids, widths), np.cumsum(widths)
        for slot, expansion in expansions.items():
            ids[stops[slot] - len(expansion) : stops[slot]] = expansion
        return ids, widths, grids

    def _both(self, conversation: Conversation, pictures: Sequence[Picture], others: Sequence[Picture]) -> Tokens:
        tokens = replace(self._tokenise(conversation, pictures), desirable=conversation.desirable)
        if not conversation.rejected:
            return tokens
        rejected, keys = self._tokenise(conversation.rejected, others), [one.key for one in others]
        rejected.images = None if keys == [one.key for one in pictures] else keys
        sides = [[row.ids.tolist() for row in (side, *side.branches)] for side in (tokens, rejected)]
        if sides[0] == sides[1] and rejected.images is None:
            raise EmptyRecord("its chosen and rejected answers are the same")
        return replace(tokens, rejected=rejected, notes=list(dict.fromkeys([*tokens.notes, *rejected.notes])))

    def __call__(
        self, conversation: Conversation, pictures: Sequence[Picture], rejected: Sequence[Picture] | None = None
    ) -> Tokens:
        """`rejected` are the pictures of a pair's rejected side, where it has its own."""
        others = pictures if rejected is None else rejected
        for side, shown in zip(conversation.sides(), (pictures, others), strict=False):
            _check(side, shown, self.image_id is not None)
        given, conversation = conversation, self._within_reach(conversation)
        was_cut = conversation != given
        if not conversation.rejected and sum(turn.role == "assistant" for turn in conversation.turns) > _MANY_ANSWERS:
            fitted, tokens = self._fitted(shortening.last_answer_only(conversation), pictures, others, was_cut)
            turns = [replace(turn, parts=cut.parts) for turn, cut in zip(conversation.turns, fitted.turns, strict=True)]
            conversation, was_cut = replace(conversation, turns=turns), tokens.shortened
        return self._fitted(conversation, pictures, others, was_cut)[1]

    @functools.cached_property
    def _reach(self) -> int:
        """More characters than any sample that fits can have."""
        return self.options.max_length * max(map(len, self.tokenizer.get_vocab()))

    def _within_reach(self, conversation: Conversation) -> Conversation:
        """Tokenising takes 200 times a text's size in memory, so what cannot be kept is taken out first."""
        longest = max(len(_text_of(turn)) for side in conversation.sides() for turn in side.turns)
        if longest < _LONG_TEXT or longest <= 2 * self._reach:
            return conversation
        cut = conversation if self.options.overlong == "reject" else shortening.within(conversation, self._reach)
        if cut == conversation:
            raise self._too_long(f"a turn has {longest:,} characters", "max_length")
        return cut

    def _too_long(self, what: str, key: str) -> TooLong:
        return TooLong(f"{what} and cannot be made to fit {self.section}.{key}, {getattr(self.options, key)}")

    def _fitted(
        self, conversation: Conversation, pictures: Sequence[Picture], others: Sequence[Picture], was_cut: bool
    ) -> tuple[Conversation, Tokens]:
        whole = tokens = replace(self._both(conversation, pictures, others), shortened=was_cut)
        options = self.options
        while True:
            longest = _longest(tokens)
            over, over_prompt = len(longest.ids) - options.max_length, 0
            if options.max_prompt_length:
                over_prompt = tokens.prompt_length - options.max_prompt_length
            if (excess := max(over, over_prompt)) <= 0:
                return conversation, tokens
            before, shorter = (longest if over >= over_prompt else tokens).turn, None
            if options.overlong != "reject":
                shorter = shortening.shortened(conversation, before, excess, self._token_starts)
            if not shorter and over > 0:
                raise self._too_long(f"it has {len(_longest(whole).ids)} tokens", "max_length")
            if not shorter:
                raise self._too_long(f"its prompt has {whole.prompt_length} tokens", "max_prompt_length")
            conversation = shorter
            tokens = replace(self._both(conversation, pictures, others), shortened=True)

    def _token_starts(self, text: str) -> list[int]:
        return self._rows.encode(text)[1][:, 0].tolist()


def _text_of(turn: Turn) -> str:
    return "".join(part.text for part in turn.parts if isinstance(part, Text))


def _longest(tokens: Tokens) -> Tokens:
    return max(tokens.rows(), key=lambda one: len(one.ids))


def _check_text(text: str) -> None:
    check_characters(text)
    if found := STAND_INS.search(text):
        raise RecordError(f"its text holds U+{ord(found[0]):X}, which Unicode says is not a character")


def _check(conversation: Conversation, pictures: Sequence[Picture], takes_images: bool) -> None:
    if pictures and not takes_images:
        raise RecordError("it has an image or a video, and the model reads only text")
    for turn in conversation.turns:
        if len(text := _text_of(turn)) > _MAX_CHARACTERS:
            raise RecordError(f"a turn is over the limit of {_MAX_CHARACTERS:,} characters")
        if turn.role == "assistant" and any(isinstance(part, Image | Video) for part in turn.parts):
            raise RecordError("an assistant turn holds an image or a video")
        if turn.role == "assistant" and not text.strip() and not turn.calls:
            raise RecordError("an assistant turn is empty")
        _check_text(text + json.dumps([turn.role, turn.calls, turn.extras], ensure_ascii=False, default=str))
    _check_text(json.dumps([conversation.tools, conversation.also_right], ensure_ascii=False, default=str))
