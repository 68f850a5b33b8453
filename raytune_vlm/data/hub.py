"""Reads a data set on the Hugging Face hub. Its card and the `datasets` library say which files make a split.

Units are pinned to a commit, and each node fetches the files that it reads into its own hub cache. No code is run.
"""

import functools
import os
import posixpath
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raytune_vlm import storage
from raytune_vlm.data import arrow, folders, listing, tables
from raytune_vlm.data.fields import IMAGE
from raytune_vlm.data.images import MAX_BYTES
from raytune_vlm.data.settings import Source
from raytune_vlm.errors import UserError
from raytune_vlm.settings import fingerprint, suggest

_CARD = "README.md"
_HARMLESS = {
    "config_name",
    "data_files",
    "data_dir",
    "default",
    "description",
    "version",
    "features",
    "sep",
    "delimiter",
}
_OTHER_WAY = "load it with the `datasets` library, call save_to_disk, and give that folder as `path`"


@contextmanager
def _asking(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"dataset: the hub did not give {what} of '{name}': {reason:.400}") from None


def _snapshot(name: str, revision: str | None) -> str:
    """The commit's folder in this node's cache, with the card in it. The cache then lists the commit's files too."""
    from huggingface_hub import snapshot_download

    with _asking(name, f"the revision '{revision or 'main'}'"):
        return snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=[_CARD])


@functools.lru_cache(4)
def _files(name: str, folder: str) -> tuple[frozenset[str], bool]:
    """The files of a snapshot, and whether they are known to be all. An older cache has no list of them."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        tree = get_cached_repo_tree(name, repo_type="dataset", revision=os.path.basename(folder))
    except errors.CachedRepoTreeNotFoundError:
        return frozenset(storage.listing(folder, recursive=True)), False
    return frozenset(one.path for one in tree if "/." not in f"/{one.path}" and one.path[0] != "/"), True


def _fetch(name: str, commit: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    with _asking(name, file):
        return hf_hub_download(name, file, repo_type="dataset", revision=commit)


@dataclass(frozen=True)
class HubUnit(tables.Unit):
    """A unit of a file that the node which reads it may not have yet."""

    inner: tables.Unit = field(kw_only=True)
    address: tuple[str, str, str] = field(kw_only=True)  # the data set, its commit and the file

    def read(self) -> Iterator[tuple[int, Any]]:
        return (self.inner if self.inner.rows else replace(self.inner, file=_fetch(*self.address))).read()


def units(source: Source, columns: Sequence[Sequence[str]], as_stored: bool) -> Iterator[tables.Unit]:
    name = str(source.dataset)
    commit = os.path.basename(folder := _snapshot(name, source.revision))
    names, is_whole = _files(name, folder)
    if (script := f"{name.rpartition('/')[2]}.py") in names:
        raise UserError(f"dataset: '{name}' is made by the script {script}, and no code from the hub is run")
    config, features = _configuration(name, folder, source.config)
    splits = _splits(name, names, config)
    files = splits[folders.choose_split(source.path, source.split, splits)]
    read, images = listing.data_files(files), [file for file in files if listing.is_image(file)]
    if not (read or images):
        raise UserError(
            f"dataset: '{name}' has no file of a type that is read, only {', '.join(files):.200}; {_OTHER_WAY}"
        )
    embeds = not (source.images and read) and any(map(listing.is_image, names))
    for file in read or [""]:
        whole: Iterable[tables.Unit] = folders.class_units(folder, images)
        if file:
            parts = tables.units(_fetch(name, commit, file), columns, as_stored)
            whole = (HubUnit(one.file, one.first, one.digest, inner=one, address=(name, commit, file)) for one in parts)
        if features and not as_stored:
            whole = tables.amended(
                whole, functools.partial(arrow.with_class_names, feature=features), fingerprint(features)
            )
        if embeds:
            whole = tables.amended(whole, functools.partial(_embed, name, commit, posixpath.dirname(file)), commit)
        yield from folders.in_split(whole, source.split)
    yield from (tables.notice(storage.join(folder, file), text) for file, text in listing.passed_over(files, read))
    if not is_whole:
        yield tables.notice(folder, "the hub was not reached, so the files in its cache are read, which may not be all")


def _configuration(name: str, folder: str, wanted: str | None) -> tuple[dict[str, Any], Any]:
    """The card's entry for a configuration, and its features."""
    import yaml
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard, DatasetCardData

    try:
        card = DatasetCard.load(file).data if (file := Path(folder, _CARD)).exists() else DatasetCardData()
        configs, infos = MetadataConfigs.from_dataset_card_data(card), DatasetInfosDict.from_dataset_card_data(card)
        chosen = wanted or (configs.get_default_config_name() if configs else "default")
    except (ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        raise UserError(f"dataset: the card of '{name}' cannot be read: {error}") from None
    known = {str(key): value for key, value in configs.items()} or {"default": {}}
    if chosen is None:
        raise UserError(f"dataset: '{name}' has several configurations, so it needs a `config`: {', '.join(known)}")
    if (config := known.get(str(chosen))) is None:
        raise UserError(f"config: '{name}' has no '{chosen}'; {suggest(chosen, known)}")
    if options := sorted(config.keys() - _HARMLESS):
        raise UserError(f"dataset: the card of '{name}' sets `{options[0]}`, which is not applied here; {_OTHER_WAY}")
    features = config.get("features") or (chosen in infos and infos[chosen].features)
    return config, features and features.to_dict()


def _splits(name: str, names: Iterable[str], config: dict[str, Any]) -> dict[str, list[str]]:
    """Each split's files. The library matches its patterns to empty stand-ins, so that nothing is downloaded."""
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns

    def inside(pattern: str) -> str:
        if re.search(r"^/|:|(^|/)\.\.(/|$)", pattern):
            raise UserError(f"dataset: the card of '{name}' names {pattern}, which is outside the data set")
        return pattern

    def matches(pattern: str) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(os.path.relpath(file, root) for file in resolve_pattern(inside(pattern), base))
        if config.get("data_files") and not re.search(r"[*\[]", pattern):
            return [posixpath.join(config.get("data_dir") or "", pattern)]  # fetching it says that it is missing
        return []

    with tempfile.TemporaryDirectory() as root:
        for file in (Path(root, one) for one in names):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        base = os.path.join(root, inside(config.get("data_dir") or ""))
        try:
            patterns = sanitize_patterns(config["data_files"]) if config.get("data_files") else get_data_patterns(base)
        except FileNotFoundError:
            raise UserError(f"dataset: '{name}' has no data files") from None
        return {
            str(split): list(dict.fromkeys(file for pattern in own for file in matches(pattern)))
            for split, own in patterns.items()
        }


@functools.lru_cache(4)
def _names_at(name: str, commit: str) -> frozenset[str]:
    return _files(name, _snapshot(name, commit))[0]


def _embed(name: str, commit: str, folder: str, record: dict[str, Any]) -> dict[str, Any]:
    """With the bytes of the data set's images that it names, from its table's folder or from the root."""

    def cell(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(cell, value))
        if not isinstance(value, str) or not listing.is_image(value):
            return value
        places = (posixpath.normpath(posixpath.join(start, value)) for start in (folder, ""))
        if (place := next((one for one in places if one in _names_at(name, commit)), None)) is None:
            return value
        file = _fetch(name, commit, place)
        return file if os.path.getsize(file) > MAX_BYTES else {"bytes": storage.read(file), "path": value}

    def names_images(key: str) -> bool:
        return key in IMAGE or key.endswith(("file_name", "file_names"))

    return {key: cell(value) if names_images(tables.field_name(key)) else value for key, value in record.items()}
