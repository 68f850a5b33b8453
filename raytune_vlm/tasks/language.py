"""What the tasks on a stock language model share. Each says only how its records become conversations."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from raytune_vlm.data.images import Picture
from raytune_vlm.data.shards import Row, SampleSet
from raytune_vlm.errors import UserError
from raytune_vlm.lm.branches import answering_for, branches_of, with_answer, with_branches
from raytune_vlm.lm.conversation import Conversation
from raytune_vlm.lm.json_schema import AnswerSchema
from raytune_vlm.lm.pairs import rejected_of
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.lm.spec import ModelSpec
from raytune_vlm.lm.tokens import Tokeniser
from raytune_vlm.models.adapters import with_room_for
from raytune_vlm.models.experts import balance_coefficient
from raytune_vlm.models.families import text_config, token_count
from raytune_vlm.models.files import ADAPTER_FILES, digest_files, earlier_weights
from raytune_vlm.models.footprint import Footprint, count
from raytune_vlm.models.settings import FastSettings, LoraSettings, ModelSettings, Precision
from raytune_vlm.objectives.settings import Grpo
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks import kept_records, resizing, text_rewards
from raytune_vlm.tasks.protocol import Arrays, Batch, BuiltInReward, Placement, Sample, Task
from raytune_vlm.tasks.rewards import Rewarder
from raytune_vlm.tasks.view import Figure, Piece, View, pieces_of

if TYPE_CHECKING:
    from raytune_vlm.lm.model import LanguageModel
    from raytune_vlm.tasks.model import TaskModel


class LanguageTask(Task):
    only_sft = False
    writes_text = True
    takes_json_schema: ClassVar[bool] = False  # whether it holds its targets to one, and scores their fields

    def __init__(self, model: ModelSettings, lora: LoraSettings, fast: FastSettings, options: Any) -> None:
        self._asked_rank, lora = lora.rank, with_room_for(earlier_weights(model)[0], lora)
        super().__init__(model, lora, fast, options)
        self.lm = lm = ModelSpec(model, lora, fast, *self.chat_options())
        self.files, self.family, self.adapter, self.revision = lm.files, lm.family, lm.adapter, lm.files.commit
        if not lm.why_not_packed and (coefficient := balance_coefficient(lm.files.config)):
            self.terms = {**self.terms, "balance": coefficient}

    def chat_options(self) -> tuple[ChatOptions, str]:
        """Those of the tokeniser, and their place in the recipe."""
        return self.options, self.name

    @property
    def tokeniser(self) -> Tokeniser:
        return self.lm.tokeniser

    def check(self) -> list[str]:
        if self.lm.options.json_schema is not None and not self.takes_json_schema:
            raise UserError(f"{self.lm.section}.json_schema: only the task `chat` takes a schema")
        raised = f"The adapter has rank {self.lora.rank}, so the run takes that, with alpha {self.lora.alpha:g}."
        self._rewarders()
        notes = dict.fromkeys(note for objective in self.objectives for note in objective.notes())
        return [*self.lm.check(), *[raised] * (self.lora.rank != self._asked_rank), *notes]

    def _rewarders(self) -> list[Rewarder]:
        return [Rewarder(self, one.rewards) for one in self.objectives if isinstance(one, Grpo)]

    @property
    def keeps_records(self) -> bool:
        return any(not reward.is_built_in for one in self.objectives if isinstance(one, Grpo) for reward in one.rewards)

    def built_in_rewards(self) -> Mapping[str, BuiltInReward]:
        schema, marks = self.lm.options.json_schema, self.tokeniser.template.dialect.marks
        return text_rewards.offered(None if schema is None else AnswerSchema(schema), marks.prompted)

    def fit(self, train: Sequence[SampleSet], others: Sequence[SampleSet]) -> None:
        if self.keeps_records:
            self.record_columns = kept_records.column_names([*train, *others])
        for rewarder in self._rewarders() if train else ():
            rewarder.require_use(train, self.record_columns)

    def check_data(self, images: int) -> None:
        if not images and (part := self._trained_tower()):
            raise UserError(f"model.parts.{part} is to train, but the training data has no images")

    def _trained_tower(self) -> str | None:
        return next((part for part in self.family.towers if self.model.parts.get(part, "frozen") != "frozen"), None)

    def model_key(self) -> str:
        adapter = self.adapter and digest_files(self.adapter, ("*.safetensors", *ADAPTER_FILES))
        return fingerprint(self.files.weights_key, self.files.text_key, adapter, *self.lm.path_key)

    def continue_run(self, model_key: str) -> None:
        current, self.lm = self.lm, self.lm.as_first_released()
        if not current.path_key or self.model_key() != model_key:
            self.lm = current
        self.family = self.lm.family

    def conversation_row(
        self, conversation: Conversation, pictures: list[Picture], name: str = "", rejected: list[Picture] | None = None
    ) -> Row:
        """`rejected` are the pictures of a pair's rejected side, where it has its own."""
        tokens = self.tokeniser(conversation, pictures, rejected)
        shown = {"images": [one.key for one in pictures]} if rejected else {}  # the shard stores both sides'
        grids = [*tokens.grids, *(tokens.rejected.grids if tokens.rejected and rejected else ())]
        kept = tokens.prompt_turns() if self.keeps_records else {}
        return Row(
            columns={**tokens.columns(), **kept, "answers": [tokens.target, *conversation.also_right], **shown},
            size=tokens.size(),
            group=pictures[0].key if pictures else fingerprint(conversation.opening()),  # as it was before shortening
            shared=tokens.shared(),
            images=[*pictures, *(rejected or ())],
            encoded_bytes=self.encoded_bytes(grids),
            id=name or None,
            notes=[*["shortened"] * tokens.shortened, *tokens.notes, *conversation.notes],
        )

    def encoded_bytes(self, grids: Sequence[Sequence[int]]) -> list[int]:
        return [4 * self.family.feature_width(self.files.config) * token_count(grid) for grid in grids]

    def chats(self, samples: Sequence[Sample], training: bool) -> list[Sample]:
        """The samples as they are worded on this visit, with `Tokens.columns` and what `reference` reads."""
        return list(samples)

    def collate(self, samples: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        """For the supervised loss, which a validation set's bad answers are left out of."""
        chats = self.chats(samples, training)
        rows = with_branches([with_answer(one, []) if one.row.get("desirable") is False else one for one in chats])
        return answering_for(len(samples), self.pack(rows, budget, training))

    def pack(self, rows: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        """Batches whose members are these rows of tokens, without their branches."""
        padded = training and not (self.fast.shared_prefix or self.fast.packing)
        batches = self.lm.collate(rows, budget, padded)
        for batch in batches if "balance" in self.terms else ():  # it counts samples, and all tokens in every layer
            batch.weights["balance"] = len(batch.info["lengths"])
            batch.arrays["needed"] = np.arange(batch.arrays["ids"].size)
        return batches

    def filler(self) -> Batch:
        row = {"tokens": [0] * 3, "labelled": [0, 0, 1], "prompt_length": 2, "grids": [], "images": [], "group": 0}
        return self.lm.collate([Sample(row, (), lambda key: b"")], budget=2)[0].as_filler()

    def load(self, placement: Placement) -> "LanguageModel":
        from raytune_vlm.lm import generic, packed

        return (generic.GenericModel if self.lm.why_not_packed else packed.PackedModel)(self.lm, placement)

    def build(self, placement: Placement) -> "TaskModel":
        from raytune_vlm.tasks.language_model import LanguageTaskModel

        return LanguageTaskModel(self.load(placement), self.save_extras, "balance" in self.terms)

    def changes_the_model(self) -> bool:
        """Whether a user's subclass loads or builds it, and so may do anything to its weights and layers."""
        return not all(one.__module__.startswith("raytune_vlm.") for one in (self.load, self.build))

    def save_extras(self, folder: str) -> None:
        """Write what the task keeps beside the weights."""

    def pieces(self, ids: Sequence[int], labelled: Sequence[bool]) -> list[Piece]:
        image = self.tokeniser.image_id  # an image on the generic path keeps its processor's own ids
        return pieces_of([-1 if one == image else one for one in ids], labelled, self.tokeniser.tokenizer.decode)

    def branch_texts(self, sample: Sample) -> dict[str, Sequence[Piece]]:
        rows = (branch.row for branch in branches_of(sample))
        return {f"Branch {at}": self.pieces(row["tokens"], row["labelled"]) for at, row in enumerate(rows, 1)}

    def passages(self, chat: Sample) -> dict[str, Sequence[Piece]]:
        """All of a chat's rows, under titles that say what its feedback is."""
        row, others = chat.row, [one.row for one in rejected_of(chat)]
        title = {True: "Labelled good", False: "Labelled bad", None: "Chosen" if others else "Tokens"}
        rejected = {
            f"Rejected, branch {at}" if at else "Rejected": self.pieces(one["tokens"], one["labelled"])
            for at, one in enumerate(others)
        }
        own = {title[row.get("desirable")]: self.pieces(row["tokens"], row["labelled"])}
        return {**own, **self.branch_texts(chat), **rejected}

    def as_seen(self, figures: Sequence[Figure]) -> list[Figure]:
        """All of one sample's images, each with the size that the processor gives it."""
        return [resizing.as_seen(figure, self.tokeniser, len(figures)) for figure in figures]

    def view(self, sample: Sample) -> View:
        row = sample.row
        figures = self.as_seen([Figure(sample.image(key)) for key in row["images"]])
        for keys in (one.row["images"] for one in rejected_of(sample)[:1]):
            others = self.as_seen([Figure(sample.image(key), caption="With the rejected answer") for key in keys])
            figures += [figure for key, figure in zip(keys, others, strict=True) if key not in row["images"]]
        trained = sum(sum(one.row["labelled"]) for one in with_branches([sample]))
        return View(figures, self.passages(sample), {"tokens": len(row["tokens"]), "trained": trained})

    def show_prompt(self, chat: Sample) -> View:
        row = chat.row
        prompt = self.tokeniser.decode([one for one in row["tokens"][: row["prompt_length"]] if one >= 0])
        return View([Figure(chat.image(key)) for key in row["images"]], {"Prompt": [Piece(prompt)]})

    def illustrate_rollouts(self, sample: Sample, answers: Sequence[str]) -> View:
        return self.show_prompt(self.chats([sample], training=True)[0])

    def footprint(self) -> Footprint:
        from raytune_vlm.models import loading, tuning

        skeleton, selection = self.lm.skeleton()
        quantised = loading.count_quantisable(skeleton, self.family) if self.model.quantization else 0
        tuning.apply(skeleton, selection, self.lora)
        return Footprint(*count(skeleton.parameters()), self.lm.activations(skeleton), quantised)

    def why_not_sharded(self) -> str | None:
        reason = f"stage 3 needs an image-text model's fast paths, but {self.lm.why_not_packed}"
        return reason if self.family.generic else None

    def overflows_fp16(self) -> bool:
        return "gemma" in self.files.config.get("model_type", "")

    def why_not_frozen(self) -> str | None:
        part = self._trained_tower()
        return "the model runs on the generic path" if self.family.generic else part and f"the {part} part trains"

    def why_lower_layers_vary(self) -> str | None:
        """Why frozen layers would not give the same for a sample again, or have to run all the same."""
        config = text_config(self.files.config)
        if self.changes_the_model():
            return "this task builds a model of its own"
        if self.model.parts.get("embeddings", "frozen" if self.lora.rank else "full") != "frozen":
            return "the embeddings train"
        if any(value for key, value in config.items() if key.endswith(("dropout", "pdrop", "jitter_noise"))):
            return "they have dropout"
        if "balance" in self.terms:
            return "the balance of their experts is part of the loss"
        if any(isinstance(one, Grpo) for one in self.objectives):
            return "rollouts are new at every step"
        if type(self).chats != LanguageTask.chats:
            return "this task words a sample anew on every visit"
        return self.why_not_frozen()

    def encoder_key(self, precision: Precision) -> str:
        return fingerprint(self.files.weights_key, self.files.text_key, self.model.processor, precision)

    def pixels(self, image: bytes) -> Arrays:
        return self.lm.pixels(image)

    def build_encoder(self, placement: Placement) -> Callable[[Sequence[Arrays]], list[Arrays]]:
        from raytune_vlm.lm.encoder import FrozenEncoder

        return FrozenEncoder(self.lm, placement)

    def export(self, weights: str, folder: str, merge: bool) -> float:
        from raytune_vlm.lm.export import export
        from raytune_vlm.models.exporting import ON_CPU, with_weights

        error = export(self.lm, with_weights(self.build(ON_CPU)).net, weights, folder, merge)
        self.save_extras(folder)
        return error

    def finish_export(self, folder: str, precision: Precision | None) -> list[str]:
        from raytune_vlm.lm.export import finish

        return finish(self.lm, folder, precision)
