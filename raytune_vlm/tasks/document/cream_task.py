"""Documents on Cream: joins its blueprint, inputs, collator and model to the protocol."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raytune_vlm.data.images import Picture, as_file, decode
from raytune_vlm.data.shards import Row, number
from raytune_vlm.errors import UserError
from raytune_vlm.lm.settings import ChatOptions
from raytune_vlm.models.footprint import Footprint
from raytune_vlm.models.settings import FastSettings, LoraSettings, Precision
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks import view as shown
from raytune_vlm.tasks.document import display, inputs
from raytune_vlm.tasks.document.blueprint import Blueprint
from raytune_vlm.tasks.document.collate import View, Visit, collate
from raytune_vlm.tasks.document.examples import Example, paint
from raytune_vlm.tasks.document.inputs import Items, Text, Writer
from raytune_vlm.tasks.document.page import Page, is_page
from raytune_vlm.tasks.document.settings import DocumentModel, DocumentOptions, DocumentSource
from raytune_vlm.tasks.document.task import DocumentTask
from raytune_vlm.tasks.protocol import Arrays, Batch, Placement, Sample

if TYPE_CHECKING:
    from raytune_vlm.tasks.model import TaskModel


class CreamTask(DocumentTask):
    only_sft = True

    def __init__(self, model: DocumentModel, lora: LoraSettings, fast: FastSettings, options: DocumentOptions) -> None:
        super().__init__(model, lora, fast, options)
        self.blueprint = plan = Blueprint(model, options)
        self.config, self.shows_pixels, self.shows_words = plan.config, plan.sees, plan.reads
        self.bare_questions, self.revision = 0.125 if plan.llm else 0.55, plan.text.commit
        self.terms = {"text": 1.0} | ({"contrastive": options.contrastive} if plan.contrasts else {})
        self.terms |= {"queries": options.query_loss} if plan.taught else {}

    @property
    def writer(self) -> Writer:
        return self.blueprint.writer

    def check(self) -> list[str]:
        model, plan = self.model, self.blueprint
        unusable = {
            "model.processor": model.processor,
            "model.attention flash": model.attention == "flash",
            "fast.liger": self.fast.liger,
            "document.chat": self.options.chat != ChatOptions(),
        }
        for key in (key for key, given in unusable.items() if given):
            raise UserError(f"{key} is for stock models, not for Cream")
        adapts = {
            "lora": self.lora.rank and self.lora != LoraSettings(),
            "model.quantization": model.quantization,
            "model.freeze_layers": model.freeze_layers,
        }
        for key in (key for key, given in adapts.items() if given and not plan.llm):
            raise UserError(f"{key} applies to model.llm, and there is none; model.parts says what trains of Cream")
        if "full" not in plan.parts.values() and not (plan.llm and self.lora.rank):
            raise UserError("model.parts: every part is frozen, so there is nothing to train")
        if plan.llm:
            from raytune_vlm.tasks.document.assemble import check_llm

            check_llm(plan, self.lora)
        notes = list(plan.notes)
        if self.options.contrastive and not plan.contrasts:
            notes.append("The contrastive loss is off: it needs both pixels and OCR.")
        return notes

    def model_key(self) -> str:
        elsewhere = {"contrastive", "query_loss", "bare_questions", "word_dropout", "dropped_words"}
        scoring = self.options.model_dump(exclude=elsewhere, exclude_defaults=True)
        return fingerprint(self.blueprint.key(), scoring)  # untuned scores are cached under this key

    def rows_key(self, source: DocumentSource) -> str:
        plan = self.blueprint
        sizes = [self.config[key] for key in ("max_patches", "max_ocr_tokens", "max_text_tokens", "queries")]
        return fingerprint(plan.text.text_key, plan.llm and plan.llm.text_key, sizes, self._feature_widths())

    def check_source(self, source: DocumentSource, labelled: bool) -> None:
        for task in sorted(source.tasks.keys() - {"qa", "question", "caption"}) if self.blueprint.llm else ():
            raise UserError(f"{source.path}: the task `{task}` trains Cream's own decoder; leave out model.llm")
        super().check_source(source, labelled)

    def _feature_widths(self) -> dict[str, int]:
        vision = self.config["vision"] or {}
        widths = {"vision": vision.get("hidden_size", 0), "aux": self.config["text"]["d_model"]}
        return {name: widths[name] for name in self.blueprint.frozen}

    def _shape(self, width: int, height: int) -> tuple[int, int]:
        return inputs.grid(width, height, self.config["max_patches"])

    def _items(self, page: Page, example: Example | None = None, seed: Sequence[int] = ()) -> Items:
        """Without a seed, a page is always thinned alike."""
        own = number(" ".join(word.text for word in page.words)) % 2**32
        rng = np.random.RandomState([*seed, own]) if self.options.overflow == "thin" else None
        shape = self._shape(page.width, page.height)
        hidden, dropped = (example.hidden, example.dropped) if example else ((), ())
        return inputs.items(page, self.writer.own, shape, self.config["max_ocr_tokens"], hidden, rng, dropped)

    def row(self, picture: Picture, page: Page, example: Example) -> Row:
        shape, items = self._shape(page.width, page.height), self._items(page) if self.shows_words else None
        visit = Visit(View("", shape, dict if self.shows_pixels else None, items), *self.writer(example))
        widths = self._feature_widths()
        encoded = [4 * widths.get("vision", 0) * shape[0] * shape[1]] * self.shows_pixels
        encoded.append(4 * widths.get("aux", 0) * len(items.tokens) if items else 0)
        notes = ["have more OCR tokens than model.max_ocr_tokens"] * bool(items and items.overflowed)
        answer = (visit.spoken or visit.text).answer
        if answer and answer[-1] != (self.writer.llm or self.writer.own).end:
            notes.append("have a target that is cut at model.max_text_tokens")
        return Row({}, visit.view.size + visit.size, "", visit.view.size, encoded_bytes=encoded, notes=notes)

    def _visit(self, sample: Sample, training: bool, page: Page, example: Example) -> Visit:
        picture, packed = sample.row["images"][0], sample.row["images"][-1]
        shape, frozen, cached = self._shape(page.width, page.height), self.blueprint.frozen, sample.features

        def patches() -> Arrays:
            if cached and "vision" in frozen and not example.painted:
                return cached(picture)
            image = paint(decode(sample.image(picture)), page, example)
            return {"patches": inputs.patches(image, *shape, self.config["vision"]["patch_size"])}

        # A page's samples in one step are thinned alike, so that they can share its encoding.
        seed = (*sample.seed[:3], sample.step) if training and "aux" not in frozen else ()
        items = self._items(page, example, seed) if self.shows_words else None
        whole = not (example.hidden or example.dropped)
        read = functools.partial(cached, packed) if cached and "aux" in frozen and whole else None
        tokens = items and hashlib.sha256(items.tokens.tobytes()).hexdigest()
        key = fingerprint(picture, packed, example.painted, example.hidden, tokens)
        return Visit(View(key, shape, patches if self.shows_pixels else None, items, read), *self.writer(example))

    def collate(self, samples: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        visits = [self.visit(one, training, functools.partial(self._visit, one, training)) for one in samples]
        plan = self.blueprint
        contrast, taught = (plan.contrasts, plan.taught) if training else (False, 0)
        return collate(visits, budget, self.fast.shared_prefix, contrast, plan.frozen, taught)

    def given(self, sample: Sample, page: Page, example: Example) -> shown.View:
        visit, figures = self._visit(sample, True, page, example), []
        facts: dict[str, Any] = {"tokens": visit.view.size + visit.size}
        facts["trained"] = len((visit.spoken or visit.text).answer)
        if self.shows_pixels:
            (rows, columns), size = visit.view.shape, self.config["vision"]["patch_size"]
            painted = paint(decode(sample.image(sample.row["images"][0])), page, example)
            image = inputs.resized(painted, rows, columns, size)
            caption, seen = f"{columns} x {rows} patches of {size} pixels", shown.Seen(image.size)
            figures = [shown.Figure(as_file(image), caption=caption, seen=seen, original=painted.size)]
        if items := visit.view.items:
            facts["OCR tokens"] = f"{len(items.tokens)}, the limit" if items.overflowed else len(items.tokens)
        return shown.View(figures, display.cream_passages(visit, self.writer), facts)

    def footprint(self) -> Footprint:
        from raytune_vlm.tasks.document.footprint import footprint

        return footprint(self.blueprint, self.lora, self.fast.label_logits)

    def filler(self) -> Batch:
        """It runs the encoders that train, as every batch does, and has zeros for the features of frozen ones."""
        blank, plan = self.blueprint.blank(), self.blueprint
        zeros = {name: np.zeros((1, width), np.float32) for name, width in self._feature_widths().items()}
        items = Items(blank["items"], np.zeros(0, np.int64), overflowed=False) if plan.reads else None
        view = View("", (1, 1), (lambda: blank | zeros) if plan.sees else None, items, lambda: zeros)
        text = Text([0] * (self.config["queries"] + 1), [0])
        visit = Visit(view, text._replace(answer=[]), text) if plan.llm else Visit(view, text, None)
        (batch,) = collate([visit], 1, False, plan.contrasts, plan.frozen, plan.taught)
        return batch.as_filler()

    def build(self, placement: Placement) -> "TaskModel":
        from raytune_vlm.tasks.document.model import CreamTaskModel

        return CreamTaskModel(self.blueprint, self.lora, self.fast, placement)

    def why_not_frozen(self) -> str | None:
        return None if self.blueprint.frozen else "the encoders train"

    def encoder_key(self, precision: Precision) -> str:
        plan, keys = self.blueprint, ("vision", "max_patches")
        shaping = (*keys, "aux_layers", "aux_positions", "reading_order", "max_ocr_tokens")
        settings = [self.config[key] for key in (shaping if "aux" in plan.frozen else keys)]
        return fingerprint("cream", plan.encoders_key(), plan.frozen, settings, self.options.overflow, precision)

    def pixels(self, image: bytes) -> Arrays:
        if ("aux" if is_page(image) else "vision") not in self.blueprint.frozen:
            return {}
        if is_page(image):
            return {"items": self._items(Page.unpack(image)).tokens}
        picture = decode(image)
        shape, size = self._shape(*picture.size), self.config["vision"]["patch_size"]
        return {"patches": inputs.patches(picture, *shape, size), "cells": np.ascontiguousarray(inputs.cells(*shape))}

    def build_encoder(self, placement: Placement) -> Callable[[Sequence[Arrays]], list[Arrays]]:
        from raytune_vlm.tasks.document.model import FrozenEncoders

        return FrozenEncoders(self.blueprint, placement)

    def export(self, weights: str, folder: str, merge: bool) -> float:
        from raytune_vlm.models.exporting import ON_CPU, with_weights
        from raytune_vlm.tasks.document.export import export

        return export(self.blueprint, with_weights(self.build(ON_CPU)), weights, folder, merge)

    def finish_export(self, folder: str, precision: Precision | None) -> list[str]:
        from raytune_vlm.tasks.document.export import finish

        return finish(self.blueprint, folder, precision)
