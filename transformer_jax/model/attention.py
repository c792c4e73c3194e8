"""Attention (section 3.2 of the paper)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from transformer_jax.model.cache import KeyValues
from transformer_jax.model.config import check_heads
from transformer_jax.model.variants.relative_bias import Bias, rotate
from transformer_jax.ops.attention_kernels import Backend, fused_attention
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.linear import Linear
from transformer_jax.ops.masks import Mask, checked_mask

Weights = Float[Array, "batch heads queries keys"]


def attention_weights(
    queries: Float[Array, "batch heads queries d_k"],
    transposed_keys: Float[Array, "batch heads d_k keys"],
    mask: Mask | None = None,
    bias: Bias | None = None,
    scale: float | None = None,
) -> Weights:
    """`softmax(Q Kᵀ / sqrt(d_k))` in float32. A query that may see no key gets all zeros."""
    scores = jnp.matmul(queries, transposed_keys, preferred_element_type=jnp.float32)
    scores *= queries.shape[-1] ** -0.5 if scale is None else scale
    if bias is not None:
        scores += bias
    mask = checked_mask(mask, scores.shape)
    if mask is None:
        return _softmax(scores, jnp.ones(()))
    # A finite floor, because a row of -inf would give NaN.
    return _softmax(scores + jnp.where(mask, 0.0, -1e30), mask.any(axis=-1, keepdims=True))


@jax.custom_jvp
def _softmax(scores: Weights, total: Array) -> Weights:
    """Rows that sum to `total`, 1 or 0. The derivative below needs only the result, where autodiff's keeps more."""
    exponentials = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return exponentials * (total / exponentials.sum(axis=-1, keepdims=True))


_softmax.defjvps(lambda change, weights, *_: weights * (change - (weights * change).sum(axis=-1, keepdims=True)), None)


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
        weights = attention_weights(queries[:, None], keys[:, None].mT, mask)[:, 0]
        output = weights @ values
        return (output, weights) if return_weights else output


class MultiHeadAttention(nn.Module):
    """`Concat(head_1, ..., head_h) Wᴼ`, where each head attends with its own slice of Q, K and V.

    Applied with `mutable="attention"`, any module that contains it also returns its weights.

    Attributes:
        d_model: Width of the output.
        num_heads: How many heads; must divide `d_model` unless `d_head` is set.
        dropout: Rate on the attention weights.
        dtype: What the factors of matrix products are rounded to.
        backend: "plain", or a fused kernel: "cudnn" or "xla". Dropout needs the plain one and takes it.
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

    def setup(self) -> None:
        check_heads(self.d_model, self.num_heads, self.d_head, self.num_kv_heads)
        self.width = self.d_head or self.d_model // self.num_heads
        kv_heads = self.num_kv_heads or self.num_heads
        self.query = Linear(self.num_heads * self.width, self.dtype, self.use_bias)
        self.key = Linear(kv_heads * self.width, self.dtype, self.use_bias)
        self.value = Linear(kv_heads * self.width, self.dtype, self.use_bias)
        self.output = Linear(self.d_model, self.dtype, self.use_bias)
        self.drop = Dropout(self.dropout)

    def __call__(
        self,
        query: Float[Array, "batch queries d_model"],
        key: Float[Array, "batch keys d_model"] | None = None,
        value: Float[Array, "batch keys d_model"] | None = None,
        mask: Mask | None = None,
        *,
        bias: Bias | None = None,
        train: bool = False,
        return_weights: bool = False,
    ) -> Array | tuple[Array, Weights]:
        """`key` defaults to `query`, and `value` to `key`. `bias` is added to the scores.

        Returns `[batch, queries, d_model]`, and on request the weights before dropout.
        """
        key_values = self.project(query if key is None else key, value)
        output = self.attend(query, key_values, mask, bias, train=train)
        if return_weights:
            return output, self._weights(self._split_heads(self.query(query)), key_values, mask, bias)
        return output

    def project(self, key: Array, value: Array | None = None, at: Int[Array, "batch"] | None = None) -> KeyValues:
        """The half of the work that does not depend on the queries, which a decoder caches."""
        value = key if value is None else value
        return KeyValues(self._split_heads(self.key(key), at).mT, self._split_heads(self.value(value), turn=False))

    def attend(
        self,
        query: Array,
        to: KeyValues,
        mask: Mask | None = None,
        bias: Bias | None = None,
        *,
        at: Int[Array, "batch"] | None = None,
        train: bool = False,
    ) -> Array:
        """In a decoding step, `at` is the one position that all of a row's queries share."""
        queries = self._split_heads(self.query(query), at)
        if self.is_mutable_collection("attention") and not self.is_initializing():
            self.sow("attention", "weights", self._weights(queries, to, mask, bias))
        if self.backend == "plain" or (train and self.dropout) or at is not None:
            weights = self.drop(self._weights(queries, to, mask, bias), train=train)
            heads = weights.astype(to.values.dtype) @ self._for_each_head(to.values)
        else:
            heads = fused_attention(queries, to, mask, bias, self.scale, self.backend)
        return self.output(heads.swapaxes(1, 2).reshape(*query.shape[:2], -1))

    def _weights(self, queries: Array, to: KeyValues, mask: Mask | None, bias: Bias | None) -> Weights:
        return attention_weights(queries, self._for_each_head(to.keys), mask, bias, self.scale)

    def _for_each_head(self, grouped: Array) -> Array:
        return jnp.repeat(grouped, self.num_heads // self.num_kv_heads, axis=1) if self.num_kv_heads else grouped

    def _split_heads(
        self, x: Float[Array, "batch length width"], at: Array | None = None, turn: bool = True
    ) -> Float[Array, "batch heads length d_head"]:
        heads = x.reshape(*x.shape[:2], -1, self.width).swapaxes(1, 2)
        if turn and self.rotary_base:
            heads = rotate(heads, self.rotary_base, at)
        return heads.astype(self.dtype)
