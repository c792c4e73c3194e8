"""One layer of each stack (section 3.1 of the paper)."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.model.attention import MultiHeadAttention
from transformer_jax.model.cache import DecodingCache, KeyValues
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.feed_forward import FeedForward
from transformer_jax.model.variants.experts import MixtureOfExperts
from transformer_jax.model.variants.relative_bias import Bias
from transformer_jax.ops.attention_kernels import Backend
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.masks import Mask, visible_keys, with_causality
from transformer_jax.ops.norm import new_norm

Vectors = Float[Array, "batch length d_model"]
Memory = Float[Array, "batch source d_model"]
Beams = Float[Array, "batch beams d_model"]


class _Layer(nn.Module):
    """The parts that encoder and decoder layers have in common."""

    config: TransformerConfig
    dtype: DTypeLike = jnp.float32
    attention_backend: Backend = "plain"

    def setup(self) -> None:
        config = self.config
        self.self_attention = self._new_attention(rotary=config.positions == "rotary")
        self.self_attention_norm = new_norm(config)
        self.feed_forward = self._new_feed_forward()
        self.feed_forward_norm = new_norm(config)
        self.drop = Dropout(config.dropout)

    def _sublayer(self, x: Vectors, block: Callable, norm: nn.Module, train: bool = False) -> Vectors:
        if self.config.pre_norm:
            return x + self.drop(block(norm(x)), train=train)
        return norm(x + self.drop(block(x), train=train))

    def _attend_to_self(self, x: Vectors, mask: Mask | None, bias: Bias | None, train: bool) -> Vectors:
        def block(x: Vectors) -> Vectors:
            return self.self_attention.attend(x, self.self_attention.project(x), mask, bias, train=train)

        return self._sublayer(x, block, self.self_attention_norm, train)

    def _feed_forward(self, x: Vectors, mask: Mask | None = None, train: bool = False) -> Vectors:
        def block(x: Vectors) -> Vectors:
            if isinstance(self.feed_forward, MixtureOfExperts):
                return self.feed_forward(x, visible_keys(mask))
            return self.feed_forward(x)

        return self._sublayer(x, block, self.feed_forward_norm, train)

    @nn.nowrap
    def _new_attention(self, rotary: bool = False) -> MultiHeadAttention:
        config = self.config
        return MultiHeadAttention(
            config.d_model,
            config.num_heads,
            config.attention_dropout,
            self.dtype,
            self.attention_backend,
            d_head=config.d_head,
            num_kv_heads=config.num_kv_heads,
            use_bias=config.use_bias,
            scale=None if config.scale_attention else 1.0,
            rotary_base=config.rotary_base if rotary else None,
        )

    @nn.nowrap
    def _new_feed_forward(self) -> FeedForward | MixtureOfExperts:
        config = self.config
        block = FeedForward(config.d_model, config.d_ff, self.dtype, config.activation, config.gated, config.use_bias)
        if config.num_experts == 1:
            return block
        return MixtureOfExperts(block, config.num_experts, config.experts_per_token)


class EncoderLayer(_Layer):
    """Self-attention, then feed-forward; each is `LayerNorm(x + dropout(f(x)))`.

    Attributes:
        config: Sizes, dropout and the place of the norm.
        dtype, attention_backend: As in `Transformer`.
    """

    def __call__(
        self, x: Vectors, mask: Mask | None = None, *, bias: Bias | None = None, train: bool = False
    ) -> Vectors:
        x = self._attend_to_self(x, mask, bias, train)
        return self._feed_forward(x, mask, train)


class DecoderLayer(_Layer):
    """Causal self-attention, attention over the encoder's output (the memory), then feed-forward.

    With `memory=None` it is a layer of a decoder-only model. Attributes are those of `EncoderLayer`.
    """

    def setup(self) -> None:
        super().setup()
        self.cross_attention = self._new_attention()
        self.cross_attention_norm = new_norm(self.config)

    def __call__(
        self,
        x: Vectors,
        memory: Memory | None,
        mask: Mask | None = None,
        memory_mask: Mask | None = None,
        *,
        bias: Bias | None = None,
        train: bool = False,
    ) -> Vectors:
        """`mask` can only narrow self-attention: no position ever sees a later one."""
        batch, length, _ = x.shape
        causal = with_causality(mask, (batch, self.config.num_heads, length, length))
        x = self._attend_to_self(x, causal, bias, train)
        if memory is not None:
            x = self._attend_to_memory(x, self.cross_attention.project(memory), memory_mask, train)
        return self._feed_forward(x, causal, train)

    def step(self, x: Beams, cache: DecodingCache, index: int, bias: Bias | None) -> tuple[Beams, KeyValues]:
        """The output of layer number `index` at the cache's position, and its past with that position."""
        past, memory, at = cache.past[index], cache.memory[index], cache.position

        def attend_to_past(x: Beams) -> Beams:
            nonlocal past
            past = past.write(self.self_attention.project(x, at=at), at * x.shape[1])
            return self.self_attention.attend(x, past, cache.history[:, None], bias, at=at)

        x = self._sublayer(x, attend_to_past, self.self_attention_norm)
        if memory is not None:
            x = self._attend_to_memory(x, memory, cache.memory_mask)
        return self._feed_forward(x), past

    def _attend_to_memory(self, x: Vectors, memory: KeyValues, mask: Mask | None, train: bool = False) -> Vectors:
        def block(x: Vectors) -> Vectors:
            return self.cross_attention.attend(x, memory, mask, train=train)

        return self._sublayer(x, block, self.cross_attention_norm, train)
