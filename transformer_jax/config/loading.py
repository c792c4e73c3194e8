"""From a YAML file or a dict, and `key=value` overrides to a validated config."""

import collections
import difflib
import os
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from transformer_jax.checkpoints.migrate import upgrade_config
from transformer_jax.checkpoints.run_checkpoints import checkpoints_of, newest_sound_record
from transformer_jax.config.schema import RunConfig
from transformer_jax.config.strict_yaml import MAX_BYTES, MAX_DEPTH, parse_yaml
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike, is_remote, read_bytes

DEMO = Path(__file__).with_name("demo.yaml")


def read_config(path: str | None, overrides: Sequence[str] = ()) -> RunConfig:
    return validated(read_settings(path, overrides))


def read_settings(path: str | None, overrides: Sequence[str] = ()) -> dict:
    """From a command line. With no path, the overrides are the whole config if they name a corpus or a task, and
    otherwise change the demo."""
    stands_alone = any(text.startswith(("data.train", "data=", "task=")) for text in overrides)
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (equals and key):
            raise InputError(f"{override!r} is not an override; write key=value, as in training.max_steps=100")
        # Scalars stay text for pydantic to convert: YAML would take "task: " for a mapping.
        value = parse_yaml(text, key) if text.startswith(("[", "{")) or text == "null" else text
        if values.get(key, value) != value:
            warnings.warn(f"{key} is given twice, and only the last counts; a list is written [a,b]", stacklevel=1)
        values[key] = value
    return settings_of(path if path is not None else {} if stands_alone else DEMO, values)


def settings_of(config: Mapping | PathLike, overrides: Mapping[str, Any] | None = None) -> dict:
    """A copy of a mapping; or those of a YAML file, or of a run or its checkpoints. Keys may be dotted."""
    if isinstance(config, Mapping):
        settings = upgrade_config(_nested(config))
    elif isinstance(config, str | os.PathLike):
        name, path = os.fspath(config), Path(config).expanduser()
        if is_remote(name) or path.is_dir():
            settings = _stored_settings(name if is_remote(name) else str(path))
        else:
            settings = upgrade_config(_nested(_file_settings(path)))
    else:
        raise InputError(f"the config must be a dict or a path, not a {type(config).__name__}")
    if not isinstance(overrides, Mapping | None):
        raise InputError('overrides must be a dict with dotted keys, such as {"training.max_steps": 100}')
    for key, value in _outer_first((overrides or {}).items()):
        _set(settings, key, _nested(value))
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


def _file_settings(file: Path) -> dict:
    if {".csv", ".tsv", ".jsonl"} & set(map(str.lower, file.suffixes)):
        raise InputError(f"{file} is not a config; to train on its pairs, write data.train={file}")
    settings = parse_yaml(read_bytes(file, MAX_BYTES), str(file))
    if not isinstance(settings, dict):
        raise InputError(f"{file} must hold keys and values, such as 'output_dir: runs/first'")
    return settings


def _stored_settings(path: str) -> dict:
    directory = checkpoints_of(path)
    settings = newest_sound_record(directory)["config"]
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
        _set(settings, key, {} if isinstance(leaf, Mapping) else _nested(leaf))
    return settings


def _leaves(section: Mapping, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping) and value:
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
            return f"{key}: {error['ctx']['error']}"
        case "model_type":
            return f"{key} must hold keys and values, not {given}"
    return f"{key}: {error['msg'][0].lower()}{error['msg'][1:]}, not {given}"
