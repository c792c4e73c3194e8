"""The layers of the encoder and the decoder, and their stacks (section 3.1 of the paper). They take vectors."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.model.attention import MultiHeadAttention
from transformer_jax.model.cache import DecodingCache, KeyValues
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.feed_forward import FeedForward
from transformer_jax.model.variants.experts import MixtureOfExperts
from transformer_jax.model.variants.relative_bias import Bias, relative_bias_of
from transformer_jax.ops.attention_kernels import Backend
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.layer_loop import apply_layers, each_layer
from transformer_jax.ops.masks import Mask, real_tokens, with_causality
from transformer_jax.ops.norm import NORMS
from transformer_jax.ops.products import in_dtype

Vectors = Float[Array, "batch length d_model"]
Memory = Float[Array, "batch source d_model"]
Beams = Float[Array, "batch beams d_model"]


def new_norm(config: TransformerConfig) -> nn.Module:
    return NORMS[config.norm](config.norm_epsilon)


class _Layer(nn.Module):
    """What both kinds of layer have: their blocks, and `LayerNorm(x + dropout(block(x)))` around each."""

    config: TransformerConfig
    dtype: DTypeLike = jnp.float32
    attention_backend: Backend = "plain"
    activation_dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        config = self.config
        self.self_attention = self._new_attention(rotary=config.positions == "rotary")
        self.self_attention_norm = new_norm(config)
        self.feed_forward = self._new_feed_forward()
        self.feed_forward_norm = new_norm(config)
        self.drop = Dropout(config.dropout)

    def _input(self, x: Vectors, norm: nn.Module) -> Vectors:
        """What a block reads. With `pre_norm`, the norm stands here and not after the sum."""
        return norm(x) if self.config.pre_norm else x

    def _add_and_norm(self, x: Vectors, output: Vectors, norm: nn.Module, train: bool = False) -> Vectors:
        x = x + self.drop(output, train=train)
        return x if self.config.pre_norm else norm(x)

    def _feed_forward(self, x: Vectors, mask: Mask | None = None, train: bool = False) -> Vectors:
        config, norm = self.config, self.feed_forward_norm
        routed = [real_tokens(mask, x.shape[0], config.num_heads, x.shape[1])] if config.num_experts > 1 else []
        return self._add_and_norm(x, self.feed_forward(self._input(x, norm), *routed), norm, train)

    @nn.nowrap
    def _new_attention(self, rotary: bool = False) -> nn.Module:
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
            activation_dtype=self.activation_dtype,
        )

    @nn.nowrap
    def _new_feed_forward(self) -> nn.Module:
        c = self.config
        block = FeedForward(c.d_model, c.d_ff, self.dtype, c.activation, c.gated, c.use_bias, self.activation_dtype)
        return block if c.num_experts == 1 else MixtureOfExperts(block, c.num_experts, c.experts_per_token)


class EncoderLayer(_Layer):
    """Self-attention, then feed-forward; each is `LayerNorm(x + dropout(f(x)))`.

    Attributes:
        config: Sizes, dropout and the place of the norm.
        dtype, attention_backend, activation_dtype: As in `Transformer`.
    """

    def __call__(
        self, x: Vectors, mask: Mask | None = None, *, bias: Bias | None = None, train: bool = False
    ) -> Vectors:
        x, norm = in_dtype(x, self.activation_dtype), self.self_attention_norm
        attended = self.self_attention(self._input(x, norm), mask=mask, bias=bias, train=train)
        x = self._add_and_norm(x, attended, norm, train)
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
        x, norm, causal = in_dtype(x, self.activation_dtype), self.self_attention_norm, with_causality(mask)
        attended = self.self_attention(self._input(x, norm), mask=causal, bias=bias, train=train)
        x = self._add_and_norm(x, attended, norm, train)
        x = self._attend_to_memory(x, memory, memory_mask, train=train)
        return self._feed_forward(x, causal, train)

    def step(self, x: Beams, cache: DecodingCache, index: int, bias: Bias | None) -> tuple[Beams, KeyValues]:
        """The output of layer number `index` at the cache's position, and its past with that position."""
        x, norm, position = in_dtype(x, self.activation_dtype), self.self_attention_norm, cache.position
        inputs = self._input(x, norm)
        past = cache.past[index].write(self.self_attention.project(inputs, position=position), position)
        attended = self.self_attention(inputs, past, mask=cache.history[:, None], bias=bias, position=position)
        x = self._add_and_norm(x, attended, norm)
        x = self._attend_to_memory(x, cache.memory[index], cache.memory_mask, position=position)
        return self._feed_forward(x), past

    def _attend_to_memory(
        self,
        x: Vectors,
        memory: Memory | KeyValues | None,
        mask: Mask | None,
        train: bool = False,
        position: Array | None = None,
    ) -> Vectors:
        if memory is None:
            return x
        norm = self.cross_attention_norm
        attended = self.cross_attention(self._input(x, norm), memory, mask=mask, train=train, position=position)
        return self._add_and_norm(x, attended, norm, train)


