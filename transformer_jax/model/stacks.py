"""The encoder and decoder stacks. They take vectors, not ids."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from transformer_jax.errors import InputError
from transformer_jax.model.cache import DecodingCache, KeyValues
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.layers import Beams, DecoderLayer, EncoderLayer, Memory, Vectors
from transformer_jax.model.variants.relative_bias import Bias, RelativeBias
from transformer_jax.ops.attention_kernels import Backend
from transformer_jax.ops.masks import Mask
from transformer_jax.ops.norm import new_norm


class _Stack(nn.Module):
    config: TransformerConfig
    dtype: DTypeLike = jnp.float32
    attention_backend: Backend = "plain"
    remat: bool = False

    @nn.nowrap
    def _build(self, layer: type, depth: int, bidirectional: bool) -> None:
        config = self.config
        self.layers = [layer(config, self.dtype, self.attention_backend) for _ in range(depth)]
        self.final_norm = new_norm(config) if config.has_final_norm else None
        self.relative_bias = RelativeBias(
            config.num_heads, config.relative_buckets, config.relative_max_distance, bidirectional
        )

    def _run(self, x: Vectors, *inputs: Array | None, train: bool) -> Vectors:
        positions = jnp.arange(x.shape[1])
        bias = self._bias(positions[None], positions)

        def call(layer: nn.Module, x: Vectors) -> Vectors:
            return layer(x, *inputs, bias=bias, train=train)

        for layer in self.layers:
            x = (nn.remat(call) if self.remat else call)(layer, x)
        return self._finish(x)

    def _bias(self, queries: Array, keys: Array) -> Bias | None:
        return self.relative_bias(queries, keys) if self.config.positions == "relative" else None

    def _finish(self, x: Vectors) -> Vectors:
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
        self, batch: int, length: int, beams: int = 1, memory: Memory | None = None, memory_mask: Mask | None = None
    ) -> DecodingCache:
        """An empty cache with room for `length` steps."""
        config = self.config
        if length > config.max_len:
            raise InputError(f"a cache of {length} tokens is longer than max_len ({config.max_len})")
        shape = (batch, config.num_kv_heads or config.num_heads, length * beams, config.head_width)
        return DecodingCache(
            position=jnp.zeros(batch, jnp.int32),
            history=jnp.zeros((batch, beams, length * beams), bool),
            past=tuple(KeyValues.zeros(*shape, self.dtype) for _ in self.layers),
            memory=tuple(None if memory is None else layer.cross_attention.project(memory) for layer in self.layers),
            memory_mask=memory_mask,
        )

    def step(self, x: Beams, cache: DecodingCache) -> tuple[Beams, DecodingCache]:
        """Each beam's output at the next position, and the cache that has taken it."""
        batch, beams, entries = cache.history.shape
        if x.shape[:2] != (batch, beams):
            raise InputError(f"the cache is for [batch, beams] = {[batch, beams]}, not {list(x.shape[:2])}")
        cache = cache.replace(history=cache.history_with_this_step())
        bias = self._bias(cache.position[:, None], jnp.arange(entries) // beams)
        pasts = []
        for index, layer in enumerate(self.layers):
            x, past = layer.step(x, cache, index, bias)
            pasts.append(past)
        return self._finish(x), cache.replace(position=cache.position + 1, past=tuple(pasts))
