"""The `chat` task: joins its formats, tokeniser, collator and model to the protocol."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from raytune_vlm.data import tables
from raytune_vlm.data.fields import Fields, as_text
from raytune_vlm.data.images import ImageReader, Picture, decode
from raytune_vlm.data.shards import Row
from raytune_vlm.errors import UserError
from raytune_vlm.models.families import family_of, feature_width, why_not_packable
from raytune_vlm.models.files import digest_files, earlier_weights, find_model
from raytune_vlm.models.settings import FastSettings, LoraSettings, ModelSettings, Precision
from raytune_vlm.settings import fingerprint, plug_in_source
from raytune_vlm.tasks.chat import formats, scores
from raytune_vlm.tasks.chat.collate import Collator
from raytune_vlm.tasks.chat.conversation import Conversation, Image
from raytune_vlm.tasks.chat.settings import ChatOptions, ChatSource
from raytune_vlm.tasks.chat.tokens import Tokeniser
from raytune_vlm.tasks.footprint import Activations, Footprint, count, in_decoder_layer
from raytune_vlm.tasks.protocol import Arrays, Batch, Direction, Placement, Sample, Task
from raytune_vlm.tasks.view import Figure, Piece, View, pieces_of

if TYPE_CHECKING:
    from raytune_vlm.tasks.model import TaskModel

_READER_VERSION = 2  # raise it when the same record would give other tokens
_tokenisers: dict[str, Tokeniser] = {}  # a loader process gets a new copy of the task with every call


class ChatTask(Task):
    name = "chat"
    Options = ChatOptions
    Source = ChatSource
    schema = pa.schema(
        [
            ("tokens", pa.list_(pa.int32())),
            ("labelled", pa.list_(pa.bool_())),
            ("prompt_length", pa.int32()),
            ("grids", pa.list_(pa.list_(pa.int32()))),
            ("answers", pa.list_(pa.string())),
        ]
    )
    metrics: Mapping[str, Direction] = {"exact_match": "max", "anls": "max"}

    def __init__(self, model: ModelSettings, lora: LoraSettings, fast: FastSettings, options: ChatOptions) -> None:
        super().__init__(model, lora, fast, options)
        self.files = find_model(model)
        self.family = family_of(self.files.config)
        self.adapter = earlier_weights(model)[0]
        self.plain = why_not_packable(self.files.config, options.max_length, model.trust_remote_code)
        if self.plain and self.family.towers:
            self.family = replace(self.family, pixel_inputs=(), grid_positions=False)
        self._text_key = fingerprint(_READER_VERSION, self.files.text_key, model.processor, options.model_dump())

    @property
    def tokeniser(self) -> Tokeniser:
        if self._text_key not in _tokenisers:
            from raytune_vlm.models.loading import load_processor

            _tokenisers[self._text_key] = self._tokeniser(load_processor(self.files, self.model))
        return _tokenisers[self._text_key]

    def _tokeniser(self, processor: Any) -> Tokeniser:
        return Tokeniser(processor, self.family, self.options)

    def check(self) -> list[str]:
        model, lora = self.model, self.lora
        if self.plain and (self.fast.liger or self.fast.compile or model.attention == "flash"):
            raise UserError(f"fast.liger, fast.compile and flash attention need the fast paths, but {self.plain}")
        if model.attention == "flash" and not (self.fast.packing or self.fast.shared_prefix):
            raise UserError("model.attention: flash works on packs, so it needs fast.packing or fast.shared_prefix")
        if model.quantization and model.parts.get("language", "lora" if lora.rank else "full") == "full":
            raise UserError("model.quantization: quantised weights cannot train in full; use LoRA")
        chooses = model.parts or model.freeze_layers or lora.targets or lora.regex or lora.exclude
        if chooses or self.plain or self.adapter:  # worth the seconds that importing the model's code takes
            from raytune_vlm.models import saving, tuning

            skeleton, selection = self._skeleton()
            if self.adapter:
                tuning.apply(skeleton, selection, lora)
                saving.match_adapter(self.adapter, skeleton, lora)
        off = "Cached image features, packing" if self.family.opaque else "Packing"
        return [f"{off}, shared prefixes and label-only logits are off: {self.plain}."] if self.plain else []

    def _skeleton(self) -> tuple[Any, Any]:
        """The model without weights, and which of its modules are to train."""
        from raytune_vlm.models import loading, tuning

        skeleton = loading.load_skeleton(self.files, self.model)
        return skeleton, tuning.select(skeleton, self.family.towers_in(skeleton), self.model, self.lora)

    def check_data(self, images: int) -> None:
        if not images and (part := self._trained_tower()):
            raise UserError(f"model.parts.{part} is to train, but the training data has no images")

    def _trained_tower(self) -> str | None:
        return next((part for part in self.family.towers if self.model.parts.get(part, "frozen") != "frozen"), None)

    def model_key(self) -> str:
        return fingerprint(self.files.weights_key, self.files.text_key, self.adapter and digest_files(self.adapter))

    def reader_key(self, source: ChatSource) -> str:
        return fingerprint(self._text_key, plug_in_source(source.format))

    def units(self, source: ChatSource, labelled: bool) -> Iterator[tables.Unit]:
        return formats.units(source, labelled)

    def read(self, record: Any, source: ChatSource, images: ImageReader, labelled: bool) -> Sequence[Row]:
        fields = Fields(record, source.fields, labelled)
        rows = []
        for conversation in formats.conversations(fields, source):
            parts = (part for turn in conversation.turns for part in turn.parts)
            pictures = [images.load(part.reference) for part in parts if isinstance(part, Image)]
            rows.append(self._row(conversation, pictures, as_text(fields.get("id"))))
        return rows

    def _row(self, conversation: Conversation, pictures: list[Picture], name: str) -> Row:
        tokens = self.tokeniser(conversation, pictures)
        return Row(
            columns={**tokens.columns(), "answers": [tokens.target, *conversation.also_right]},
            size=len(tokens.ids),
            group=pictures[0].key if pictures else fingerprint(conversation.opening()),  # as it was before shortening
            shared=tokens.shared(),
            images=pictures,
            encoded_bytes=self.encoded_bytes(tokens.grids),
            id=name or None,
            notes=["shortened"] if tokens.shortened else [],
        )

    def encoded_bytes(self, grids: Sequence[tuple[int, int]]) -> list[int]:
        return [4 * feature_width(self.files.config) * rows * columns for rows, columns in grids]

    def question(self, prompt: str, images: Sequence[str], like: ChatSource | None) -> tuple[dict[str, Any], str]:
        return {"prompt": prompt, "images": list(images), "system": like and like.system}, "pairs"

    def collate(self, samples: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        share, mix = self.fast.shared_prefix, self.fast.packing
        return self._collate(samples, budget, padded=bool(self.plain) or (training and not share and not mix))

    def _collate(self, samples: Sequence[Sample], budget: int, padded: bool) -> list[Batch]:
        collator = Collator(self.family, self.pixels, self.fast.shared_prefix, self.fast.packing, padded)
        opaque = self.tokeniser.opaque if self.family.opaque else None  # other families need no processor here
        if opaque is None:
            return collator(samples, budget)
        batches = collator(samples, 1)
        for batch in batches:  # one sample each: only the model's family knows how to pad its images
            sample = samples[batch.members[0]]
            images = [decode(sample.image(key)) for key in sample.row["images"]]
            batch.arrays |= opaque.inputs(batch.arrays["ids"][0], images)
            batch.encodes = bool(images)
        return batches

    def filler(self) -> Batch:
        row = {"tokens": [0] * 3, "labelled": [0, 0, 1], "prompt_length": 2, "grids": [], "images": [], "group": 0}
        (batch,) = self._collate([Sample(row, (), lambda key: b"")], budget=2, padded=bool(self.plain))
        return batch.as_filler()

    def build(self, placement: Placement) -> "TaskModel":
        from raytune_vlm.tasks.chat.model import ChatModel

        return ChatModel(self, placement)

    def reference(self, row: Mapping[str, Any]) -> dict[str, Any]:
        target, *others = row["answers"]
        return {"target": target or None, **({"also_right": others} if others else {})}

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        return scores.score(predictions)

    def pieces(self, ids: Sequence[int], labelled: Sequence[bool]) -> list[Piece]:
        image = self.tokeniser.image_id  # an image on the plain path keeps its processor's own ids
        return pieces_of([-1 if one == image else one for one in ids], labelled, self.tokeniser.tokenizer.decode)

    def view(self, sample: Sample) -> View:
        row = sample.row
        figures = [Figure(sample.image(key)) for key in row["images"]]
        facts: dict[str, Any] = {"tokens": len(row["tokens"]), "trained": sum(row["labelled"])}
        return View(figures, {"Tokens": self.pieces(row["tokens"], row["labelled"])}, facts)

    def illustrate(self, sample: Sample, prediction: Mapping[str, Any]) -> View:
        row = sample.row
        asked = [one for one in row["tokens"][: row["prompt_length"]] if one >= 0]
        prompt = self.tokeniser.tokenizer.decode(asked, skip_special_tokens=True).strip()
        return View([Figure(sample.image(key)) for key in row["images"]], {"Prompt": [Piece(prompt)]})

    def activations(self, model: Any) -> Activations:
        config = model.config.get_text_config()
        logits = 6 * config.vocab_size if self.plain or not self.fast.label_logits else 0
        return Activations(config.num_hidden_layers, config.hidden_size, in_decoder_layer(config), logits)

    def footprint(self) -> Footprint:
        from raytune_vlm.models import loading, tuning

        skeleton, selection = self._skeleton()
        quantised = loading.count_quantisable(skeleton, self.family) if self.model.quantization else 0
        tuning.apply(skeleton, selection, self.lora)
        return Footprint(*count(skeleton.parameters()), self.activations(skeleton), quantised)

    @classmethod
    def write_demo(cls, folder: Path) -> str:
        from raytune_vlm.tasks.chat.screens import write_demo

        return write_demo(folder)

    def why_not_sharded(self) -> str | None:
        return f"stage 3 needs an image-text model's fast paths, but {self.plain}" if self.family.opaque else None

    def why_not_frozen(self) -> str | None:
        if self.family.opaque:
            return "the model runs on the plain path"
        part = self._trained_tower()
        return f"the {part} part trains" if part else None

    def encoder_key(self, precision: Precision) -> str:
        return fingerprint(self.files.weights_key, self.files.text_key, self.model.processor, precision)

    def pixels(self, image: bytes) -> Arrays:
        return self.tokeniser.pixels(decode(image))

    def build_encoder(self, placement: Placement) -> Callable[[Sequence[Arrays]], list[Arrays]]:
        from raytune_vlm.models.loading import load_model
        from raytune_vlm.tasks.chat.encoder import FrozenEncoder, speed_up_tower

        settings = self.model.model_copy(update={"quantization": None})  # towers are never quantised
        model = load_model(self.files, settings, placement.precision, placement.device)
        if self.fast.fused_layers:
            speed_up_tower(model.requires_grad_(False), self.family, placement)
        return FrozenEncoder(model, self.family, placement.device)

    def export(self, weights: str, folder: str, merge: bool) -> float:
        from raytune_vlm.tasks.chat.export import export

        return export(self, weights, folder, merge)
