"""The `graph` task: joins its formats, vocabulary, collator and model to the protocol."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from raytune_vlm.data.images import ImageReader
from raytune_vlm.data.shards import Row, SampleSet, Shard
from raytune_vlm.data.tables import Unit
from raytune_vlm.errors import UserError
from raytune_vlm.models.files import check_base
from raytune_vlm.models.footprint import Footprint
from raytune_vlm.models.settings import FastSettings, LoraSettings
from raytune_vlm.settings import NOT_IN_SHARDS, fingerprint, plug_in_source
from raytune_vlm.tasks.graph import auc_loss, demo, scores
from raytune_vlm.tasks.graph.cache import rows
from raytune_vlm.tasks.graph.fit import fitting
from raytune_vlm.tasks.graph.fit.fitting import Fitted
from raytune_vlm.tasks.graph.fit.label_names import LabelNames
from raytune_vlm.tasks.graph.fit.survey import surveys
from raytune_vlm.tasks.graph.graph import Example, words_by_code
from raytune_vlm.tasks.graph.labels import Labels
from raytune_vlm.tasks.graph.modeling.start import GraphSpec, find_start
from raytune_vlm.tasks.graph.readers.fields import account_for
from raytune_vlm.tasks.graph.settings import GraphLora, GraphModelSettings, GraphOptions, GraphSource
from raytune_vlm.tasks.graph.tokenising import kernels
from raytune_vlm.tasks.protocol import Batch, Direction, Placement, Sample, Task
from raytune_vlm.tasks.view import View

if TYPE_CHECKING:
    from raytune_vlm.tasks.graph.collate import Collator
    from raytune_vlm.tasks.model import TaskModel

_READER_VERSION = 1  # raise it when the same record would give another row


class GraphTask(Task):
    """Modules that compile kernels are imported where they are used, so that loading a recipe stays quick."""

    name = "graph"
    Options = GraphOptions
    Source = GraphSource
    Model = GraphModelSettings
    Lora = GraphLora
    schema = rows.SCHEMA
    metrics: Mapping[str, Direction] = scores.METRICS
    scores_non_ema = True
    model: GraphModelSettings
    options: GraphOptions

    def __init__(
        self, model: GraphModelSettings, lora: LoraSettings, fast: FastSettings, options: GraphOptions
    ) -> None:
        super().__init__(model, lora, fast, options)
        self.start = find_start(model, options.max_length)
        folder = self.start.adapter or self.start.base
        self._notes = check_base(self.start.adapter, self.start.files) if folder else []
        self._saved = self._fitted = Fitted.read(folder, options) if folder else None
        self._names = LabelNames()
        shares = {"labels": options.task_ratio, "tokens": 1 - options.task_ratio}
        self.terms = {"tokens": 1.0} if options.pretrains else {name: share for name, share in shares.items() if share}

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None or self.needs_fit():
            raise UserError("this model has not been trained on such labels, so it needs data.train")
        return self._fitted

    @property
    def labels(self) -> Labels:
        assert self.fitted.labels
        return self.fitted.labels

    def check(self) -> list[str]:
        model, options = self.model, self.options
        shapes_head = model.head_layers or model.head_dropout
        has_head = options.objective in ("classification", "regression")
        refusals = {
            "LoRA needs weights to adapt: give model.init_from, or set lora.rank to 0": self.lora.rank
            and not self.start.base,
            "model.causal: the next token can be predicted only with causal attention": options.predicts_next
            and model.causal is False,
            "model.causal: masked pre-training needs attention in both directions": options.objective == "masked"
            and model.causal,
            "model.pooling has no meaning in pre-training or at level: all_nodes": model.pooling != "last"
            and (options.pretrains or options.level == "all_nodes"),
            "model.head_layers and head_dropout need classification or regression": shapes_head and not has_head,
            "model.aggregation and float_dropout need tokens in rows": options.tokens == "flat"
            and (model.aggregation or model.float_dropout),
            "model.parts.head: the head always trains in full": model.parts.get("head", "full") != "full",
            "fast.liger and fast.compile are not offered for graphs": self.fast.liger or self.fast.compile,
        }
        if reasons := [reason for reason, applies in refusals.items() if applies]:
            raise UserError("\n".join(reasons))
        slow = "Walks are drawn in pure Python; pip install '.[graph]' compiles them."
        return self._notes + [slow] * (not kernels.COMPILED)

    def needs_fit(self) -> bool:
        labels = self._fitted and self._fitted.labels
        kinds = ("single", "multi") if self.options.objective == "classification" else (self.options.objective,)
        return self._fitted is None or not (self.options.pretrains or (labels and labels.kind in kinds))

    def fit(self, train: Sequence[SampleSet], others: Sequence[SampleSet]) -> None:
        options, found = self.options, surveys(train, self.options, self.cache)
        held_out = any(shard.keep for one in train for shard in one.shards)
        if options.level == "edge" and held_out and any(one.large for one in found):
            raise UserError(
                "data.validation_share would leave its edges in the graph; give the sources a `split` instead"
            )
        if train:
            labels = None if options.pretrains else fitting.fit_labels(found, options)
            names = self._names.first(labels.columns) if labels else ()
            self._fitted = replace(self._saved or fitting.fit_tokens(found, options), labels=labels, label_names=names)
        columns = None if options.pretrains else self.labels.columns
        found += surveys(others, options, self.cache)
        whose = "the model" if self._saved else "the training data"
        fitting.settle_widths(found, [*self.fitted.widths, columns], whose)
        self._names.require(self.fitted.label_names, "the training data" if train else "the model")
        self.warnings = fitting.look_alikes(found)
        if options.loss == "auc" and not self.labels.binary:
            raise UserError("graph.loss: auc needs one label with two classes")
        if self.start.adapter and self._saved and not self._saved.has_labels_of(self.fitted):
            raise UserError("model.init_from: the adapter has other labels; `export --merge` it and start from that")
        if not self.start.adapter and self.start.base and not train and not self.spec.keeps_head():
            raise UserError("model.head_layers: the saved model's head has other sizes")
        offered = [] if options.pretrains else scores.names(self.labels, options.level)
        self.metrics = {name: scores.METRICS[name] for name in offered}
        if self.model.parts or self.model.freeze_layers or self.lora.rank:  # worth importing the model's code for
            self.footprint()  # refuses parts and linears that the model lacks

    @property
    def spec(self) -> GraphSpec:
        return GraphSpec(self.model, self.lora, self.options, self.start, self.fitted, self._saved, self.seed)

    def model_key(self) -> str:
        chosen = self.options.model_dump(mode="json", exclude_defaults=True)
        return fingerprint(self.start.digests, self.start.shape, self.fitted.files(), chosen, self.seed)

    def reader_key(self, source: GraphSource) -> str:
        unread = self.options.declared(NOT_IN_SHARDS)
        return fingerprint(_READER_VERSION, self.options.for_key(exclude=unread), plug_in_source(source.format))

    def check_source(self, source: GraphSource, labelled: bool) -> None:
        from raytune_vlm.tasks.graph.readers.formats import check_source

        check_source(source, self.options)

    def units(self, source: GraphSource, labelled: bool) -> Iterator[Unit]:
        from raytune_vlm.tasks.graph.readers.formats import units

        found = units(source, self.options, self.cache, labelled := labelled and not self.options.pretrains)
        return self._names.noting(found, each_file="*" in "".join(self.options.labels)) if labelled else found

    def read(self, record: Example, source: GraphSource, images: ImageReader, labelled: bool) -> Sequence[Row]:
        account_for(record.unread)
        return rows.make_rows(record, self.options, self.cache, labelled)

    def columns(self, record: Example) -> dict[str, Any]:
        return record.fields

    def question(self, prompt: str, images: Sequence[str], like: GraphSource | None) -> tuple[dict[str, Any], str]:
        """A prompt is a molecule's SMILES, or a graph as JSON."""
        if images:
            raise UserError("a graph model takes no images")
        if not prompt.lstrip().startswith("{"):
            return {"smiles": prompt}, "smiles"
        try:
            record = json.loads(prompt)
        except ValueError as error:
            raise UserError(f"the prompt is not valid JSON: {error}") from None
        return record, "node_link" if "nodes" in record else "table"

    @functools.cached_property
    def collator(self) -> "Collator":
        from raytune_vlm.tasks.graph.collate import Collator

        return Collator(self.options, self.fitted, self.model.pooling, self.fast.packing, self.cache)

    def collate(self, samples: Sequence[Sample], budget: int, training: bool) -> list[Batch]:
        return self.collator(samples, budget, training)

    def filler(self) -> Batch:
        sample = Sample(rows.filler_row(self.fitted.widths), (0,), lambda key: b"")
        return self.collate([sample], 1, training=True)[0].as_filler()

    def build(self, placement: Placement) -> "TaskModel":
        from raytune_vlm.tasks.graph.modeling.model import GraphModel

        return GraphModel(self.spec, self.fast, placement)

    def reference(self, row: Mapping[str, Any]) -> dict[str, Any]:
        named = {} if self.options.pretrains or not (names := self.fitted.label_names) else {"label_names": [*names]}
        if not row["labels"]:
            return {"target": None, **named}
        targets = self.labels.targets(rows.row_labels(row, self.options), words_by_code(row["words"]))
        query = {"query": row["query"]} if row["query"] >= 0 else {}
        return {"target": targets if self.options.level == "all_nodes" else targets[0], **query, **named}

    def term_means(self, means: Mapping[str, float]) -> Mapping[str, float]:
        if (paired := auc_loss.of_all_pairs(means)) is not None:
            return {**means, "labels": paired}
        return means if means.keys() >= self.terms.keys() else {}  # the tokens' share alone would pass for the loss

    def scores_key(self) -> list[Any]:
        return [*super().scores_key(), *["all pairs"] * (self.options.loss == "auc")]

    def score(self, predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        return {} if self.options.pretrains else scores.score(predictions, self.labels, self.options.level)

    def view(self, sample: Sample) -> View:
        from raytune_vlm.tasks.graph.pages import display

        return display.view(self.collator, sample)

    def illustrate(self, sample: Sample, prediction: Mapping[str, Any]) -> View:
        from raytune_vlm.tasks.graph.pages import display

        return display.illustrate(self.collator, sample, prediction)

    def sort_key(self, prediction: Mapping[str, Any]) -> tuple[float, ...]:
        return (scores.sort_key(prediction, None if self.options.pretrains else self.labels, self.options.level),)

    def subjects(self, shard: Shard) -> pa.ListArray:
        return rows.subjects(shard)

    def footprint(self) -> Footprint:
        from raytune_vlm.tasks.graph.modeling.model import footprint

        return footprint(self.spec)

    @classmethod
    def write_demo(cls, folder: Path) -> str:
        return demo.write_demo(folder)

    def export(self, weights: str, folder: str, merge: bool) -> float:
        from raytune_vlm.models.exporting import ON_CPU, with_weights
        from raytune_vlm.tasks.graph.modeling.model import export

        return export(self.spec, with_weights(self.build(ON_CPU)), self.filler(), weights, folder, merge)
