"""Lays tokenised samples out as packs, or as padded rows where packing is off."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytune_vlm.data.batches import Arrays, Batch, Sample, number
from raytune_vlm.data.packing import Pack, pack
from raytune_vlm.models.families import Family


@dataclass(frozen=True)
class Collator:
    family: Family
    pixels: Callable[[bytes], Arrays]
    share: bool
    mix: bool
    padded: bool

    def __call__(self, samples: Sequence[Sample], budget: int) -> list[Batch]:
        # An answer's last token is a target only: nothing is predicted from it.
        tokens = [np.array(s.row["tokens"][: -1 if s.row["labelled"][-1] else None], np.int64) for s in samples]
        bundles = bundles_of(samples)
        if self.padded:
            packs = _rows([len(ids) for ids in tokens], bundles, budget)
        else:
            keys = [_identities(ids, sample.row["images"]) for ids, sample in zip(tokens, samples, strict=True)]
            packs = pack(keys, [sample.row["group"] for sample in samples], budget, self.share, self.mix, bundles)
        return [self._batch(one, samples, tokens) for one in packs]

    def _batch(self, layout: Pack, samples: Sequence[Sample], tokens: list[np.ndarray]) -> Batch:
        rows = [samples[member].row for member in layout.members]
        positions = [
            self.family.positions(tokens[m], row["grids"]) for m, row in zip(layout.members, rows, strict=True)
        ]
        ids, places = np.zeros(layout.size, np.int64), np.zeros((len(positions[0]), layout.size), np.int64)
        label_at, label_ids, last_prompt = [], [], []
        for member, row, path, position in zip(layout.members, rows, layout.paths, positions, strict=True):
            ids[path], places[:, path] = np.maximum(tokens[member], 0), position
            labelled = np.flatnonzero(row["labelled"])
            label_at.append(path[labelled - 1])  # a token is predicted at the place before it
            label_ids.append(np.array(row["tokens"], np.int64)[labelled])
            last_prompt.append(path[row["prompt_length"] - 1])
        height = len(rows) if self.padded else 1
        arrays = {
            "ids": ids.reshape(height, -1),
            "positions": places.reshape(len(places), height, -1),
            "label_at": np.concatenate(label_at),
            "label_ids": np.concatenate(label_ids),
            "needed": np.unique(np.concatenate([*label_at, last_prompt])),
            "paths": np.concatenate(layout.paths),
            **self._images(layout, samples, tokens),
        }
        total = float(len(arrays["label_ids"]))
        if any(row.get("weights") for row in rows):
            each = [row.get("weights") or np.ones(len(ids)) for row, ids in zip(rows, label_ids, strict=True)]
            arrays["label_weights"] = np.concatenate(each, dtype=np.float32)
            total = float(arrays["label_weights"].sum(dtype=np.float64))
        info: dict[str, Any] = {
            "padded": self.padded,
            "lengths": [len(path) for path in layout.paths],
            "reused": layout.reused,
            "images": [row["images"] for row in rows],
            "prompt_lengths": [row["prompt_length"] for row in rows],
        }
        return Batch(arrays, {"loss": total}, layout.members, sum(info["lengths"]), "pixel_values" in arrays, info)

    def _images(self, layout: Pack, samples: Sequence[Sample], tokens: list[np.ndarray]) -> Arrays:
        """Each distinct image once, cached ones first, and which of their rows goes to which place."""
        uses: dict[str, list[np.ndarray]] = {}
        owner: dict[str, Sample] = {}
        for member, path in zip(layout.members, layout.paths, strict=True):
            for image, key in enumerate(samples[member].row["images"]):
                uses.setdefault(key, []).append(path[tokens[member] == -image - 1])
                owner[key] = samples[member]
        if not uses or self.family.generic:
            return {}
        at, origin, features, pixels, offset = [], [], [], [], 0
        for key in sorted(uses, key=lambda key: owner[key].features is None):
            if cached := owner[key].features:
                features.append(cached(key)["features"])
            else:
                pixels.append(self.pixels(owner[key].image(key)))
            at += uses[key]
            origin += [offset + np.arange(len(places)) for places in uses[key]]
            offset += len(uses[key][0])
        image_at, first = np.unique(np.concatenate(at), return_index=True)
        arrays = {"image_at": image_at, "image_from": np.concatenate(origin)[first]}
        if features:
            arrays["features"] = np.concatenate(features)
        return arrays | (self.family.join(pixels) if pixels else {})


def _identities(tokens: np.ndarray, images: Sequence[str]) -> np.ndarray:
    """Token ids in which an image's tokens equal only those of the same image."""
    keys = tokens.copy()
    for image, key in enumerate(images):
        keys[tokens == -image - 1] = -number(key)
    return keys


def bundles_of(samples: Sequence[Sample]) -> list[list[int]]:
    bundles: dict[int, list[int]] = {}
    for at, sample in enumerate(samples):
        bundles.setdefault(-1 - at if sample.bundle is None else sample.bundle, []).append(at)
    return list(bundles.values())


def _rows(lengths: Sequence[int], bundles: Sequence[Sequence[int]], budget: int) -> list[Pack]:
    """Right-padded rows, described as packs with gaps."""
    batches: list[list[int]] = []
    longest_first = (sorted(bundle, key=lambda at: -lengths[at]) for bundle in bundles)
    for bundle in sorted(longest_first, key=lambda one: -lengths[one[0]]):
        if not batches or (len(batches[-1]) + len(bundle)) * lengths[batches[-1][0]] > budget:
            batches.append([])
        batches[-1] += bundle
    packs = []
    for members in batches:
        width = lengths[members[0]]
        paths = [row * width + np.arange(lengths[member]) for row, member in enumerate(members)]
        packs.append(Pack(members, paths, [0] * len(members), width * len(members)))
    return packs
