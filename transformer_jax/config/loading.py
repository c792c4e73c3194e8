"""From a YAML file or a dict, and `key=value` overrides, to a validated config."""

import collections
import copy
import difflib
import itertools
import json
import os
import re
import reprlib
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from transformer_jax.checkpoints.migrate import upgrade_config
from transformer_jax.checkpoints.run_folder import latest_intact_record
from transformer_jax.checkpoints.run_layout import checkpoint_dir_of, is_run
from transformer_jax.config.schema import RunConfig
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike, is_remote, read_bytes

DEMO = Path(__file__).with_name("demo.yaml")
MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1_000_000, 32, 50_000


def read_config(path: str | None, overrides: Sequence[str] = ()) -> RunConfig:
    return validated(read_settings(path, overrides))


def read_settings(path: str | None, overrides: Sequence[str] = ()) -> dict:
    """The settings of a command line.

    With no path, the overrides are the whole config if they name a corpus or a task, and otherwise change the demo.
    """
    stands_alone = any(text.startswith(("data.train", "data=", "task=")) for text in overrides)
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (equals and key):
            raise InputError(f"{override!r} is not an override; write key=value, as in training.max_steps=100")
        value = _override_value(key, text)
        if values.get(key, value) != value:
            warnings.warn(f"{key} is given twice, and only the last counts; a list is written [a,b]", stacklevel=1)
        values[key] = value
    return settings_of(path if path is not None else {} if stands_alone else DEMO, values)


def settings_of(config: Mapping | PathLike, overrides: Mapping[str, Any] | None = None) -> dict:
    """The nested settings of a mapping, a YAML file, or a run or its checkpoints. Keys may be dotted."""
    if isinstance(config, Mapping):
        settings = _nested(config)
    elif isinstance(config, str | os.PathLike):
        name, path = os.fspath(config), Path(config).expanduser()
        if is_remote(name) or path.is_dir():
            run = name if is_remote(name) else str(path)
            settings = stored_settings(run, latest_intact_record(checkpoint_dir_of(run)))
        else:
            settings = _nested(_file_settings(path))
            settings = upgrade_config(settings) if is_run(path.parent) else settings
    else:
        raise InputError(f"the config must be a dict or a path, not a {type(config).__name__}")
    if not isinstance(overrides, Mapping | None):
        raise InputError('overrides must be a dict with dotted keys, such as {"training.max_steps": 100}')
    for key, value in _outer_first((overrides or {}).items()):
        _set(settings, key, _value_of(key, value))
    return settings


def validated(settings: dict) -> RunConfig:
    try:
        return RunConfig.model_validate(settings)
    except pydantic.ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        raise InputError(_explain(min(error.errors(), key=lambda e: e["type"] != "extra_forbidden"))) from error


