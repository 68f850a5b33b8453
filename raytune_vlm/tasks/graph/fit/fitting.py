"""The fit pass: what the training shards say of attributes and labels. It is saved beside the weights."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.settings import fingerprint
from raytune_vlm.tasks.graph.fit.label_names import names_differ
from raytune_vlm.tasks.graph.fit.survey import Survey
from raytune_vlm.tasks.graph.graph import words_by_code
from raytune_vlm.tasks.graph.labels import Labels
from raytune_vlm.tasks.graph.readers.molecules import ATOM_SIZES, BOND_SIZES
from raytune_vlm.tasks.graph.settings import GraphOptions
from raytune_vlm.tasks.graph.tokenising.vocabulary import KINDS, Vocabulary

VERSION = 1
FILE, VOCABULARY_FILE = "graph.json", "vocabulary.txt"
MAX_TOKENS, MAX_CLASSES = 1_000_000, 10_000
_WIDTHS = ("categorical node", "categorical edge", "continuous node", "continuous edge", "label")
_FIXED = {"tokens", "scope", "scope_base", "shared_vocabulary", "use_floats", "identity_block", "identity_group"}
_FIXED |= {"type_slot"}


@dataclass(frozen=True)
class Fitted:
    vocabulary: Vocabulary
    widths: list[int]  # as a Graph's
    scales: list[float]  # what each continuous attribute is divided by
    options: dict[str, Any]  # those that the vocabulary and the weights depend on
    labels: Labels | None = None
    label_names: Sequence[str] = ()  # of the columns; none where the data, or an earlier release, gave none

    def has_labels_of(self, other: "Fitted") -> bool:
        return self.labels == other.labels and not names_differ(self.label_names, other.label_names)

    def files(self) -> dict[str, Any]:
        """All that decides a result, which the names do not."""
        about = {**vars(self), "vocabulary": fingerprint(self.vocabulary.tokens)}
        del about["label_names"]
        return {"version": VERSION, **about, "labels": self.labels and self.labels.model_dump()}

    def write(self, folder: str) -> None:
        storage.write(storage.join(folder, VOCABULARY_FILE), self.vocabulary.to_text().encode())
        storage.write_json(storage.join(folder, FILE), self.files() | {"label_names": list(self.label_names)})

    @classmethod
    def read(cls, folder: str, options: GraphOptions) -> "Fitted":
        about = storage.read_json(storage.join(folder, FILE))
        if about["version"] > VERSION:
            raise UserError(f"{folder} was written by a later release; upgrade raytune_vlm")
        file = storage.join(folder, VOCABULARY_FILE)
        vocabulary = Vocabulary.from_text(storage.read(file).decode(errors="replace") if storage.exists(file) else "")
        if fingerprint(vocabulary.tokens) != about["vocabulary"]:
            raise UserError(f"{file} is missing, or is not the vocabulary that the model was trained with")
        saved = GraphOptions().model_dump(include=_FIXED) | about["options"]
        if changed := [f"graph.{k}: {v}" for k, v in saved.items() if getattr(options, k) != v]:
            raise UserError(f"the model in {folder} needs {', '.join(changed)}")
        labels = about["labels"] and Labels(**about["labels"])
        return cls(vocabulary, about["widths"], about["scales"], about["options"], labels, about.get("label_names", ()))


def settle_widths(found: Sequence[Survey], expected: Sequence[int | None], whose: str) -> list[int]:
    """The number of each kind of column. Every record must have the same, and the `expected` where one is."""
    widths = [(width, whose) for width in expected]
    for key, record in (pair for survey in found for pair in survey.widths.items()):
        (part, width), name = map(int, key.split()), f"the record {record.partition(chr(0))[0]}"
        wanted, owner = widths[part]
        if wanted is None:
            widths[part] = width, name
        elif wanted != width:
            raise UserError(f"{name} has {width} {_WIDTHS[part]} column(s), but {owner} has {wanted}")
    return [width or 0 for width, _ in widths]


def _values(found: Sequence[Survey], part: int, width: int) -> Iterator[set[Any]]:
    return ({value for one in found for value in one.values.get(f"{part} {column}", ())} for column in range(width))


def _words(found: Sequence[Survey]) -> dict[int, str]:
    return words_by_code(word for one in found for word in one.words)


def look_alikes(found: Sequence[Survey]) -> list[str]:
    """A warning for each column with two words that a person would take for one. Some, such as C and c, are meant."""
    words, columns = _words(found), defaultdict(set)
    for one in found:
        columns["The labels have"].update(one.classes)
        for key, values in one.values.items():
            if (part := int(key[0])) < len(KINDS):
                columns[f"Categorical {KINDS[part]} column {int(key[2:]) + 1} has"].update(values)
    warnings = []
    for column, codes in columns.items():
        alike = defaultdict(list)
        for word in sorted(words[int(code)] for code in codes if code in words):
            alike[" ".join(unicodedata.normalize("NFKC", word).casefold().rstrip(".").split())].append(word)
        if twins := next((same for same in alike.values() if len(same) > 1), None):
            warnings.append(f"{column} both {twins[0]!a:.40} and {twins[1]!a:.40}, which count as different values.")
    return warnings


def fit_tokens(found: Sequence[Survey], options: GraphOptions) -> Fitted:
    widths = settle_widths(found, [None] * 5, "")[:4]
    if options.tokens == "long" and not options.type_slot and not widths[1]:
        raise UserError("graph.type_slot: the edges have no categorical attribute, so their long rows would be empty")
    seen = {kind: list(_values(found, part, widths[part])) for part, kind in enumerate(KINDS)}
    if any(one.molecules for one in found):  # every category, so that a pre-trained model suits any molecule
        for kind, sizes in zip(KINDS, (ATOM_SIZES, BOND_SIZES), strict=True):
            seen[kind] = [values | set(range(size)) for values, size in zip(seen[kind], sizes, strict=False)]
    if sum(len(values) for columns in seen.values() for values in columns) > MAX_TOKENS:
        raise UserError(f"the attributes have over {MAX_TOKENS:,} distinct values; give measurements as floats")
    scales = [max(values) or 1.0 for part in (2, 3) for values in _values(found, part, widths[part])]
    return Fitted(Vocabulary.of(options, widths, seen, _words(found)), widths, scales, options.for_key(include=_FIXED))


def fit_labels(found: Sequence[Survey], options: GraphOptions) -> Labels:
    columns = settle_widths(found, [None] * 5, "")[4]
    if options.objective == "clustering":
        return Labels(kind="clustering", columns=1, outputs=max(one.clusters for one in found))
    if options.objective == "regression":
        counts, means, squares = np.array([one.moments for one in found if one.moments]).transpose(2, 0, 1)
        total = counts.sum(0).clip(1)
        mean = (counts * means).sum(0) / total
        deviation = np.sqrt((squares + counts * (means - mean) ** 2).sum(0) / total)
        spread = np.where(deviation > 1e-12 * np.abs(mean), deviation, 1).tolist()
        return Labels(kind="regression", columns=columns, outputs=columns, mean=mean.tolist(), deviation=spread)
    if columns > 1:
        return Labels(kind="multi", columns=columns, outputs=columns)
    words = _words(found)
    named = [words.get(code, code) for code in {int(code) for one in found for code in one.classes}]
    if not 2 <= len(named) <= MAX_CLASSES:
        raise UserError(f"the training labels have {len(named)} class(es); there must be 2 to {MAX_CLASSES:,}")
    if len({type(name) for name in named}) > 1 or len({str(name).lower() for name in named}) < len(named):
        shown = f"{', '.join(sorted(map(str, named))):.200}"
        raise UserError(
            f"the classes mix numbers with words, or differ only in case ({shown}); a missing label is blank"
        )
    classes = sorted(named, key=lambda name: (isinstance(name, str), name))
    return Labels(kind="single", columns=1, outputs=len(classes), classes=classes)
