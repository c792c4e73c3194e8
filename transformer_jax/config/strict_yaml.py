"""YAML that has no key twice, that changes no text, and that cannot exhaust time or memory."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import yaml

from transformer_jax.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 50_000


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{origin}, line {line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:  # A number of thousands of digits is a ValueError.
        raise InputError(f"{origin} is not valid YAML in UTF-8: {str(error).splitlines()[0]}") from error


class _Loader(yaml.SafeLoader):
    _depth = _values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth, self._values = self._depth + 1, self._values + 1
        _check_size(self._depth, self._values, self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """What YAML would change, such as `no`, `007`, `1.10` or a date, stays text for the key's own type to read."""
        kind = node.tag.rpartition(":")[2]
        if not isinstance(node, yaml.ScalarNode) or kind not in ("bool", "timestamp", "int", "float"):
            return super().construct_object(node, deep)
        number = super().construct_object(node, deep) if kind in ("int", "float") else None
        return number if str(number) == node.value or (number and re.search("[exE]", node.value)) else node.value

    def construct_document(self, node: yaml.Node) -> Any:
        # An alias is one node in the text, but it may stand for any number of them, or for its own parent.
        for count, (depth, inner) in enumerate(_expanded(node), start=1):
            _check_size(depth, count, inner.start_mark)
            if isinstance(inner, yaml.MappingNode):
                _check_keys(inner)
        return super().construct_document(node)


def _expanded(node: yaml.Node, depth: int = 1) -> Iterator[tuple[int, yaml.Node]]:
    yield depth, node
    if isinstance(node, yaml.CollectionNode):
        for child in itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            yield from _expanded(child, depth + 1)


def _check_size(depth: int, values: int, mark: Any) -> None:
    if depth > MAX_DEPTH:
        raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=mark)
    if values > MAX_VALUES:
        raise yaml.MarkedYAMLError(problem=f"more than {MAX_VALUES:,} values, aliases included", problem_mark=mark)


def _check_keys(mapping: yaml.MappingNode) -> None:
    """PyYAML would keep the last of two equal keys, and silently lose a whole section."""
    seen = set()
    for key in (key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            raise yaml.MarkedYAMLError(problem=f"the key {key.value} appears twice", problem_mark=key.start_mark)
        seen.add(key.value)
