"""Weights with an option spelled out in them, for a format that lacks the option."""

import numpy as np
from flax.traverse_util import flatten_dict

from transformer_jax.interop.names import Tensors
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.embeddings import sines_first

SHARED_TABLE = "shared_embedding/embedding"
SOURCE_TABLE, TARGET_TABLE = "src_embedding/tokens/embedding", "tgt_embedding/tokens/embedding"


def by_path(variables: dict) -> Tensors:
    return {path: np.asarray(weight) for path, weight in flatten_dict(variables["params"], sep="/").items()}


def with_every_head(config: TransformerConfig, weights: Tensors) -> Tensors:
    """Spells out `num_kv_heads`: a group's keys and values are repeated for each of its heads."""

    def repeated(weight: np.ndarray, groups: int) -> np.ndarray:
        heads = weight.reshape(*weight.shape[:-1], groups, -1)
        return heads.repeat(config.num_heads // groups, -2).reshape(*weight.shape[:-1], -1)

    return weights | {
        path: repeated(weight, config.num_kv_heads)
        for path, weight in weights.items()
        if config.num_kv_heads and ("/key/" in path or "/value/" in path)
    }


def with_own_tables(config: TransformerConfig, weights: Tensors) -> Tensors:
    """Spells out an encoder-decoder's `share_embeddings`, `tie_output` and `padding_idx`."""
    tables = {
        path: _table(config, weights[SHARED_TABLE if config.share_embeddings else path])
        for path in (SOURCE_TABLE, TARGET_TABLE)
    }
    others = {path: weight for path, weight in weights.items() if path != SHARED_TABLE}
    return {"output/kernel": tables[TARGET_TABLE].T} | others | tables


def without_scales(config: TransformerConfig, weights: Tensors, tied: bool) -> Tensors:
    """Spells out a language model's `scale_embeddings`, `scale_output` and `padding_idx`.

    It gets an output layer of its own unless it is to stay `tied`. Then the final norm undoes the table's scale.
    """
    table = _table(config, weights["embedding/tokens/embedding"])
    up = config.d_model**0.5 if config.scale_embeddings else 1.0
    down = config.d_model**-0.5 if config.scale_output else 1.0
    if tied:
        changed = {path: weight * (down / up) for path, weight in weights.items() if "/final_norm/" in path}
    else:
        changed = {"output/kernel": weights.get("output/kernel", table.T) * down}
    return weights | changed | {"embedding/tokens/embedding": table * up}


def with_sines_first(config: TransformerConfig, weights: Tensors) -> Tensors:
    """Turns "sinusoidal" positions into "sines_then_cosines", by reordering the axis that is the residual stream's."""
    if config.positions != "sinusoidal":
        return weights
    order, reordered = sines_first(config.d_model), {}
    for path, weight in weights.items():
        *_, layer, kind = path.split("/")
        if layer in ("query", "key", "value", "hidden") or path.startswith("output/"):
            reordered[path] = weight[order] if kind == "kernel" else weight
        else:
            reordered[path] = weight[..., order]
    return reordered


def _table(config: TransformerConfig, stored: np.ndarray) -> np.ndarray:
    table = stored.copy()
    if config.padding_idx is not None:
        table[config.padding_idx] = 0
    return table
