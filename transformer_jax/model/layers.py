"""The layers of the encoder and the decoder, and their stacks (section 3.1 of the paper). They take vectors."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from transformer_jax.model.blocks import call_attention, call_feed_forward, call_layer, new_block
from transformer_jax.model.cache import DecodingCache, KeyValues
from transformer_jax.model.cached_inputs import as_entries, cached, rerun, what_is_kept
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.variants.positions import Bias, relative_bias_of
from transformer_jax.ops.attention_kernels import Backend
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.layer_stack import apply_layers, each_layer
from transformer_jax.ops.masks import Mask, with_causality
from transformer_jax.ops.matmul import in_dtype
from transformer_jax.ops.norm import NORMS
from transformer_jax.registry import register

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

    uses_named_blocks = True  # So they carry out the config's options, in a subclass too.

    def setup(self) -> None:
        config = self.config
        self.self_attention = new_block("attention", self)  # `MultiHeadAttention`, unless the config names another.
        self.self_attention_norm = new_norm(config)
        self.feed_forward = new_block("feed_forward", self)
        self.feed_forward_norm = new_norm(config)
        self.drop = Dropout(config.dropout)

    def _input(self, x: Vectors, norm: nn.Module) -> Vectors:
        """What a block reads. With `pre_norm`, the norm stands here and not after the sum."""
        return norm(x) if self.config.pre_norm else x

    def _add_and_norm(self, x: Vectors, output: Vectors, norm: nn.Module, train: bool = False) -> Vectors:
        x = x + self.drop(output, train=train)
        return x if self.config.pre_norm else norm(x)

    def _feed_forward(self, x: Vectors, mask: Mask | None = None, train: bool = False) -> Vectors:
        norm = self.feed_forward_norm
        output = call_feed_forward(self.feed_forward, self._input(x, norm), mask, self.config.num_heads, train)
        return self._add_and_norm(x, output, norm, train)


@register("encoder_layer", "standard")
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
        attended = call_attention(self.self_attention, self._input(x, norm), None, mask, bias, train)
        x = self._add_and_norm(x, attended, norm, train)
        return self._feed_forward(x, mask, train)


@register("decoder_layer", "standard")
class DecoderLayer(_Layer):
    """Causal self-attention, attention over the encoder's output (the memory), then feed-forward.

    With `memory=None` it is a layer of a decoder-only model. Attributes are those of `EncoderLayer`.
    """

    def setup(self) -> None:
        super().setup()
        self.cross_attention = new_block("attention", self, is_cross=True)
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
        attended = call_attention(self.self_attention, self._input(x, norm), None, causal, bias, train)
        x = self._add_and_norm(x, attended, norm, train)
        if memory is not None:
            norm = self.cross_attention_norm
            attended = call_attention(self.cross_attention, self._input(x, norm), memory, memory_mask, None, train)
            x = self._add_and_norm(x, attended, norm, train)
        return self._feed_forward(x, causal, train)

    def step(self, x: Beams, cache: DecodingCache, index: int, bias: Bias | None) -> tuple[Beams, KeyValues]:
        """The output of layer number `index` at the cache's position, and its past with that position."""
        x, norm, position = in_dtype(x, self.activation_dtype), self.self_attention_norm, cache.position
        attention, inputs = cached(self.self_attention), self._input(x, norm)
        past = cache.past[index].write(attention.project(inputs, position=position), position)
        attended = attention(inputs, past, mask=cache.history[:, None], bias=bias, position=position)
        x = self._add_and_norm(x, attended, norm)
        if cache.memory[index] is not None:
            attention, norm = cached(self.cross_attention, is_cross=True), self.cross_attention_norm
            attended = attention(self._input(x, norm), cache.memory[index], mask=cache.memory_mask, position=position)
            x = self._add_and_norm(x, attended, norm)
        return self._feed_forward(x), past

    def _entries(self, x: Vectors) -> KeyValues:
        """What `step` would add to the past, for all positions at once."""
        return cached(self.self_attention).project(self._input(x, self.self_attention_norm))


