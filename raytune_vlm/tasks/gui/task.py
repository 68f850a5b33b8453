"""The `gui` task. It stores examples, words them anew on every visit, and hands the result to a language model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytune_vlm import storage
from raytune_vlm.data import tables
from raytune_vlm.data.fields import Fields, as_text
from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.shards import Row, SampleSet, read_rows
from raytune_vlm.errors import UserError
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.thoughts import after_thought, without_thoughts
from raytune_vlm.models.families import text_config
from raytune_vlm.models.families.idefics import Idefics
from raytune_vlm.models.settings import FastSettings, LoraSettings, ModelSettings
from raytune_vlm.objectives.settings import Feedback
from raytune_vlm.settings import fingerprint, plug_in_source, suggest
from raytune_vlm.tasks.episodes import Arena, Collection
from raytune_vlm.tasks.gui import answers, card, convention, demo, display, formats, rewards, scores, turns
from raytune_vlm.tasks.gui.collate import mark_kept, visit
from raytune_vlm.tasks.gui.live import arena, collecting, miniwob
from raytune_vlm.tasks.gui.live.agent import Agent
from raytune_vlm.tasks.gui.records import Context, Move, Screen
from raytune_vlm.tasks.gui.rows import SCHEMA, RowMaker
from raytune_vlm.tasks.gui.settings import FINDING, GuiOptions, GuiSource
from raytune_vlm.tasks.gui.views import Viewer
from raytune_vlm.tasks.language import LanguageTask
from raytune_vlm.tasks.protocol import Batch, BuiltInReward, Direction, Placement, Sample, Task
from raytune_vlm.tasks.view import View

if TYPE_CHECKING:
    from raytune_vlm.lm.model import LanguageModel

_READER_VERSION = 2  # raise it when the same record would give another row


class GuiTask(LanguageTask):
    name = "gui"
    Options = GuiOptions
    Source = GuiSource
    schema = SCHEMA
    one_image = True
    question_fields = ("history",)
    metrics: Mapping[str, Direction] = scores.METRICS
    objective_demos = {"grpo": demo.write_grpo_demo}
    options: GuiOptions

    def __init__(self, model: ModelSettings, lora: LoraSettings, fast: FastSettings, options: GuiOptions) -> None:
        super().__init__(model, lora, fast, options)
        self._saved = convention.read(weights := self.adapter or self.files.folder(weights=False))
        usual = self._saved or convention.of_family(self.files.config.get("model_type", ""))
        self.coordinates = usual if options.coordinates == "auto" else options.coordinates
        self._cards: list[dict[str, Any]] = []  # any that words the prompts; as a list, it leaves other keys alone
        self._scores_turns = False
        if found := card.find(options.prompts_from, self.files, convention.saved_card(weights)):
            self._cards, prompts = [found], card.CardPrompts(**dict(options.prompts), card=found)
            self.options = options.model_copy(update={"prompts": prompts})

    def continue_run(self, model_key: str) -> None:
        current = self.lm
        super().continue_run(model_key)
        if self.lm is not current and self.options.coordinates == "auto":
            self.coordinates = self._saved or convention.of_family(self.files.config["model_type"], first_release=True)

    def chat_options(self) -> tuple[ChatOptions, str]:
        """The tokeniser never shortens: cutting a prompt's middle would cut the action space."""
        shared = self.options.model_dump(include=set(ChatOptions.model_fields))
        return ChatOptions(**shared | {"overlong": "reject"}), self.name

    @property
    def viewer(self) -> Viewer:
        images = getattr(self.tokeniser.processor, "image_processor", None)
        if not self.family.generic and getattr(images, "do_center_crop", False):
            raise UserError(
                "model.processor: it would cut the sides off each screenshot; resize instead, "
                "as in {do_center_crop: false, size: {height: 336, width: 336}}"
            )
        return Viewer(self.tokeniser, self.options, self.coordinates)

    def _sees_one_tile(self) -> bool:
        return isinstance(self.family, Idefics) and not self.tokeniser.processor.image_processor.do_image_splitting

    def check(self) -> list[str]:
        selection, layers = self.options.selection, text_config(self.files.config).get("num_hidden_layers", 0)
        if not self.family.towers:
            raise UserError(f"model.name: {self.model.name} reads only text, and a GUI agent has to see")
        if selection.ratio and not (self.family.grid_positions or self._sees_one_tile()):
            raise UserError(
                "gui.selection needs a Qwen-VL model, or SmolVLM with model.processor.do_image_splitting=false, "
                "on its fast paths: only their tokens form one grid"
            )
        if selection.ratio and not selection.flagged(layers):
            raise UserError(f"gui.selection.layers flags none of the model's {layers} layers")
        if self._cards and self.coordinates != "relative":
            raise UserError(
                "gui.prompts_from: ShowUI's prompts ask for positions from 0 to 1; set gui.coordinates=relative"
            )
        lacking = [note for one in self._cards for note in card.notes(one)]
        changed = f"The model was trained on {self._saved} coordinates, and now gets {self.coordinates}."
        return super().check() + lacking + [changed] * (self._saved not in (None, self.coordinates))

    def fit(self, train: Sequence[SampleSet], others: Sequence[SampleSet]) -> None:
        """Keeps the metrics that the scored samples yield. A run that is only scored has no objective to check."""
        super().fit(train, others)
        if train and others:

            def column(name: str) -> Iterator[str]:
                stored = (read_rows(shard.uri, [name]) for one in others for shard in one.shards)
                return (text for table in stored for text in table[0].to_pylist())

            found = scores.names(map(json.loads, column("reference")))
            self._scores_turns = any(map(turns.has_several, column("example")))
            self.metrics = {
                name: way for name, way in self.metrics.items() if name in found or name not in scores.METRICS
            }

    def model_key(self) -> str:
        """Prompts are no part of a row, so they count here: the untuned model's scores depend on them."""
        options = self.options
        asking = options.model_dump(include={"template", "prompts", "image_position", "history"})
        asking |= {} if options.thinking is None else {"thinking": options.thinking}
        selection = options.selection.in_evaluation and options.selection.model_dump()
        return fingerprint(super().model_key(), asking, selection, *self._cards)

    def scores_key(self) -> list[Any]:
        live = self.options.miniwob
        played = [arena.VERSION, miniwob.release(), live.model_dump(exclude={"browsers"})] if live.tasks else []
        return [*super().scores_key(), *played, *["every turn"] * self._scores_turns]

    @classmethod
    def option_metrics(cls, options: GuiOptions) -> dict[str, Direction]:
        return arena.metrics(options.miniwob.tasks)

    def _agent(self) -> Agent:
        if (space := self.options.miniwob.action_space) not in (spaces := self.options.prompts.spaces()):
            raise UserError(f"gui.miniwob.action_space: there is no '{space}'; {suggest(space, spaces)}")
        return Agent(self.options, self._live_row)

    def _live_row(self, move: Move) -> Row:
        context = Context(GuiSource(path="live", format="miniwob"), ImageReader(""), self.options.history.steps)
        return RowMaker(self.viewer, context, self.encoded_bytes).of_move(move)[0]

    def arena(self) -> Arena | None:
        """Its needs are checked here and not in `check`, since a model that only predicts needs no browser."""
        if not (tasks := self.options.miniwob.tasks):
            return None
        miniwob.require_tasks(tasks, "gui.miniwob.tasks")
        return arena.MiniWobArena(self._agent())

    @classmethod
    def collection(cls, folder: str, options: Mapping[str, Any], task: Task | None) -> Collection:
        if task and not isinstance(task, GuiTask):
            raise UserError(f"--model: its task is '{task.name}', and only a `gui` model can play")
        return collecting.collection(folder, options, task._agent() if isinstance(task, GuiTask) else None)

    def reader_key(self, source: Any) -> str:
        """Of the settings that draws use, rows depend only on the heaviest task and on whether tokens are selected."""
        options, tokens = self.options, self.lm.tokens_key(self.options.for_shards())
        drawn = options.heaviest(), bool(options.selection.ratio)
        judged = [source.feedback, options.heaviest(FINDING)] * (source.feedback != "answers")
        more = [*judged, *self._cards, *["every turn"] * (source.turns > 1)]
        return fingerprint(_READER_VERSION, tokens, self.coordinates, plug_in_source(source.format), drawn, *more)

    @classmethod
    def feedback(cls, source: GuiSource) -> Feedback:
        return source.feedback

    def check_source(self, source: Any, labelled: bool) -> None:
        if source.action_space and source.action_space not in (spaces := self.options.prompts.spaces()):
            raise UserError(
                f"action_space: there is no '{source.action_space}'; {suggest(source.action_space, spaces)}"
            )
        formats.check_source(source, labelled)

    def units(self, source: Any, labelled: bool) -> Iterator[tables.Unit]:
        self.check_source(source, labelled)
        return formats.units(source, labelled, self.options.history.steps)

    def read(self, record: Any, source: Any, images: ImageReader, labelled: bool) -> Sequence[Row]:
        fields = Fields(record, source.fields, labelled)
        if not source.images and storage.name(images.folder) == "metadata":  # as ShowUI lays a data set out
            images.folder = storage.join(storage.parent(images.folder), "images")
        context = Context(source, images, self.options.history.steps)
        read = formats.find_format(source.format).read(fields, context)
        maker = RowMaker(self.viewer, context, self.encoded_bytes)
        rows = maker.of_screen(read, labelled) if isinstance(read, Screen) else maker.of_move(read)
        links = [f"episode {read.episode}"] if read.episode else []
        name = as_text(fields.get("id")) or None
        return [replace(row, id=name, links=[*links, *(image.key for image in row.images)]) for row in rows]

    def question(
        self, prompt: str, images: Sequence[str], like: Any, history: Sequence[Any] = ()
    ) -> tuple[dict[str, Any], str]:
        if len(images) != 1:
            raise UserError("a GUI model is asked about exactly one --image")
        if like and (space := formats.action_space_of(like)):
            earlier = {"history": history} if history else {}
            return {"image": images[0], "task": prompt, "action_space": space, **earlier}, "steps"
        if history:
            raise UserError("this model finds elements, and takes no `history`")
        finding = like.task if like and like.task in FINDING else self.options.heaviest(FINDING)
        return {"image": images[0], "instruction": prompt, "grounding_task": finding}, "table"

    def chats(self, samples: Sequence[Sample], training: bool) -> list[Sample]:
        selection = self.options.selection
        selects = bool(selection.ratio) and (training or selection.in_evaluation)
        return [visit(self.viewer, sample, training, selects)[0] for sample in samples]

    def pack(self, rows: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        if not any(one.row.get("kept") for one in rows):
            return super().pack(rows, budget, training)
        batches = self.lm.collate(rows, budget)
        for batch in batches:
            mark_kept(batch, rows)
        return batches

    def load(self, placement: Placement) -> "LanguageModel":
        from raytune_vlm.tasks.gui.model import TokenSkippingModel

        selection = self.options.selection
        return TokenSkippingModel(self.lm, placement, selection) if selection.ratio else super().load(placement)

    def reference(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return json.loads(row["reference"])

    def apart(self, sample: Sample) -> list[Sample]:
        return turns.apart(sample)

    def drawn_references(self, row: Mapping[str, Any]) -> list[dict[str, Any]]:
        reference, is_drawn = self.reference(row), not json.loads(row["example"]).get("grounding", True)
        tasks = [task for task, weight in self.options.tasks.items() if weight] if is_drawn else [reference["task"]]
        return [reference | {"task": task} for task in tasks]

    def built_in_rewards(self) -> Mapping[str, BuiltInReward]:
        return rewards.OFFERED

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        return scores.score(list(map(without_thoughts, predictions)))

    def parsed(self, prediction: Mapping[str, Any]) -> dict[str, Any]:
        return {"actions": answers.on_screenshot(without_thoughts(prediction))}

    def view(self, sample: Sample) -> View:
        chat, _ = visit(self.viewer, sample, training=True, selects=bool(self.options.selection.ratio))
        view = display.view(sample, chat, self.passages(chat))
        return replace(view, figures=self.as_seen(view.figures))

    def illustrate(self, sample: Sample, prediction: Mapping[str, Any]) -> View:
        return display.illustrate(turns.apart(sample)[prediction.get("turn", 1) - 1], without_thoughts(prediction))

    def illustrate_rollouts(self, sample: Sample, answers: Sequence[str]) -> View:
        (chat,) = self.chats([sample], training=True)
        return display.illustrate_rollouts(sample, chat, list(map(after_thought, answers)))

    def sort_key(self, prediction: Mapping[str, Any]) -> tuple[float, ...]:
        return scores.sort_key(without_thoughts(prediction))

    @classmethod
    def write_demo(cls, folder: Path) -> str:
        return demo.write_demo(folder)

    def why_not_frozen(self) -> str | None:
        return "gui.crop changes them on every visit" if self.options.crop != (1, 1) else super().why_not_frozen()

    def save_extras(self, folder: str) -> None:
        convention.write(folder, self.coordinates, self.options.prompts.model_dump())
