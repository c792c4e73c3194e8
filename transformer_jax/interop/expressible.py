"""Whether a format can express a model. An option that an export does not name must be at its default."""

import dataclasses
from collections.abc import Collection
from typing import Any

from transformer_jax.errors import InputError
from transformer_jax.model.config import TransformerConfig


def faults_of(config: TransformerConfig, carried: Collection[str], needed: dict[str, Any]) -> dict[str, str]:
    """What is wrong with each option that the format cannot express.

    Args:
        carried: The options that may have any value.
        needed: The options that must have this value, or one of a tuple of them.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    # Unless it says otherwise, a format has one size of vocabulary.
    defaults["src_vocab_size"] = config.tgt_vocab_size
    free, faults = {*carried, *_without_effect(config)} - needed.keys(), {}
    for option, values in (defaults | needed).items():
        allowed, value = values if isinstance(values, tuple) else (values,), getattr(config, option)
        if option not in free and value not in allowed:
            wanted = " or ".join("it unset" if one is None else str(one) for one in allowed)
            faults[option] = f"model.{option}={value} (it needs {wanted})"
    if "positions" in faults:  # Their settings go with them.
        faults = {option: fault for option, fault in faults.items() if not option.startswith(("rotary_", "relative_"))}
    return faults


def refuse(target: str, faults: dict[str, str]) -> None:
    if faults:
        raise InputError(
            f"{target} cannot express {', '.join(faults.values())}; "
            "train with those values, or try the other format for an encoder-decoder"
        )


def _without_effect(config: TransformerConfig) -> list[str]:
    """The options that do not change what this model computes once it is trained."""
    idle = {
        "final_norm": config.has_final_norm == config.pre_norm,
        "d_head": config.head_width * config.num_heads == config.d_model,
        "relative_buckets": config.positions != "relative",
        "relative_max_distance": config.positions != "relative",
        "rotary_base": config.positions != "rotary",
        "experts_per_token": config.num_experts == 1,
    }
    return ["dropout", "attention_dropout", "token_dropout", *(option for option in idle if idle[option])]
