"""Attention (section 3.2 of the paper)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.errors import InputError
from transformer_jax.model.cache import KeyValues
from transformer_jax.model.dropout import Dropout
from transformer_jax.model.linear import Linear
from transformer_jax.model.masks import Mask, checked_mask

Weights = Float[Array, "batch heads queries keys"]


def attention_weights(
    queries: Float[Array, "batch heads queries d_k"],
    keys: Float[Array, "batch heads keys d_k"],
    mask: Mask | None = None,
) -> Weights:
    """`softmax(Q Kᵀ / sqrt(d_k))` in float32. A query that may see no key gets all zeros."""
    scores = jnp.matmul(queries, keys.mT, preferred_element_type=jnp.float32) * queries.shape[-1] ** -0.5
    mask = checked_mask(mask, scores.shape)
    if mask is None:
        return jax.nn.softmax(scores)
    # A finite floor, because a row of -inf would give NaN.
    weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(jnp.float32).min))
    return weights * mask.any(axis=-1, keepdims=True)


class SelfAttention(nn.Module):
    """One head of a sequence attending to itself, with no output projection.

    Attributes:
        d_k: Width of queries and keys.
        d_v: Width of values, and of the output.
        dtype: What the factors of matrix products are rounded to.
    """

    d_k: int
    d_v: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length d_model"], mask: Mask | None = None, *, return_weights: bool = False
    ) -> Array | tuple[Array, Array]:
        """Returns `[batch, length, d_v]`, and on request the weights `[batch, length, length]`."""
        queries = Linear(self.d_k, self.dtype, name="query")(x)
        keys = Linear(self.d_k, self.dtype, name="key")(x)
        values = Linear(self.d_v, self.dtype, name="value")(x)
        weights = attention_weights(queries[:, None], keys[:, None], mask)[:, 0]
        output = weights @ values
        return (output, weights) if return_weights else output


class MultiHeadAttention(nn.Module):
    """`Concat(head_1, ..., head_h) Wᴼ`, where each head attends with its own slice of Q, K and V.

    Attributes:
        d_model: Width of the output, and of all heads together.
        num_heads: How many heads; must divide `d_model`.
        dropout: Rate on the attention weights.
        dtype: What the factors of matrix products are rounded to.
    """

    d_model: int
    num_heads: int
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        if self.num_heads < 1 or self.d_model % self.num_heads:
            raise InputError(f"num_heads ({self.num_heads}) must divide d_model ({self.d_model})")
        self.query = Linear(self.d_model, self.dtype)
        self.key = Linear(self.d_model, self.dtype)
        self.value = Linear(self.d_model, self.dtype)
        self.output = Linear(self.d_model, self.dtype)
        self.drop = Dropout(self.dropout)

    def __call__(
        self,
        query: Float[Array, "batch queries d_model"],
        key: Float[Array, "batch keys d_model"] | None = None,
        value: Float[Array, "batch keys d_model"] | None = None,
        mask: Mask | None = None,
        *,
        train: bool = False,
        return_weights: bool = False,
    ) -> Array | tuple[Array, Weights]:
        """`key` defaults to `query`, and `value` to `key`.

        Returns `[batch, queries, d_model]`, and on request the weights before dropout.
        """
        key_values = self.project(query if key is None else key, value)
        output = self.attend(query, key_values, mask, train=train)
        if return_weights:
            return output, attention_weights(self._split_heads(self.query(query)), key_values.keys, mask)
        return output

    def project(self, key: Array, value: Array | None = None) -> KeyValues:
        """The half of the work that does not depend on the queries, which a decoder caches."""
        value = key if value is None else value
        return KeyValues(self._split_heads(self.key(key)), self._split_heads(self.value(value)))

    def attend(self, query: Array, to: KeyValues, mask: Mask | None = None, *, train: bool = False) -> Array:
        queries = self._split_heads(self.query(query))
        weights = self.drop(attention_weights(queries, to.keys, mask), train=train)
        heads = weights.astype(to.values.dtype) @ to.values
        return self.output(heads.swapaxes(1, 2).reshape(*query.shape[:2], self.d_model))

    def _split_heads(self, x: Float[Array, "batch length d_model"]) -> Float[Array, "batch heads length d_head"]:
        heads = x.reshape(*x.shape[:2], self.num_heads, self.d_model // self.num_heads)
        return heads.swapaxes(1, 2).astype(self.dtype)