class _Stack(nn.Module):
    config: TransformerConfig
    dtype: DTypeLike = jnp.float32
    attention_backend: Backend = "plain"
    remat: bool = False
    activation_dtype: DTypeLike = jnp.float32
    scan_layers: bool = False

    @nn.nowrap
    def _build(self, layer: type, depth: int, bidirectional: bool) -> None:
        config = self.config
        self.layers = [layer(config, self.dtype, self.attention_backend, self.activation_dtype) for _ in range(depth)]
        self.final_norm = new_norm(config) if config.has_final_norm else None
        self.relative_bias = relative_bias_of(config, bidirectional)

    def _run(self, x: Vectors, *inputs: Array | Mask | None, train: bool) -> Vectors:
        positions = jnp.arange(x.shape[1])
        bias = self.relative_bias(positions[None], positions) if self.relative_bias else None
        x = apply_layers(self, in_dtype(x, self.activation_dtype), *inputs, bias=bias, train=train)
        return self.final_norm(x) if self.final_norm else x


class Encoder(_Stack):
    """`config.num_encoder_layers` encoder layers, and a final norm if the config asks for one.

    Attributes are those of `Transformer`.
    """

    def setup(self) -> None:
        self._build(EncoderLayer, self.config.num_encoder_layers, bidirectional=True)

    def __call__(self, x: Vectors, mask: Mask | None = None, *, train: bool = False) -> Vectors:
        return self._run(x, mask, train=train)


class Decoder(_Stack):
    """`config.num_decoder_layers` decoder layers, and a final norm if the config asks for one.

    With `memory=None` it is a decoder-only stack. Attributes are those of `Transformer`.
    """

    def setup(self) -> None:
        self._build(DecoderLayer, self.config.num_decoder_layers, bidirectional=False)

    def __call__(
        self,
        x: Vectors,
        memory: Memory | None,
        mask: Mask | None = None,
        memory_mask: Mask | None = None,
        *,
        train: bool = False,
    ) -> Vectors:
        return self._run(x, memory, mask, memory_mask, train=train)

    def init_cache(
        self, batch: int, length: int, beams: int = 1, memory: Memory | None = None, memory_mask: Array | None = None
    ) -> DecodingCache:
        """An empty cache with room for `length` steps."""
        projected = [None if memory is None else layer.cross_attention.project(memory) for layer in each_layer(self)]
        return DecodingCache.empty(self.config, self.dtype, batch, length, beams, projected, memory_mask)

    def step(self, x: Beams, cache: DecodingCache) -> tuple[Beams, DecodingCache]:
        """Each beam's output at the next position, and the cache that has taken it."""
        cache, pasts = cache.begin_step(*x.shape[:2]), []
        bias = self.relative_bias(cache.position[:, None], cache.entry_positions) if self.relative_bias else None
        for index, layer in enumerate(each_layer(self)):
            x, past = layer.step(x, cache, index, bias)
            pasts.append(past)
        x = self.final_norm(x) if self.final_norm else x
        return x, cache.replace(position=cache.position + 1, past=tuple(pasts))
