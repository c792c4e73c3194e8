"""Between a `config.json` of transformers and our config, by one map of settings.

A map takes each of their keys to our field, or to our field and the value that a missing key has.
"""

from collections.abc import Collection
from typing import Any

from transformer_jax.errors import InputError
from transformer_jax.model.config import Activation, TransformerConfig

Settings = dict[str, str | tuple[str, Any]]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh", "silu": "silu", "swish": "silu",
}  # fmt: skip
# Any family's: records of its origin, matters of speed and of what is returned, and settings of heads and pipelines.
_HARMLESS = (
    "model_type", "architectures", "torch_dtype", "dtype", "name_or_path", "finetuning_task", "tokenizer_class",
    "is_encoder_decoder", "initializer_range", "gradient_checkpointing", "chunk_size_feed_forward", "torchscript",
    "use_bfloat16", "tf_legacy_loss", "attn_implementation", "return_dict", "output_past", "id2label", "label2id",
    "num_labels", "problem_type", "classifier_dropout", "sep_token_id", "task_specific_params", "tie_word_embeddings",
)  # fmt: skip
_HARMLESS_WHEN_OFF = ("pruned_heads", "tie_encoder_decoder", "add_cross_attention", "is_decoder")


def unknown_settings(saved: dict, known: Collection[str]) -> dict[str, str]:
    """The settings that are neither `known` nor harmless in every family, each with what becomes of it."""
    unknown = {
        key: "ignored"
        for key, value in saved.items()
        if not (key in known or key in _HARMLESS or key.startswith("_") or (key in _HARMLESS_WHEN_OFF and not value))
    }
    # Their pipelines put it before each text. An encoder-decoder has already taken it as its source prefix.
    if unknown.pop("prefix", None) and str(saved["prefix"]).strip():
        unknown["prefix"] = "it is added only if you start the text with it"
    return unknown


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