def config_keys(section: type[pydantic.BaseModel] = RunConfig, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its pydantic field."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field
        for kind in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
                keys |= config_keys(kind, f"{prefix}{name}.")
    return keys


def _override_value(key: str, text: str) -> Any:
    if text.startswith(("[", "{")) or text == "null":
        return parse_yaml(f"extra: {text}", key)["extra"] if _is_extra(key) else parse_yaml(text, key)
    # Other scalars stay text for the schema to convert: YAML would take "task: " for a mapping.
    return _number_bool_or_text(text) if _is_extra(key) else text


def _file_settings(file: Path) -> dict:
    if {".csv", ".tsv", ".jsonl"} & set(map(str.lower, file.suffixes)):
        raise InputError(f"{file} is not a config; to train on its pairs, write data.train={file}")
    settings = parse_yaml(read_bytes(file, MAX_BYTES), str(file))
    if not isinstance(settings, dict):
        raise InputError(f"{file} must hold keys and values, such as 'output_dir: runs/first'")
    return settings


def stored_settings(path: str, record: dict) -> dict:
    """The config in a checkpoint's `record`, for the run or checkpoint folder at `path`, which may have moved."""
    directory, settings = checkpoint_dir_of(path), copy.deepcopy(record["config"])
    if not is_remote(path) and (is_remote(directory) or not Path(directory).samefile(path)):
        settings["output_dir"] = path
    else:
        settings["checkpoint"]["dir"] = directory
    return settings


def _nested(value: Any) -> Any:
    """A copy in which each dotted key has become sections."""
    if isinstance(value, list | tuple):
        return [_nested(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    settings: dict = {}
    leaves = _outer_first(_leaves(value))
    for key, count in collections.Counter(key for key, _ in leaves).items():
        if count > 1:
            raise InputError(f"the config key {key} appears twice")
    for key, leaf in leaves:
        _set(settings, key, _value_of(key, leaf))
    return settings


def _value_of(key: str, value: Any) -> Any:
    """Inside a value of the `extra` section, a dot in a key is the user's own."""
    return copy.deepcopy(value) if key.startswith("extra.") else _nested(value)


def _leaves(section: Mapping, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping) and value and not f"{prefix}{name}".startswith("extra."):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _outer_first(items: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Set later, `data.train` would undo `data.train.columns`."""
    return sorted(items, key=lambda item: item[0].count("."))


def _set(settings: Any, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    if len(parents) >= MAX_DEPTH:
        raise InputError(f"the key {reprlib.repr(key)} is nested more than {MAX_DEPTH} deep")
    try:
        for name in parents:
            if name in ("train", "valid") and isinstance(settings, dict) and isinstance(settings.get(name), str | Path):
                settings[name] = {"path": settings[name]}
            if isinstance(settings, dict) and settings.get(name) is None:
                settings[name] = {}
            settings = settings[int(name) if isinstance(settings, list) else name]
        settings[int(last) if isinstance(settings, list) else last] = value
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"cannot set {key}: the config has a single value, or a list without that index, there"
        ) from error


def _explain(error: Any) -> str:
    key, given = ".".join(map(str, error["loc"])), reprlib.repr(error["input"])[:100]
    match error["type"]:
        case "extra_forbidden":
            close = difflib.get_close_matches(key, config_keys(), n=1, cutoff=0.5)
            return f"unknown config key {key}" + (f"; did you mean {close[0]}?" if close else "")
        case "missing":
            return f"the config needs {key}"
        case "value_error":
            return f"{key}: " * bool(key) + str(error["ctx"]["error"])
        case "model_type":
            return f"{key} must hold keys and values, not {given}"
    return f"{key}: {error['msg'][0].lower()}{error['msg'][1:]}, not {given}"


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """YAML that has no key twice, that changes no text, and that cannot exhaust time or memory."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{origin}, line {line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:  # A number of thousands of digits is a ValueError.
        raise InputError(f"{origin} is not valid YAML in UTF-8: {str(error).splitlines()[0]}") from error


class _Loader(yaml.SafeLoader):
    _depth = _values = 0
    _untyped: Collection[yaml.Node] = ()  # Those under `extra`, which has no schema to convert them.

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth, self._values = self._depth + 1, self._values + 1
        _check_size(self._depth, self._values, self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """What YAML would change, such as `no`, `007`, `1.10` or a date, stays text for the schema to convert."""
        kind = node.tag.rpartition(":")[2]
        if isinstance(node, yaml.ScalarNode) and node in self._untyped and node.style is None and kind != "null":
            return _number_bool_or_text(node.value)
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
        sections = node.value if isinstance(node, yaml.MappingNode) else ()
        extras = (value for key, value in sections if _is_extra(str(key.value)))
        self._untyped = {inner for value in extras for _, inner in _expanded(value)}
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


def _is_extra(key: str) -> bool:
    return key.partition(".")[0] == "extra"


def _number_bool_or_text(text: str) -> Any:
    """By JSON's rules, under which `1e-4` is a number, and `no` and `007` are text."""
    return json.loads(text) if re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", text, re.A) else text
