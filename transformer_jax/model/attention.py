"""Attention (section 3.2 of the paper)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.errors import InputError
from transformer_jax.model.cache import cached
from transformer_jax.model.config import TransformerConfig, check_heads
from transformer_jax.model.initializers import kernel_init, scaled
from transformer_jax.model.variants.gemma import soft_cap
from transformer_jax.model.variants.positions import rotary_frequencies, rotate
from transformer_jax.ops.activations import softmax
from transformer_jax.ops.attention_kernels import Bias, Heads, choose_kernel, fused_attention
from transformer_jax.ops.cpu_decoding import attend_to_used_entries, should_skip_unused_entries
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.execution import Backend, Module
from transformer_jax.ops.masks import AnyMask, Mask, as_mask
from transformer_jax.ops.matmul import XAVIER, Linear, matmul
from transformer_jax.registry import register

Weights = Float[Array, "batch heads queries keys"]


def attend(
    queries: Heads,
    keys: Heads,
    values: Heads,
    mask: Mask,
    bias: Bias | None,
    scale: float,
    dropout: Callable[[Weights], Weights] | None = None,
    softcap: float | None = None,
) -> tuple[Heads, Weights]:
    """Equation 1, `softmax(Q Kᵀ / sqrt(d_k)) V`, and the attention weights. `scale` is the `1 / sqrt(d_k)`."""
    transposed_keys, dtype = keys.mT, queries.dtype
    if (group := queries.shape[1] // keys.shape[1]) > 1:  # In grouped-query attention, heads share keys and values.
        transposed_keys, values = jnp.repeat(transposed_keys, group, axis=1), jnp.repeat(values, group, axis=1)
    scores = soft_cap(matmul(queries, transposed_keys, dtype) * scale, softcap)
    if bias is not None:
        scores += jnp.asarray(bias)
    weights = softmax(scores, mask.as_array(scores.shape))
    return matmul(dropout(weights) if dropout else weights, values, dtype, dtype), weights


class SelfAttention(Module):
    """One head of a sequence attending to itself, with no output projection.

    Attributes:
        d_k: Width of the queries and keys.
        d_v: Width of the values, and of the output.
        dtype, activation_dtype: As in `Model`. If unset, they are inherited, or else follow the input.
    """

    d_k: int
    d_v: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length d_model"], mask: AnyMask = None, *, return_weights: bool = False
    ) -> Array | tuple[Array, Array]:
        """Returns `[batch, length, d_v]`, and on request the attention weights `[batch, length, length]`."""
        mask = as_mask(mask, x)
        queries = Linear(self.d_k, name="query")(x)[:, None]
        key, value = Linear(self.d_k, name="key"), Linear(self.d_v, name="value")
        keys, values = cached(self, mask, lambda: (key(x)[:, None], value(x)[:, None]))
        output, weights = attend(queries, keys, values, mask, None, self.d_k**-0.5)
        return (output[:, 0], weights[:, 0]) if return_weights else output[:, 0]


class MultiHeadAttention(Module):
    """`Concat(head_1, ..., head_h) Wᴼ`, where each head attends with its own slice of Q, K and V.

    It keeps its own KV cache while a model decodes. Applied with `mutable="attention"`, any module that contains it
    also returns its attention weights.

    Attributes:
        d_model: Width of the output.
        num_heads: Number of heads; must divide `d_model` unless `d_head` is set.
        dropout: Dropout rate on the attention weights.
        d_head, num_kv_heads, use_bias: As in `TransformerConfig`.
        scale: The factor on the scores, in place of `1 / sqrt(d_head)`. The initial queries are scaled to offset it.
        kernel_init: Draws the initial kernels.
        softcap: As `TransformerConfig.attention_softcap`.
        rotary_base: If set, queries and keys get rotary position embeddings.
        rotary_scaling, rotary_original_len: As in `TransformerConfig`.
        score_bias: A function of the query positions `[batch, 1, queries, 1]` and the key positions
            `[batch, 1, 1, keys]`. Its result is added to the scores, as in ALiBi.
        query_transform, key_transform: A function or module that is applied to the heads
            `[batch, heads, length, d_head]` before any rotation, as in QK-norm. It must not mix positions.
        backend: As `Model.attention_backend`, which it inherits if unset. A call that the kernel does not support, such
            as one with dropout or soft-capping, or one that returns weights, uses plain attention.
        dtype, activation_dtype: As in `Model`. If unset, they are inherited, or else follow the input.
    """

    d_model: int
    num_heads: int
    dropout: float = 0.0
    _: dataclasses.KW_ONLY
    d_head: int | None = None
    num_kv_heads: int | None = None
    use_bias: bool = True
    scale: float | None = None
    kernel_init: nn.initializers.Initializer = XAVIER
    softcap: float | None = None
    rotary_base: float | None = None
    rotary_scaling: float = 1.0
    rotary_original_len: int | None = None
    score_bias: Callable[[Array, Array], Array] | None = None
    query_transform: Callable[[Heads], Heads] | None = None
    key_transform: Callable[[Heads], Heads] | None = None
    backend: Backend | None = None

    @classmethod
    def from_config(cls, config: TransformerConfig, **fields: Any) -> Self:
        """Builds the module from `config`; `fields` override it. Pass `rotary_base` for rotary positions."""
        same_names = ("d_head", "num_kv_heads", "use_bias", "rotary_scaling", "rotary_original_len")
        configured = {name: getattr(config, name) for name in same_names}
        configured |= {"dropout": config.attention_dropout, "softcap": config.attention_softcap}
        configured["kernel_init"] = kernel_init(config)
        configured["scale"] = config.attention_scale if config.scale_attention else 1.0
        return cls(config.d_model, config.num_heads, **configured | fields)

    def setup(self) -> None:
        check_heads(self.d_model, self.num_heads, self.d_head, self.num_kv_heads)
        self.d_k = self.d_head or self.d_model // self.num_heads
        kv_width = (self.num_kv_heads or self.num_heads) * self.d_k
        query_init = scaled(self.kernel_init, self.d_k**-0.5 / self.scale) if self.scale else self.kernel_init
        self.query = Linear(self.num_heads * self.d_k, self.use_bias, query_init)
        self.key = Linear(kv_width, self.use_bias, self.kernel_init)
        self.value = Linear(kv_width, self.use_bias, self.kernel_init)
        self.output = Linear(self.d_model, self.use_bias, self.kernel_init)
        self.drop = Dropout(self.dropout)

    def __call__(
        self,
        query: Float[Array, "batch queries d_model"],
        key: Float[Array, "batch keys d_model"] | None = None,
        value: Float[Array, "batch keys d_model"] | None = None,
        mask: AnyMask = None,
        *,
        bias: Bias | None = None,
        train: bool = False,
        return_weights: bool = False,
    ) -> Array | tuple[Array, Weights]:
        """`key` defaults to `query`, and `value` to `key`. `bias` is added to the scores.

        Returns `[batch, queries, d_model]`, and on request the attention weights before dropout.
        """
        if isinstance(key, Mask) or isinstance(value, Mask):
            raise InputError("MultiHeadAttention takes its mask by keyword, as in attention(x, mask=mask)")
        key = query if key is None else key
        value = key if value is None else value
        mask, (dtype, _) = as_mask(mask, query, key), self.execution.dtypes_for(query)

        def split_heads(x: Array, transform: Callable | None = None, rotary_base: float | None = None) -> Heads:
            heads = x.reshape(*x.shape[:2], -1, self.d_k).swapaxes(1, 2)
            heads = transform(heads) if transform else heads
            if rotary_base:
                frequencies = rotary_frequencies(self.d_k, rotary_base, self.rotary_scaling, self.rotary_original_len)
                heads = rotate(heads, frequencies, mask.position)
            return heads.astype(dtype)

        def keys_and_values() -> tuple[Heads, Heads]:
            return split_heads(self.key(key), self.key_transform, self.rotary_base), split_heads(self.value(value))

        keys, values = cached(self, mask, keys_and_values)  # While decoding, these include the cached positions.
        queries = split_heads(self.query(query), self.query_transform, self.rotary_base)
        if self.score_bias:
            extra = self.score_bias(mask.query_positions[:, None, :, None], mask.key_positions[:, None, None, :])
            bias = extra if bias is None else extra + jnp.asarray(bias)

        heads, weights = self._attend(queries, keys, values, mask, bias, train, return_weights)
        output = self.output(heads.swapaxes(1, 2).reshape(*query.shape[:2], -1))
        return (output, weights) if return_weights else output

    @nn.nowrap
    def _attend(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        mask: Mask,
        bias: Bias | None,
        train: bool,
        needs_weights: bool,
    ) -> tuple[Heads, Any]:
        """`attend`, or a fused kernel that gives the same result without storing the attention weights."""
        scale = self.d_k**-0.5 if self.scale is None else self.scale
        dropout = functools.partial(self.drop, train=True) if train and self.dropout else None
        records_weights = self.is_mutable_collection("attention") and not self.is_initializing()
        kernel = choose_kernel(self.backend or self.execution.attention_backend, queries, keys, mask, bias)
        only_output = not (dropout or needs_weights or records_weights or self.is_initializing())
        if only_output and kernel != "plain" and not self.softcap:
            return fused_attention(kernel, queries, keys, values, mask, bias, scale), None
        if only_output and mask.position is not None and not mask.is_cross and should_skip_unused_entries(keys):

            def output(queries: Heads, keys: Heads, values: Heads, allowed: Array, bias: Array | None) -> Heads:
                return attend(queries, keys, values, Mask(pattern=allowed), bias, scale, softcap=self.softcap)[0]

            allowed = jnp.asarray(mask.as_array((*queries.shape[:3], keys.shape[2])))
            dense_bias = None if bias is None else jnp.asarray(bias)
            return attend_to_used_entries(output, queries, keys, values, allowed, dense_bias), None
        heads, attention_weights = attend(queries, keys, values, mask, bias, scale, dropout, self.softcap)
        if records_weights:
            self.sow("attention", "weights", attention_weights)
        return heads, attention_weights


@register("attention", "multi_head")
def multi_head(
    config: TransformerConfig,
    attention_dropout: float,
    attention_scale: float | None,
    attention_softcap: float | None,
    rotary_base: float | None,
    rotary_scaling: float,
) -> MultiHeadAttention:
    """A block must declare each option that it implements. `from_config` reads all but `rotary_base` by itself."""
    return MultiHeadAttention.from_config(config, rotary_base=rotary_base)
