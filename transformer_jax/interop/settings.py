"""Between a `config.json` of transformers and our config, by one map of settings.

A map takes each of their keys to our field, or to our field and the value that a missing key has.
"""

from typing import Any

from transformer_jax.errors import InputError
from transformer_jax.model.config import Activation, TransformerConfig

Settings = dict[str, str | tuple[str, Any]]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh", "silu": "silu", "swish": "silu",
}  # fmt: skip


def fields_of(settings: Settings) -> dict[str, str]:
    return {key: entry if isinstance(entry, str) else entry[0] for key, entry in settings.items()}


def to_config(saved: dict, settings: Settings, **others: Any) -> TransformerConfig:
    options: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, entry in settings.items():
        field, value = (entry, saved[key]) if isinstance(entry, str) else (entry[0], saved.get(key, entry[1]))
        if field in options and options[field] != value:
            raise InputError(f"{key} differs from {keys[field]}, which is not supported")
        options[field], keys[field] = value, key
    if "activation" in options:
        options["activation"] = our_activation(options["activation"])
    if "vocab_size" in settings:
        options |= dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), saved["vocab_size"])
    return TransformerConfig(**options | others)


def from_config(config: TransformerConfig, settings: Settings) -> dict:
    values = vars(config) | {"activation": their_activation(config)}
    values |= {"d_head": config.head_width, "num_kv_heads": config.num_kv_heads or config.num_heads}
    return {key: values[field] for key, field in fields_of(settings).items()}


def our_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise InputError(f"the activation {name} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def their_activation(config: TransformerConfig) -> str:
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)
