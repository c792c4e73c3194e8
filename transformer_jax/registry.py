"""The parts that a config or a saved model names. Built-in parts are registered in the same way as a user's."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from transformer_jax.errors import InputError

Part = TypeVar("Part")

# Each kind, and the modules that register its built-in parts.
_KINDS = {
    "attention": ["model.attention"],
    "feed_forward": ["model.feed_forward", "model.variants.experts"],
    "encoder_layer": ["model.layers"],
    "decoder_layer": ["model.layers"],
    "model": ["model.transformer", "model.variants.decoder_only", "model.variants.encoders", "model.variants.whisper"],
    "loss": ["tasks.next_token"],
    "optimizer": ["training.optimizer"],
    "schedule": ["training.optimizer"],
    "task": ["tasks.translation", "tasks.language_model", "tasks.denoising", "tasks.speech"],
}
_parts: dict[str, dict[str, Any]] = {kind: {} for kind in _KINDS}
_replacements = 0


def register(kind: str, name: str) -> Callable[[Part], Part]:
    """A decorator that gives a class or a function the name by which configs and saved models find it.

    `kind` is "attention", "feed_forward", "encoder_layer", "decoder_layer", "model", "loss", "optimizer",
    "schedule" or "task". A definition that runs again, as in a notebook, replaces itself. No other definition can
    take its name.
    """
    if kind not in _KINDS:
        raise InputError(f"{kind!r} cannot be registered; the kinds are {', '.join(_KINDS)}")
    if not (isinstance(name, str) and name):
        raise InputError(f'register takes a kind and a name, as in register("{kind}", "mine"), not {name!r}')

    def add(part: Part) -> Part:
        global _replacements
        if not callable(part):
            raise InputError(f"the {kind} {name!r} must be a class or a function, not {part!r}")
        # While a built-in module is being imported, importing its siblings could make a cycle.
        holder = (_parts[kind] if _is_built_in(part) else _known(kind)).get(name, part)
        if holder is not part:
            if _is_built_in(holder) or _definition(holder) != _definition(part):
                raise InputError(f"the {kind} name {name!r} is taken by {_title(holder)}; choose another")
            _replacements += 1
            importlib.import_module("jax").clear_caches()  # Compiled functions know a part only by its name.
        _parts[kind][name] = part
        return part

    return add


def look_up(kind: str, name: str) -> Any:
    parts = _parts[kind] if name in _parts[kind] else _known(kind)
    if name not in parts:
        raise InputError(
            f"unknown {kind} {name!r}; the known ones are {', '.join(sorted(parts))}. "
            "If it is yours, import the code that registers it, or pass that code as --plugin"
        )
    return parts[name]


def name_of(kind: str, part: Any) -> str | None:
    return next((name for name, known in _known(kind).items() if known is part), None)


def accepted_by(function: Callable, **settings: Any) -> dict[str, Any]:
    """The settings that `function` has parameters for."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in settings.items() if name in parameters}


def custom_parts(model: Any) -> list[str]:
    """A description of each part of a model that is not built in."""
    parts = {f"the {kind} {name!r}": look_up(kind, name) for kind, name in model.config.blocks.items()}
    parts[f"the model {type(model).__name__}"] = type(model)
    return [title for title, part in parts.items() if not _is_built_in(part)]


def replacements() -> int:
    """How often a name has been registered again with new code. A cache that is keyed by name must include this."""
    return _replacements


def _known(kind: str) -> dict[str, Any]:
    for module in _KINDS[kind]:
        importlib.import_module(f"transformer_jax.{module}")
    return _parts[kind]


def _is_built_in(part: Any) -> bool:
    return str(getattr(part, "__module__", "")).startswith("transformer_jax.")


def _definition(part: Any) -> tuple[str, str]:
    """The names of its file and of the part. Its module's name differs between a script, a plugin and an import."""
    part = part.func if isinstance(part, functools.partial) else part
    file = getattr(sys.modules.get(getattr(part, "__module__", "")), "__file__", None)
    return Path(file or "").name, _title(part)


def _title(part: Any) -> str:
    return getattr(part, "__qualname__", type(part).__qualname__)
