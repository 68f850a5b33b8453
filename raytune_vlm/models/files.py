"""Finds a model's files and fingerprints them, without importing torch or transformers."""

import fnmatch
import functools
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from raytune_vlm import storage
from raytune_vlm.errors import UserError
from raytune_vlm.models.settings import ModelSettings
from raytune_vlm.settings import fingerprint, parse_yaml

_SMALL = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py")
_BASE = "base_model.json"  # beside an adapter: a fingerprint of the weights that it was trained on
_INDEX = ".index.json"
_WEIGHTS = ("*.safetensors",)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_OLDER_WEIGHTS = ("pytorch_model*.bin",)  # as ShowUI's are; transformers lets such a file hold tensors and nothing else
_unread = ContextVar("weights_unread", default=False)


@dataclass(frozen=True)
class ModelFiles:
    """A model pinned to one version, so that every node loads the same one."""

    name: str
    commit: str | None  # None for a folder
    config: dict[str, Any]
    text_key: str  # changes with the configuration, tokenizer, template and processor
    weights_key: str

    def folder(self, weights: bool) -> str:
        """A folder on this node; the files are downloaded if they are not here yet."""
        if self.commit:
            folder = _snapshot(self.name, self.commit, _SMALL)
            if weights and not any(_matching(_snapshot(self.name, self.commit, one), one) for one in _loadable(folder)):
                _weights_of(self.name, folder)
            return folder
        if storage.is_local(self.name):
            return storage.locate(self.name)[1]
        local = os.path.join(storage.user_cache(), "models", fingerprint(self.text_key, self.weights_key))
        found = (patterns for patterns in _loadable(self.name) if weights and _matching(self.name, patterns))
        for file in _matching(self.name, _SMALL + next(found, ())):
            if not storage.exists(storage.join(local, file)):
                storage.copy(storage.join(self.name, file), storage.join(local, file))
        return local


def _matching(folder: str, patterns: tuple[str, ...]) -> list[str]:
    return [file for file in storage.listing(folder) if any(fnmatch.fnmatch(file, pattern) for pattern in patterns)]


def _loadable(folder: str) -> Iterator[tuple[str, ...]]:
    """The sets of weights that transformers would look for, in its order. Mistral's repositories hold a second copy."""
    named = (storage.read_json(storage.join(folder, "config.json")) or {}).get("transformers_weights")
    for whole in [named.removesuffix(_INDEX)] if named else ["model.safetensors", "pytorch_model.bin"]:
        yield (glob.escape(whole),)
        if index := (storage.read_json(storage.join(folder, whole + _INDEX)) or {}).get("weight_map"):
            yield tuple(sorted({glob.escape(file) for file in index.values()}))
    yield _WEIGHTS  # a model with its own code may read others


def _weights_of(name: str, folder: str) -> tuple[str, ...]:
    for patterns in (_WEIGHTS, _OLDER_WEIGHTS):
        if _matching(folder, patterns):
            return patterns
    raise UserError(f"model.name: {name} has no .safetensors weights, and no pytorch_model.bin")


@functools.cache
def _snapshot(name: str, revision: str | None, patterns: tuple[str, ...]) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    try:
        return snapshot_download(name, revision=revision, allow_patterns=list(patterns), ignore_patterns=["*/*"])
    except (OSError, ValueError) as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise UserError(
                f"model.name: '{name}' is gated. Accept its terms on its page at the hub, "
                "and set HF_TOKEN, on every node, to a token of that account"
            ) from None
        reason = " ".join(str(error).split())
        raise UserError(f"model.name: '{name}' is not a folder, and the hub did not give it: {reason}") from None


@contextmanager
def weights_unread() -> Iterator[None]:
    """For checking a model that will not run here. Its weights are not hashed, and so have an empty key."""
    token = _unread.set(True)
    try:
        yield
    finally:
        _unread.reset(token)


