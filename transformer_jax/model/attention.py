"""Attention (section 3.2 of the paper)."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from transformer_jax.model.cache import KeyValues
from transformer_jax.model.config import TransformerConfig, check_heads
from transformer_jax.model.variants.positions import Bias, as_scores, rotate
from transformer_jax.ops.activations import softmax
from transformer_jax.ops.attention_kernels import Backend, Heads, fused_attention, prefers_plain
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.masks import Mask, structured
from transformer_jax.ops.matmul import Linear, matmul
from transformer_jax.registry import register

Weights = Float[Array, "batch heads queries keys"]


def attend(
    queries: Heads,
    to: KeyValues,
    mask: Mask | None,
    bias: Bias | None,
    scale: float,
    dropout: Callable[[Weights], Weights] | None = None,
) -> tuple[Heads, Weights]:
    """Equation 1, `softmax(Q Kᵀ / sqrt(d_k)) V`, and its weights. `scale` is the `1 / sqrt(d_k)`."""
    scores = matmul(queries, to.transposed_keys, queries.dtype) * scale
    if bias is not None:
        scores += as_scores(bias)
    weights = softmax(scores, structured(mask).as_array(scores.shape))
    return matmul(dropout(weights) if dropout else weights, to.values, queries.dtype, queries.dtype), weights


class SelfAttention(nn.Module):
    """One head of a sequence attending to itself, with no output projection.

    Attributes:
        d_k: Width of queries and keys.
        d_v: Width of values, and of the output.
        dtype: As in `Transformer`.
    """

    d_k: int
    d_v: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length d_model"], mask: Mask | None = None, *, return_weights: bool = False
    ) -> Array | tuple[Array, Array]:
        """Returns `[batch, length, d_v]`, and on request the weights `[batch, length, length]`."""
        queries = Linear(self.d_k, self.dtype, name="query")(x)[:, None]
        keys = Linear(self.d_k, self.dtype, name="key")(x)[:, None]
        values = Linear(self.d_v, self.dtype, name="value")(x)[:, None]
        output, weights = attend(queries, KeyValues(keys.mT, values), mask, None, self.d_k**-0.5)
        return (output[:, 0], weights[:, 0]) if return_weights else output[:, 0]


class MultiHeadAttention(nn.Module):
    """`Concat(head_1, ..., head_h) Wᴼ`, where each head attends with its own slice of Q, K and V.

    Applied with `mutable="attention"`, any module that contains it also returns its weights.

    Attributes:
        d_model: Width of the output.
        num_heads: How many heads; must divide `d_model` unless `d_head` is set.
        dropout: Rate on the attention weights.
        dtype, activation_dtype: As in `Transformer`.
        backend: As `Transformer.attention_backend`. Dropout, returned weights and decoding take the plain one.
        d_head, num_kv_heads, use_bias: As in `TransformerConfig`.
        scale: The factor on the scores, in place of `1 / sqrt(d_head)`.
        rotary_base: If set, queries and keys get rotary positions.
    """

    d_model: int
    num_heads: int
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32
    backend: Backend = "plain"
    d_head: int | None = None
    num_kv_heads: int | None = None
    use_bias: bool = True
    scale: float | None = None
    rotary_base: float | None = None
    activation_dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        check_heads(self.d_model, self.num_heads, self.d_head, self.num_kv_heads)
        self.d_k = self.d_head or self.d_model // self.num_heads
        kv_width = (self.num_kv_heads or self.num_heads) * self.d_k
        self.query, self.key, self.value, self.output = (
            Linear(width, self.dtype, self.use_bias, self.activation_dtype)
            for width in (self.num_heads * self.d_k, kv_width, kv_width, self.d_model)
        )
        self.drop = Dropout(self.dropout)

    def __call__(
        self,
        query: Float[Array, "batch queries d_model"],
        key: Float[Array, "batch keys d_model"] | KeyValues | None = None,
        value: Float[Array, "batch keys d_model"] | None = None,
        mask: Mask | None = None,
        *,
        bias: Bias | None = None,
        train: bool = False,
        return_weights: bool = False,
        position: Int[Array, "batch"] | None = None,
    ) -> Array | tuple[Array, Weights]:
        """`key` defaults to `query`, and `value` to `key`. `bias` is added to the scores.

        Returns `[batch, queries, d_model]`, and on request the weights before dropout. In a decoding step,
        `key` is a cache's keys and values, and `position` is the one that all of a row's queries share.
        """
        to = key if isinstance(key, KeyValues) else self.project(query if key is None else key, value)
        queries = self._split_heads(self.query(query), self.rotary_base, position)
        scale = self.d_k**-0.5 if self.scale is None else self.scale
        dropout = functools.partial(self.drop, train=True) if train and self.dropout else None
        sows = self.is_mutable_collection("attention") and not self.is_initializing()

        is_plain = prefers_plain(self.backend, queries.shape[2], to.values.shape[2])
        if is_plain or dropout or return_weights or sows or position is not None:
            heads, weights = attend(queries, to.for_each_of(self.num_heads), mask, bias, scale, dropout)
        else:
            heads = fused_attention(self.backend, queries, to.transposed_keys.mT, to.values, mask, bias, scale)
        if sows:
            self.sow("attention", "weights", weights)
        output = self.output(heads.swapaxes(1, 2).reshape(*query.shape[:2], -1))
        return (output, weights) if return_weights else output

    def project(self, key: Array, value: Array | None = None, position: Array | None = None) -> KeyValues:
        """The half of the work that does not depend on the queries, which a decoder caches."""
        keys = self._split_heads(self.key(key), self.rotary_base, position)
        return KeyValues(keys.mT, self._split_heads(self.value(key if value is None else value)))

    def _split_heads(self, x: Array, rotary_base: float | None = None, position: Array | None = None) -> Heads:
        heads = x.reshape(*x.shape[:2], -1, self.d_k).swapaxes(1, 2)
        return (rotate(heads, rotary_base, position) if rotary_base else heads).astype(self.dtype)


@register("attention", "multi_head")
def multi_head(
    config: TransformerConfig,
    dtype: DTypeLike,
    attention_backend: Backend,
    activation_dtype: DTypeLike,
    attention_dropout: float,
    rotary_base: float | None,
) -> MultiHeadAttention:
    return MultiHeadAttention(
        config.d_model,
        config.num_heads,
        attention_dropout,
        dtype,
        attention_backend,
        d_head=config.d_head,
        num_kv_heads=config.num_kv_heads,
        use_bias=config.use_bias,
        scale=None if config.scale_attention else 1.0,
        rotary_base=rotary_base,
        activation_dtype=activation_dtype,
    )
