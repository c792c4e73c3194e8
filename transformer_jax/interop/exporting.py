"""What every export needs: a translator's plain weights and a check of its options."""

from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.errors import InputError
from transformer_jax.interop.names import Tensors
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer


def plain_weights(bundle: Bundle) -> tuple[TransformerConfig, Tensors, BaseTokenizer]:
    """The weights by path, without what other formats lack and what can be spelled out exactly.

    Each side gets its table and the output layer its kernel, the padding row is zero, and grouped keys
    and values are repeated for each head.
    """
    if not isinstance(bundle.model, Transformer) or bundle.tokenizer is None:
        raise InputError("only an encoder-decoder model with a tokenizer can be exported")
    config = bundle.model.config
    weights = {path: np.array(weight) for path, weight in flatten_dict(bundle.variables["params"], sep="/").items()}
    shared = weights.pop("shared_embedding/embedding", None)
    for side in ("src", "tgt"):
        table = weights.setdefault(f"{side}_embedding/tokens/embedding", shared)  # type: ignore[arg-type]
        if config.padding_idx is not None:
            table[config.padding_idx] = 0
    weights.setdefault("output/kernel", weights["tgt_embedding/tokens/embedding"].T)
    for path, weight in weights.items():
        if config.num_kv_heads and path.split("/")[-2] in ("key", "value"):
            heads = weight.reshape(*weight.shape[:-1], config.num_kv_heads, -1)
            weights[path] = heads.repeat(config.num_heads // config.num_kv_heads, -2).reshape(*weight.shape[:-1], -1)
    return config, weights, bundle.tokenizer


def require(config: TransformerConfig, target: str, **allowed: Any) -> None:
    """Refuses a model unless each named option has the allowed value, or one of a tuple of them."""
    actual = {**vars(config), "final_norm": config.has_final_norm, "d_head": config.head_width}
    choices = {option: values if isinstance(values, tuple) else (values,) for option, values in allowed.items()}
    if faults := [
        f"model.{option}={actual[option]} (it needs {' or '.join(map(str, values))})"
        for option, values in choices.items()
        if actual[option] not in values
    ]:
        raise InputError(
            f"{target} cannot express {', '.join(faults)}; try the other format, or train with those values"
        )


def vocabulary(tokenizer: BaseTokenizer, size: int) -> list[str]:
    """Every id's piece. A table may have more rows than its tokenizer has pieces."""
    return tokenizer.pieces(range(tokenizer.vocab_size)) + [f"<unused_{i}>" for i in range(tokenizer.vocab_size, size)]
