"""A model's parts, and the JSON that describes all of them but the weights."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from transformer_jax import registry
from transformer_jax.checkpoints.migrate import FORMAT_VERSION, check_version, upgrade_description
from transformer_jax.data.arguments import with_tuples
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.model.blocks import require_blocks
from transformer_jax.model.config import TransformerConfig

_NOT_SAVED = ("config", "dtype", "attention_backend", "remat", "activation_dtype", "scan_layers", "parent", "name")


class Bundle(NamedTuple):
    model: Any
    variables: dict
    tokenizer: Tokenizer | None
    decoding: DecodingOptions = DecodingOptions()

    def with_source_prefix(self, prefix: str | None) -> "Bundle":
        """None keeps the stored prefix, and "" removes it."""
        if prefix is None or self.tokenizer is None:
            return self
        return self._replace(tokenizer=self.tokenizer.with_source_prefix(prefix))


def describe(model: Model, tokenizer: Tokenizer | None, decoding: DecodingOptions) -> dict:
    family = registry.name_of("model", type(model))
    if family is None:
        raise InputError(
            f'a model folder cannot hold a {type(model).__name__} until register("model", NAME) names it; '
            "save_state takes its variables"
        )
    check_model(model)
    check_tokenizer(model, tokenizer)
    return {
        "format_version": FORMAT_VERSION,
        "family": family,
        "model": dataclasses.asdict(model.config),
        "front_end": _saved_fields(model),
        "tokenizer": tokenizer.description() if tokenizer else None,
        "decoding": dataclasses.asdict(decoding),
    }


def rebuild(description: dict, read: Callable[[str], bytes], origin: str) -> Bundle:
    """The described model, still without variables. `read` gives a tokenizer file by name."""
    check_version(description, origin)
    try:
        description = upgrade_description(description)
        attributes = {name: with_tuples(value) for name, value in description["front_end"].items()}
        config = TransformerConfig(**description["model"])
        model = registry.look_up("model", description["family"])(config=config, **attributes)
        require_blocks(config)
        tokenizer = description["tokenizer"] and Tokenizer.from_description(description["tokenizer"], read)
        check_tokenizer(model, tokenizer)
        return Bundle(model, {}, tokenizer, DecodingOptions(**description["decoding"]))
    except KeyError as error:
        raise InputError(f"{origin}: missing or unknown entry {error}") from error
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(f"{origin}: {error}") from error


def check_model(model: Model) -> None:
    """Checks what training and saving need from any module."""
    name = type(model).__name__
    if not isinstance(getattr(model, "config", None), TransformerConfig):
        raise InputError(f"{name} needs the field `config: tj.TransformerConfig`")
    if not callable(getattr(model, "example_inputs", None)):
        raise InputError(
            f"{name} needs a method `example_inputs(self)` that returns a tuple of small inputs for `init`"
        )
    for field in dataclasses.fields(model):
        try:
            hash(getattr(model, field.name) if field.name != "parent" else None)
        except TypeError:
            raise InputError(f"the field `{field.name}` of {name} must be hashable; make it a tuple") from None


def check_tokenizer(model: Model, tokenizer: Tokenizer | None) -> None:
    if tokenizer is None:
        return
    for side, rows in ((tokenizer.source_side, model.config.src_vocab_size), (tokenizer, model.config.tgt_vocab_size)):
        if side.vocab_size > rows:
            raise InputError(f"the tokenizer has {side.vocab_size} ids, but the model's vocabulary only {rows}")


def _saved_fields(model: Model) -> dict:
    """A field that JSON cannot hold needs no saving while it has its default."""
    name, saved = type(model).__name__, {}
    if type(model.config) is not TransformerConfig:
        raise InputError(f"a subclass of TransformerConfig cannot be saved; make its new fields those of {name}")
    for field in dataclasses.fields(model):
        value = getattr(model, field.name)
        if field.name in _NOT_SAVED or not field.init:
            if field.name not in ("config", "parent", "name") and field.init and field.default is dataclasses.MISSING:
                raise InputError(f"the field `{field.name}` of {name} is not saved, so it needs a default")
        elif _fits_json(value):
            saved[field.name] = value
        elif value != field.default:
            raise InputError(
                f"the field `{field.name}` of {name} cannot be saved: it holds {value!r}. Use a number, a string, "
                "a bool, None or a tuple of those, or make this value the field's default"
            )
    return saved


def _fits_json(value: Any) -> bool:
    """Whether JSON gives the value back unchanged, which is not so for an enum or a named tuple."""
    return all(map(_fits_json, value)) if type(value) is tuple else type(value) in (int, float, str, bool, type(None))
