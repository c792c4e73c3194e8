"""Attention as one kernel, which never stores the weights."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.model.cache import KeyValues
from transformer_jax.model.variants.relative_bias import Bias
from transformer_jax.ops.masks import Mask, checked_mask

Backend = Literal["plain", "cudnn", "xla"]


def fused_attention(
    queries: Float[Array, "batch heads queries d_head"],
    to: KeyValues,
    mask: Mask | None,
    bias: Bias | None,
    scale: float | None,
    backend: Literal["cudnn", "xla"],
) -> Float[Array, "batch heads queries d_head"]:
    """What plain attention gives, from `jax.nn.dot_product_attention`, with inputs shaped as cuDNN needs."""
    batch, heads, length, _ = queries.shape
    keys = to.values.shape[2]
    mask = checked_mask(mask, (batch, heads, length, keys))
    mask = jnp.ones((1, 1, 1, 1), bool) if mask is None else mask
    mask = _even(jnp.broadcast_to(mask, (batch, mask.shape[1], length, keys)), 2, 3)
    # A query that sees nothing could give NaN, so it sees everything and its output is dropped.
    sees_a_key = mask.any(axis=-1, keepdims=True)
    if bias is not None:
        bias = _even(jnp.broadcast_to(bias, (batch, heads, length, keys)), 2, 3).astype(queries.dtype)
    query, key, value = (_even(x, 2).swapaxes(1, 2) for x in (queries, to.keys.mT, to.values))
    output = jax.nn.dot_product_attention(
        query, key, value, bias, mask | ~sees_a_key, scale=scale, implementation=backend
    )
    return jnp.where(sees_a_key, output.swapaxes(1, 2), 0)[:, :, :length]


def _even(x: Array, *axes: int) -> Array:
    return jnp.pad(x, [(0, size % 2 if axis in axes else 0) for axis, size in enumerate(x.shape)])
