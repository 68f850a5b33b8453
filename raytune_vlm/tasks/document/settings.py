"""The `document` part of the recipe, Cream's keys under `model`, and what a document source may say."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from raytune_vlm.data.settings import Source
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.models.settings import ModelSettings
from raytune_vlm.settings import NOT_IN_SHARDS, PATH, Location, Settings

Exercise = Literal["qa", "question", "caption", "masked", "highlighted", "read"]
Level = Literal["word", "phrase", "line", "paragraph"]
Span = tuple[PositiveInt, PositiveInt]
_FEW = (2, 4)


class Selection(Settings):
    """How the words to paint over are chosen."""

    levels: dict[Level, PositiveFloat] | None = Field(None, min_length=1)
    """Weights of `word`, `phrase`, `line` and `paragraph`. Default: mostly words if masked, phrases if highlighted."""
    words: Span | dict[Level, Span] = _FEW
    """The fewest and the most words in a selection, for all levels or by level."""

    def span(self, level: Level) -> Span:
        return self.words.get(level, _FEW) if isinstance(self.words, dict) else self.words

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if any(fewest > most for fewest, most in map(self.span, get_args(Level))):
            raise ValueError("words must be [fewest, most]")
        return self


class Mix(Settings):
    """What a source's pages are used for."""

    tasks: dict[Exercise, PositiveFloat] = Field({"qa": 1.0}, min_length=1)
    """A name, a list, or weights of `qa`, `question`, `caption`, `masked`, `highlighted` and `read`."""
    masked: Selection = Selection()
    """The words that `masked` hides."""
    highlighted: Selection = Selection()
    """The words that `highlighted` marks."""
    min_words: int = Field(50, ge=1)
    """Pages with fewer words are not used for `masked`, `highlighted` or `read`."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _equal_weights(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        return dict.fromkeys(map(str, names), 1.0) if isinstance(names, list) else value


class DocumentSource(Mix, Source):
    ocr: Annotated[Location | None, PATH] = None
    """For `docvqa`: the folder of OCR files, laid out as the images are. Default: beside the images."""
    fields: dict[str, str] = {}
    """For `docvqa`: your name for a field, such as `{question: query}`."""
    feedback: Annotated[Literal["answers", "pairs", "labels"], NOT_IN_SHARDS] = "answers"  # see `reader_key`
    """For `docvqa`: `pairs` have a `rejected` answer beside the right ones, and `labels` a good or bad `label`."""

    @model_validator(mode="after")
    def _judges_answers(self) -> Self:
        if self.feedback != "answers" and (self.format != "docvqa" or self.tasks.keys() != {"qa"}):
            raise ValueError("`feedback` is on the answers to questions, so it needs `format: docvqa` and `tasks: qa`")
        return self


class DocumentModel(ModelSettings):
    """With a BART, an mBART or a saved Cream as `name`, the model is Cream. The keys below are Cream's alone."""

    vision: Annotated[str | None, PATH] = None
    """The DINOv2 or CLIP model that the image encoder starts from. A saved Cream holds its own."""
    llm: Annotated[str | None, PATH] = None
    """A causal language model that answers from Cream's queries. `lora` applies to it; rank 0 leaves it frozen."""
    pretrained: bool = True
    """`false` starts a new Cream at random: `name` and `vision` give only the sizes and the tokenizer."""
    patch_size: int | None = Field(None, ge=1, le=256)
    """A patch's side in pixels. Default: that of `vision`, whose patch map is resampled for any other."""
    vision_layers: int | None = Field(None, ge=0)
    """Keep the image encoder's first layers; 0 leaves it out. Default: all."""
    aux_layers: int | None = Field(None, ge=0)
    """Keep the auxiliary encoder's first layers; 0 leaves it out. Default: all."""
    decoder_layers: int | None = Field(None, ge=1)
    """Keep the decoder's first layers. Default: all."""
    reading_order: bool | None = None
    """Give the auxiliary encoder each token's place in the word list, as well as its cell. Default: true."""
    queries: int | None = Field(None, ge=1)
    """Vectors that the decoder hands to `llm`. Default: 224."""
    max_patches: int | None = Field(None, ge=1, le=65536)
    """Most patches that a page is cut into. Default: 3,072."""
    max_ocr_tokens: int | None = Field(None, ge=3, le=65536)
    """Most tokens of words and object labels. Default: 1,024."""
    max_text_tokens: int | None = Field(None, ge=32, le=65536)
    """Most tokens in a prompt and its answer together. Default: 128."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """Dropout in the auxiliary encoder and the decoder. Default: 0.1."""

    @field_validator("vision", "llm", mode="before")
    @classmethod
    def _like_name(cls, value: Any, info: ValidationInfo) -> Any:
        return value and ModelSettings.model_validate({"name": value}, context=info.context).name


class DocumentOptions(Settings):
    inputs: Literal["both", "pixels", "ocr"] = "both"
    """What the model is shown of a page. A stock model gets the OCR as text in its prompt."""
    objects: bool = True
    """Show the labels of detected objects with the words."""
    word_dropout: list[Annotated[float, Field(ge=0, le=1)]] = []
    """Shares of a page's OCR words to leave out in training. Each visit draws one, as from `[0, 0, 0.3, 1]`."""
    dropped_words: float = Field(0, ge=0, le=1)
    """Share of the OCR words to leave out of samples that are scored, to see what a worse OCR engine would cost."""
    bare_questions: float | None = Field(None, ge=0, le=1)
    """Share of training questions asked without an instruction. Default: 0.55; 0.125 with `model.llm`; 1 if stock."""
    contrastive: float = Field(0, ge=0)
    """Cream: the coefficient of the contrastive loss between words and their patches."""
    query_loss: float = Field(0, ge=0)
    """With `model.llm`: the coefficient of a loss that has the nth query predict the answer's nth token."""
    overflow: Literal["thin", "cut"] = "thin"
    """Cream: past `model.max_ocr_tokens`, `thin` keeps each word's first token and random others; `cut`, the start."""
    repetition_penalty: float | None = Field(None, ge=1)
    """Cream: holds back tokens that an answer already has. Default: 1.5 with `model.llm`, else 1."""
    chat: ChatOptions = ChatOptions()
    """A stock model's `template`, `max_length` and `overlong`, as in the `chat` task."""
