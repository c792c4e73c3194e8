"""One layer of each stack (section 3.1 of the paper)."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from transformer_jax.model.attention import MultiHeadAttention
from transformer_jax.model.cache import KeyValues
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.dropout import Dropout
from transformer_jax.model.feed_forward import FeedForward
from transformer_jax.model.masks import Mask, with_causality
from transformer_jax.model.norm import LayerNorm

Vectors = Float[Array, "batch length d_model"]
Memory = Float[Array, "batch source d_model"]


class _Layer(nn.Module):
    """The parts that encoder and decoder layers have in common."""

    config: TransformerConfig
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        config = self.config
        self.self_attention = self._new_attention()
        self.self_attention_norm = LayerNorm(config.norm_epsilon)
        self.feed_forward = FeedForward(config.d_model, config.d_ff, self.dtype)
        self.feed_forward_norm = LayerNorm(config.norm_epsilon)
        self.drop = Dropout(config.dropout)

    @nn.nowrap
    def _new_attention(self) -> MultiHeadAttention:
        config = self.config
        return MultiHeadAttention(config.d_model, config.num_heads, config.attention_dropout, self.dtype)

    def _sublayer(self, x: Vectors, block: Callable, norm: LayerNorm, train: bool = False) -> Vectors:
        if self.config.pre_norm:
            return x + self.drop(block(norm(x)), train=train)
        return norm(x + self.drop(block(x), train=train))


class EncoderLayer(_Layer):
    """Self-attention, then feed-forward; each is `LayerNorm(x + dropout(f(x)))`.

    Attributes:
        config: Sizes, dropout and the place of the norm.
        dtype: What the factors of matrix products are rounded to.
    """

    def __call__(self, x: Vectors, mask: Mask | None = None, *, train: bool = False) -> Vectors:
        def attend_to_self(x: Vectors) -> Vectors:
            return self.self_attention.attend(x, self.self_attention.project(x), mask, train=train)

        x = self._sublayer(x, attend_to_self, self.self_attention_norm, train)
        return self._sublayer(x, self.feed_forward, self.feed_forward_norm, train)


class DecoderLayer(_Layer):
    """Causal self-attention, attention over the encoder's output (the memory), then feed-forward.

    Attributes are those of `EncoderLayer`.
    """

    def setup(self) -> None:
        super().setup()
        self.cross_attention = self._new_attention()
        self.cross_attention_norm = LayerNorm(self.config.norm_epsilon)

    def __call__(
        self,
        x: Vectors,
        memory: Memory,
        mask: Mask | None = None,
        memory_mask: Mask | None = None,
        *,
        train: bool = False,
    ) -> Vectors:
        """`mask` can only narrow self-attention: no position ever sees a later one."""
        batch, length, _ = x.shape
        causal = with_causality(mask, (batch, self.config.num_heads, length, length))

        def attend_to_self(x: Vectors) -> Vectors:
            return self.self_attention.attend(x, self.self_attention.project(x), causal, train=train)

        x = self._sublayer(x, attend_to_self, self.self_attention_norm, train)
        return self._read_memory(x, self.cross_attention.project(memory), memory_mask, train)

    def step(
        self,
        x: Float[Array, "batch 1 d_model"],
        position: Int[Array, "batch"],
        past: KeyValues,
        memory: KeyValues,
        memory_mask: Mask | None,
    ) -> tuple[Float[Array, "batch 1 d_model"], KeyValues]:
        """The layer's output at `position` alone, and `past` with that position written."""
        written = jnp.arange(past.keys.shape[2]) <= position[:, None, None, None]

        def attend_to_past(x: Vectors) -> Vectors:
            nonlocal past
            past = past.write(self.self_attention.project(x), position)
            return self.self_attention.attend(x, past, written)

        x = self._sublayer(x, attend_to_past, self.self_attention_norm)
        return self._read_memory(x, memory, memory_mask), past

    def _read_memory(self, x: Vectors, memory: KeyValues, mask: Mask | None, train: bool = False) -> Vectors:
        def attend_to_memory(x: Vectors) -> Vectors:
            return self.cross_attention.attend(x, memory, mask, train=train)

        x = self._sublayer(x, attend_to_memory, self.cross_attention_norm, train)
        return self._sublayer(x, self.feed_forward, self.feed_forward_norm, train)