def digest_files(folder: str, patterns: tuple[str, ...] = _WEIGHTS) -> str:
    """A hash of the files' content. Weights are large, so a hash is remembered while size and time stay the same."""
    if _unread.get() and patterns != _SMALL:
        return ""
    digests = []
    for file in _matching(folder, patterns):
        uri = storage.join(folder, file)
        if storage.info(uri).size < 1 << 26:
            digests.append(storage.digest(uri))
            continue
        note = storage.join(storage.user_cache(), "digests", fingerprint(uri, storage.stamps([uri])))
        if not storage.exists(note):
            storage.write_json(note, storage.digest(uri))
        digests.append(storage.read_json(note))
    return fingerprint(digests)


def earlier_weights(settings: ModelSettings) -> tuple[str | None, str | None]:
    """What `init_from` names: an adapter folder, or a whole model's."""
    if not (run := settings.init_from):
        return None, None
    for folder in (storage.join(run, "adapter"), run):
        if storage.exists(storage.join(folder, "adapter_config.json")):
            return folder, None
    if storage.exists(storage.join(run, "model", "config.json")):
        return None, storage.join(run, "model")
    raise UserError(f"model.init_from: {run} holds no finished run or adapter")


def trained_on(adapter: str) -> tuple[str, str | None]:
    """The base model that an adapter names, and its hub commit."""
    config = storage.read_json(storage.join(adapter, "adapter_config.json"))
    return config.get("base_model_name_or_path") or "", config.get("revision")


def starting_model(settings: ModelSettings) -> tuple[str, str | None]:
    """Its name and revision. An adapter brings the commit, or the earlier run's weights, that it was trained on."""
    adapter, whole = earlier_weights(settings)
    if not adapter:
        return whole or settings.name, settings.revision
    base, commit = trained_on(adapter)
    if base == settings.name:
        return base, settings.revision or commit
    recipe = storage.join(storage.parent(adapter), "recipe.yaml")
    of_run = storage.name(adapter) == "adapter" and storage.exists(recipe)
    theirs = parse_yaml(storage.read(recipe), recipe)["model"] if of_run else {}
    from_a_run = storage.name(base) == "model" and storage.exists(storage.join(storage.parent(base), "run.json"))
    if not from_a_run and not (theirs.get("init_from") and theirs["name"] == settings.name):
        return settings.name, settings.revision
    if not storage.exists(storage.join(base, "config.json")):
        raise UserError(f"{adapter} was trained on {base}, which is gone; give its new place as model.name")
    return base, None


def record_base(adapter: str, files: ModelFiles) -> None:
    storage.write_json(storage.join(adapter, _BASE), {"version": 1, "weights": files.weights_key})


def check_base(adapter: str | None, files: ModelFiles) -> list[str]:
    """Refuse a base whose folder now holds other weights. Returns a note if another one may have been named."""
    if not adapter or not files.weights_key:
        return []
    (base, commit), saved = trained_on(adapter), storage.read_json(storage.join(adapter, _BASE))
    if saved and base == files.name and not commit and saved["weights"] != files.weights_key:
        raise UserError(f"the weights in {base} have changed since {adapter} was trained on them")
    same = saved["weights"] == files.weights_key if saved else base == files.name and commit in (None, files.commit)
    then, now = ("@".join(filter(None, one)) for one in ((base, commit), (files.name, files.commit)))
    return [] if same else [f"The adapter was trained over {then}, and now goes on {now}."]


def is_hub_name(name: str) -> bool:
    return not name.startswith("/") and "://" not in name


def find_model(settings: ModelSettings) -> ModelFiles:
    name, revision = starting_model(settings)
    on_hub = is_hub_name(name)
    folder = _snapshot(name, revision, _SMALL) if on_hub else name
    config = storage.read_json(storage.join(folder, "config.json"))
    if config is None:
        adapter = storage.exists(storage.join(folder, "adapter_config.json"))
        hint = "; it is an adapter, so name its base model here and it in model.init_from" if adapter else ""
        raise UserError(f"model.name: {name} has no config.json{hint}")
    commit = os.path.basename(folder) if on_hub else None
    weights_key = commit or digest_files(folder, _weights_of(name, folder))
    return ModelFiles(name, commit, config, digest_files(folder, _SMALL), weights_key)