class _Stack(nn.Module):
    config: TransformerConfig
    dtype: DTypeLike = jnp.float32
    attention_backend: Backend = "plain"
    remat: bool = False
    activation_dtype: DTypeLike = jnp.float32
    scan_layers: bool = False

    @nn.nowrap
    def _build(self, kind: str, depth: int, bidirectional: bool) -> None:
        config = self.config
        self.layers = [new_block(kind, self) for _ in range(depth)]
        self.final_norm = new_norm(config) if config.has_final_norm else None
        self.relative_bias = relative_bias_of(config, bidirectional)

    def _bias(self, length: int) -> Any:
        if self.relative_bias and self.attention_backend == "blocks" and self.config.has_our_attention:
            return self.relative_bias.by_distance(length)
        positions = jnp.arange(length)
        return self.relative_bias(positions[None], positions) if self.relative_bias else None

    def _run(self, x: Vectors, *inputs: Array | Mask | None, train: bool) -> Vectors:
        bias = self._bias(x.shape[1])
        x = apply_layers(self, call_layer, in_dtype(x, self.activation_dtype), *inputs, bias=bias, train=train)
        return self.final_norm(x) if self.final_norm else x


class Encoder(_Stack):
    """`config.num_encoder_layers` encoder layers, and a final norm if the config asks for one.

    Attributes are those of `Transformer`.
    """

    def setup(self) -> None:
        self._build("encoder_layer", self.config.num_encoder_layers, bidirectional=True)

    def __call__(self, x: Vectors, mask: Mask | None = None, *, train: bool = False) -> Vectors:
        return self._run(x, mask, train=train)


class Decoder(_Stack):
    """`config.num_decoder_layers` decoder layers, and a final norm if the config asks for one.

    With `memory=None` it is a decoder-only stack. Attributes are those of `Transformer`.
    """

    def setup(self) -> None:
        self._build("decoder_layer", self.config.num_decoder_layers, bidirectional=False)

    def __call__(
        self,
        x: Vectors,
        memory: Memory | None,
        mask: Mask | None = None,
        memory_mask: Mask | None = None,
        *,
        train: bool = False,
    ) -> Vectors:
        return self._run(x, memory, with_causality(mask), memory_mask, train=train)

    def init_cache(
        self, batch: int, length: int, beams: int = 1, memory: Memory | None = None, memory_mask: Array | None = None
    ) -> DecodingCache:
        """An empty cache with room for `length` steps."""
        kept = what_is_kept(self)
        of_inputs = kept != "keys_and_values"
        entries: list[KeyValues | None] = [None] * (1 if kept == "decoder_inputs" else len(self.layers))
        if memory is not None and of_inputs:
            entries = [as_entries(memory) for _ in entries]
        elif memory is not None:
            entries = [layer.cross_attention.project(memory) for layer in each_layer(self)]
        dtype = self.activation_dtype if of_inputs else self.dtype
        return DecodingCache.empty(self.config, dtype, batch, length, beams, entries, memory_mask, of_inputs)

    def prefill(self, x: Vectors, lengths: Int[Array, "batch"], length: int) -> DecodingCache:
        # The cache of a decoder-only stack after the first `lengths` of each row, in one pass.
        cache, x = self.init_cache(len(x), length), in_dtype(x, self.activation_dtype)
        if what_is_kept(self) == "decoder_inputs":
            return cache.after([as_entries(x)], lengths)
        entries, bias = [], self._bias(x.shape[1])
        for layer in each_layer(self):
            entries.append(layer._entries(x))
            x = layer(x, None, bias=bias)
        return cache.after(entries, lengths)

    def step(self, x: Beams, cache: DecodingCache) -> tuple[Beams, DecodingCache]:
        """Each beam's output at the next position, and the cache that has taken it."""
        cache, pasts = cache.begin_step(*x.shape[:2]), []
        if what_is_kept(self) == "decoder_inputs":
            return rerun(self, x, cache)
        bias = self.relative_bias(cache.position[:, None], cache.entry_positions) if self.relative_bias else None
        for index, layer in enumerate(each_layer(self)):
            x, past = layer.step(x, cache, index, bias)
            pasts.append(past)
        x = self.final_norm(x) if self.final_norm else x
        return x, cache.replace(position=cache.position + 1, past=tuple(pasts))
