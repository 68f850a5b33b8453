"""The `gui` part of the recipe, and what a GUI source may say."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from raytune_vlm.data.settings import Source
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.settings import NO_RESULT, NOT_IN_SHARDS, PATH, Location, Settings
from raytune_vlm.tasks.gui.prompts import Prompts

Units = Literal["relative", "thousandths", "pixels"]
BoxOrder = Literal["xyxy", "xywh", "yxyx", "yxhw", "cxcywh"]
Grounding = Literal["text2point", "text2bbox", "point2text", "bbox2text"]
FINDING: tuple[Grounding, ...] = ("text2point", "text2bbox")
HistoryMode = Literal["tttt", "vvvv", "vtvt", "tvtv", "vvtt", "ttvv"]
LAST_SEED = 2**40


class GuiSource(Source):
    images: Location | None = None
    """The folder that image paths start from. Default: `images` beside a `metadata` folder, or the file's folder."""
    fields: dict[str, str] = {}
    """Your name for a field of the format, such as `{instruction: query}`."""
    box: BoxOrder | None = None
    """For `table`: the order of a box's four numbers."""
    units: Units | None = None
    """For `table` and `steps`: what their numbers count. `pixels` are the image file's."""
    turns: int = Field(1, ge=1)
    """For `showui`: above 1, a sample is one conversation about up to this many of a screenshot's elements."""
    task: Grounding | None = None
    """Always this grounding task. Default: drawn from `gui.tasks` in training, and the heaviest in evaluation."""
    action_space: str | None = None
    """For navigation: the name of an action space, instead of the format's own."""
    feedback: Annotated[Literal["answers", "pairs", "labels"], NOT_IN_SHARDS] = "answers"  # see `reader_key`
    """For `table` and `steps`: `pairs` have a rejected answer beside the right one, and `labels` a good or bad one."""


class History(Settings):
    steps: int = Field(4, ge=0)
    """Most earlier steps that a navigation prompt shows."""
    mode: HistoryMode = "tttt"
    """The order of their actions (t) and screenshots (v)."""
    supervised: bool = False
    """With `vtvt`, learn the earlier actions too."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.supervised and self.mode != "vtvt":
            raise ValueError("supervised needs mode vtvt, the only one in which an action follows its own screenshot")
        return self


class Selection(Settings):
    ratio: Annotated[float, NOT_IN_SHARDS] = Field(0, ge=0, le=1)
    """Share of each UI-graph component that flagged layers skip. 0 switches selection off."""
    layers: Annotated[Literal["alternate", "all"] | list[tuple[int, int, bool]], NOT_IN_SHARDS] = "alternate"
    """`alternate` flags layers 2, 4, … but never the last. Or `[first, last, flag]` triples, counted from 1."""
    threshold: float = Field(1, gt=0)
    """Neighbouring cells join a component when their normalised pixels are closer than this."""
    pick: Annotated[Literal["uniform", "random"], NOT_IN_SHARDS] = "uniform"
    """Which of a component's tokens stay. Evaluation always picks uniformly."""
    components: Annotated[Literal["graph", "random"], NOT_IN_SHARDS] = "graph"
    """`random` is an ablation: as many components, with their cells drawn by chance."""
    in_evaluation: Annotated[bool, NOT_IN_SHARDS] = False
    """Skip tokens in evaluation and prediction too."""

    @field_validator("layers")
    @classmethod
    def _ordered(cls, layers: Any) -> Any:
        if isinstance(layers, list) and not all(1 <= first <= last for first, last, _ in layers):
            raise ValueError("each triple is [first, last, flag], with 1 <= first <= last")
        return layers

    def flagged(self, count: int) -> list[int]:
        """The layers that skip tokens, counted from 0, in a decoder of `count`."""
        if isinstance(self.layers, str):
            return list(range(count) if self.layers == "all" else range(1, count - 1, 2))
        flags = {at: flag for first, last, flag in self.layers for at in range(first - 1, min(last, count))}
        return sorted(at for at, flag in flags.items() if flag)


class MiniWob(Settings):
    tasks: list[str] = []
    """MiniWoB tasks, such as `click-button`, to play in a live browser whenever validation is scored."""
    episodes: int = Field(20, ge=1, le=10_000)
    """Of each task, with consecutive seeds."""
    first_seed: int = Field(1_000_000, ge=0, le=2 * LAST_SEED)
    """Keep it clear of the seeds that were trained on. `collect` starts from 0."""
    steps: int = Field(8, ge=1, le=100)
    """Most answers in an episode."""
    seconds: float = Field(3600, gt=0, le=86_400)
    """An episode fails after this long. MiniWoB's own 10 would score the hardware along with the model."""
    wait: float = Field(0, ge=0, le=10)
    """Seconds to wait after each action, for tasks that react late."""
    zoom: float = Field(3, ge=0.5, le=4)
    """Pixels of a screenshot for each of the task's 160 by 210. ShowUI's MiniWoB data has 1."""
    action_space: str = "miniwob"
    """The one that the model is prompted with. CLICK, TAP, TYPE, INPUT and ENTER can be carried out."""
    browsers: Annotated[int, NO_RESULT] = Field(4, ge=1, le=64)
    """Episodes that each worker plays at once. Their screenshots are answered in one batch."""


class GuiOptions(ChatOptions):
    overlong: Literal["shorten", "reject"] = "shorten"
    """`shorten` drops a navigation sample's oldest steps. A drawn conversation always drops turns until it fits."""
    coordinates: Literal["auto"] | Units = "auto"
    """How the model writes positions. `auto`: as its weights were trained here, or else as its family does."""
    tasks: Annotated[dict[Grounding, NonNegativeFloat], NOT_IN_SHARDS] = {"text2point": 1}
    """Weights of `text2point`, `text2bbox`, `point2text` and `bbox2text`."""
    crop: Annotated[tuple[float, float], NOT_IN_SHARDS] = (1, 1)
    """Least and most scale of a grounding screenshot's sides: below 1 crops, above 1 pads. At most 3."""
    image_position: Literal["first", "middle", "last", "random"] = "middle"
    """Where a grounding screenshot goes: before the instruction, before the query, after both, or any of these."""
    vary_prompts: Annotated[bool, NOT_IN_SHARDS] = True
    """Draw a wording from `gui.prompts` in training. Evaluation always takes the first."""
    prompts: Prompts = Prompts()
    prompts_from: Annotated[Literal["model", "recipe"] | Location | None, PATH, NOT_IN_SHARDS] = (
        None  # see `reader_key`
    )
    """Take ShowUI's prompts from a model card: `model` for that of `model.name`, or a Markdown or Python file.
    `recipe` takes only `gui.prompts`. Default: the card that the weights were trained with here, if any."""
    history: History = History()
    selection: Selection = Selection()
    miniwob: Annotated[MiniWob, NOT_IN_SHARDS] = MiniWob()

    def heaviest(self, among: tuple[Grounding, ...] = get_args(Grounding)) -> Grounding:
        return max(among, key=lambda task: self.tasks.get(task, 0))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not any(self.tasks.values()):
            raise ValueError("tasks: give at least one a weight above 0")
        if not 0.05 <= self.crop[0] <= self.crop[1] <= 3:
            raise ValueError("crop is [least, most], between 0.05 and 3")
        return self
