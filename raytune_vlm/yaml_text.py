"""YAML as recipes use it: what is written reads back the same, and no text takes long to refuse."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from raytune_vlm.errors import UserError

MAX_DEPTH = 64
MAX_VALUES = 50_000
MAX_CHARACTERS = 2_000_000
_TOO_DEEP = f"it is nested over {MAX_DEPTH} levels deep"
_TOO_LARGE = f"with its aliases written out, it has over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"


class _Loader(yaml.SafeLoader):
    """Safe YAML in which `1e-4` is a number and a repeated key is an error."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = self._values = self._characters = 0
        self._sizes: dict[int, tuple[int, int]] = {}  # of each finished node

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        values, characters, self._depth = self._values, self._characters, self._depth + 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=_TOO_DEEP, problem_mark=mark)
        node: Any = super().compose_node(parent, index)
        if is_alias and id(node) not in self._sizes:
            raise yaml.MarkedYAMLError(problem="an alias is inside what it names", problem_mark=mark)
        own = self._sizes[id(node)] if is_alias else (1, len(node.value) * isinstance(node, yaml.ScalarNode))
        self._values, self._characters = self._values + own[0], self._characters + own[1]
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise yaml.MarkedYAMLError(problem=_TOO_LARGE, problem_mark=mark)
        self._sizes[id(node)], self._depth = (self._values - values, self._characters - characters), self._depth - 1
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _refuse_repeats(node)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            problem = f"this is no {node.tag.rpartition(':')[2]}; if it is text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def _refuse_repeats(node: yaml.MappingNode) -> None:
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        seen.add(key.value)


class Dumper(yaml.SafeDumper):
    """Quotes the text that would come back as a number, and escapes the line breaks that would come back changed."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
        return super().represent_scalar(tag, value, '"' if re.search("[\x85\u2028\u2029]", value) else style)


for _kind in (_Loader, Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def parse_yaml(text: str | bytes, origin: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{origin} has over {MAX_CHARACTERS:,} characters, the limit for YAML")
    try:
        loader = _Loader(text)
        loader.name = origin
        return loader.get_single_data()
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two from an escape beyond Unicode
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def dump_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def own_copy(tree: Any, key: str = "", depth: int = 0) -> Any:
    """In which no two places share a value, so that an override changes only one. Refuses what cannot be saved."""
    place = f"{key or 'recipe':.100}"
    if depth > MAX_DEPTH:
        raise UserError(f"{place}: {_TOO_DEEP}")
    if isinstance(tree, Mapping):
        inner = {own_copy(name, key): value for name, value in tree.items()}
        return {name: own_copy(value, f"{key}.{name}".lstrip("."), depth + 1) for name, value in inner.items()}
    if isinstance(tree, list):
        return [own_copy(value, f"{key}.{at}", depth + 1) for at, value in enumerate(tree)]
    if isinstance(tree, bytes) or (isinstance(tree, str) and re.search("[\ud800-\udfff]", tree)):
        raise UserError(f"{place}: is not UTF-8 text")
    if isinstance(tree, int) and abs(tree) >= 1 << 64:
        raise UserError(f"{place}: the number is too large; if it is text, put it in quotes")
    return tree
