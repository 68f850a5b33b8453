"""A manifest as YAML, and a user's patch to it."""

import os
import re
from typing import Any

import yaml

from raytune_vlm import storage
from raytune_vlm.data.tables import read_text
from raytune_vlm.errors import UserError
from raytune_vlm.recipe import absolute
from raytune_vlm.yaml_text import Dumper, parse_yaml

_NAMED_BY = {"containers": "name", "env": "name", "volumes": "name", "imagePullSecrets": "name"}
_NAMED_BY |= {"volumeMounts": "mountPath", "workerGroupSpecs": "groupName"}


class _Dumper(Dumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        """kubectl reads more words as numbers and Booleans than PyYAML does, such as 1e3 and y."""
        doubtful = re.fullmatch(r"[yYnN]|[-+]?[\d_.]+[eE][-+]?\d+|[-+]?0[\doObBxX][\da-fA-F_]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else "'" if doubtful else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_patch(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not storage.exists(file := absolute(path)) or storage.is_folder(file):
        raise UserError(f"--patch: there is no file {path}")
    patch = parse_yaml(read_text(file), str(path))
    if not isinstance(patch, dict) or not patch.keys() <= {"apiVersion", "kind", "metadata", "spec"}:
        raise UserError(f"--patch: {path} must be laid out as the manifest is, under `metadata` and `spec`")
    return patch


def patched(tree: Any, patch: Any, where: str = "") -> Any:
    """Mappings are merged, null removes a key, and the items of a named list are merged by name. The rest replaces."""
    if patch is not None and isinstance(tree, dict | list) and not isinstance(patch, type(tree)):
        raise UserError(f"--patch: {where} must be a {'list' if isinstance(tree, list) else 'mapping'}")
    if where in ("apiVersion", "kind") and patch != tree:
        raise UserError(f"--patch: it is for {patch}, and the manifest is {tree}")
    if isinstance(patch, dict):
        old = tree if isinstance(tree, dict) else {}
        new = {key: patched(old.get(key), value, f"{where}.{key}".lstrip(".")) for key, value in patch.items()}
        return {key: value for key, value in (old | new).items() if value is not None}
    if not (isinstance(patch, list) and tree and (key := _NAMED_BY.get(where.rpartition(".")[2]))):
        return patch
    for item in patch:
        if not isinstance(item, dict) or (key not in item and key != "groupName"):
            raise UserError(f"--patch: each item of {where} needs its `{key}`")
        meant = [item.get(key, one[key]) == one[key] for one in tree]  # a group without a name stands for all
        tree = [patched(one, item, where + "[]") if is_it else one for one, is_it in zip(tree, meant, strict=True)]
        tree += [item] * (not any(meant))
    return tree
