"""Converting between transformers' `config.json` and our config, and finding the options that a format cannot express.

A settings map takes each key of `config.json` to our field, or to our field and the default for a missing key.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from transformer_jax.errors import InputError
from transformer_jax.model.config import Activation, TransformerConfig

Settings = dict[str, str | tuple[str, Any]]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh", "silu": "silu", "swish": "silu",
}  # fmt: skip
# In any family, these only describe the model's origin, or concern speed, return values, other heads and pipelines.
_HARMLESS = (
    "model_type", "architectures", "torch_dtype", "dtype", "name_or_path", "finetuning_task", "tokenizer_class",
    "is_encoder_decoder", "initializer_range", "gradient_checkpointing", "chunk_size_feed_forward", "torchscript",
    "use_bfloat16", "tf_legacy_loss", "attn_implementation", "return_dict", "output_past", "id2label", "label2id",
    "num_labels", "problem_type", "classifier_dropout", "sep_token_id", "task_specific_params", "tie_word_embeddings",
    "transformers.js_config",
)  # fmt: skip
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")
ROTARY_FIELDS = ("rotary_base", "rotary_scaling", "rotary_original_len")
_LLAMA3_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_HARMLESS_WHEN_OFF = ("pruned_heads", "tie_encoder_decoder", "add_cross_attention", "is_decoder")


def unknown_settings(saved: dict, known: Collection[str]) -> dict[str, str]:
    """The settings that are neither `known` nor harmless in every family, each with how it is treated."""
    unknown = {
        key: "ignored"
        for key, value in saved.items()
        if not (key in known or key in _HARMLESS or key.startswith("_") or (key in _HARMLESS_WHEN_OFF and not value))
    }
    # The pipelines of transformers put it before each text. An encoder-decoder has taken it as its source prefix.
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


def our_rotary_fields(saved: dict) -> dict[str, Any]:
    """transformers 4 writes `rope_theta` and `rope_scaling`, and transformers 5 joins them in `rope_parameters`."""
    rope = {key: saved[key] for key in ("rope_theta", "partial_rotary_factor") if saved.get(key)}
    rope.update(saved.get("rope_scaling") or saved.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise InputError(f"rope_scaling with the rope_type {kind} is not supported, only default, linear and llama3")
    for key, value in (_LLAMA3_BAND | {"partial_rotary_factor": 1.0}).items():
        if rope.get(key, value) != value:
            raise InputError(f"{key}={rope[key]} is not supported, only {value}")
    original_len = rope.get("original_max_position_embeddings", saved.get("max_position_embeddings"))
    return {
        "rotary_base": float(rope.get("rope_theta", 10000)),
        "rotary_scaling": 1.0 if kind == "default" else float(rope["factor"]),
        "rotary_original_len": original_len if kind == "llama3" else None,
    }


def their_rope_settings(config: TransformerConfig) -> dict:
    """In the form of transformers 4, which transformers 5 reads too."""
    scaling: dict[str, Any] = {"rope_type": "linear", "factor": float(config.rotary_scaling)}
    if original_len := config.rotary_original_len:
        scaling |= {"rope_type": "llama3", "original_max_position_embeddings": original_len, **_LLAMA3_BAND}
    return {"rope_theta": config.rotary_base} | ({} if config.rotary_scaling == 1 else {"rope_scaling": scaling})


def our_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise InputError(f"the activation {name} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def their_activation(config: TransformerConfig) -> str:
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)


def unsupported_options(config: TransformerConfig, carried: Collection[str], needed: dict[str, Any]) -> dict[str, str]:
    """A message for each option that the format cannot express. An option not named below must have its default.

    Args:
        carried: The options that may have any value.
        needed: The options that must have this value, or one of the values in a tuple.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    # Unless it says otherwise, a format has one size of vocabulary.
    defaults["src_vocab_size"] = config.tgt_vocab_size
    free, unsupported = {*carried, *_ignored_options(config)} - needed.keys(), {}
    for option, values in (defaults | needed).items():
        allowed, value = values if isinstance(values, tuple) else (values,), getattr(config, option)
        if option not in free and value not in allowed:
            wanted = " or ".join("it unset" if choice is None else str(choice) for choice in allowed)
            unsupported[option] = f"model.{option}={value} (it needs {wanted})"
    if "positions" in unsupported:  # One message covers the settings of these positions too.
        unsupported = {
            option: fault for option, fault in unsupported.items() if not option.startswith(("rotary_", "relative_"))
        }
    return unsupported


def refuse_unsupported(target: str, unsupported: dict[str, str]) -> None:
    if unsupported:
        raise InputError(
            f"{target} cannot express {', '.join(unsupported.values())}; "
            "train with those values, or try the other format for an encoder-decoder"
        )


def _ignored_options(config: TransformerConfig) -> list[str]:
    """The options that do not change what this model computes once it is trained."""
    is_ignored = {
        "final_norm": config.has_final_norm == config.pre_norm,
        "d_head": config.head_width * config.num_heads == config.d_model,
        "relative_buckets": config.positions != "relative",
        "relative_max_distance": config.positions != "relative",
        "share_relative_bias": config.positions != "relative",
        **dict.fromkeys(ROTARY_FIELDS, config.positions != "rotary"),
        "experts_per_token": config.num_experts == 1,
    }
    return ["dropout", "attention_dropout", "token_dropout", *(option for option in is_ignored if is_ignored[option])]
