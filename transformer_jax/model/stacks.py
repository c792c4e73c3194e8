"""The encoder and decoder stacks. They take vectors, not ids."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.errors import InputError
from transformer_jax.model.cache import DecodingCache, KeyValues
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.layers import DecoderLayer, EncoderLayer, Memory, Vectors
from transformer_jax.model.masks import Mask
from transformer_jax.model.norm import LayerNorm


class _Stack(nn.Module):
    config: TransformerConfig
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.final_norm = LayerNorm(self.config.norm_epsilon) if self.config.has_final_norm else None

    def _finish(self, x: Vectors) -> Vectors:
        return self.final_norm(x) if self.final_norm else x


class Encoder(_Stack):
    """`config.num_encoder_layers` encoder layers, and a final norm if the config asks for one.

    Attributes are those of `EncoderLayer`.
    """

    def setup(self) -> None:
        super().setup()
        self.layers = [EncoderLayer(self.config, self.dtype) for _ in range(self.config.num_encoder_layers)]

    def __call__(self, x: Vectors, mask: Mask | None = None, *, train: bool = False) -> Vectors:
        for layer in self.layers:
            x = layer(x, mask, train=train)
        return self._finish(x)


class Decoder(_Stack):
    """`config.num_decoder_layers` decoder layers, and a final norm if the config asks for one.

    Attributes are those of `EncoderLayer`.
    """

    def setup(self) -> None:
        super().setup()
        self.layers = [DecoderLayer(self.config, self.dtype) for _ in range(self.config.num_decoder_layers)]

    def __call__(
        self,
        x: Vectors,
        memory: Memory,
        mask: Mask | None = None,
        memory_mask: Mask | None = None,
        *,
        train: bool = False,
    ) -> Vectors:
        for layer in self.layers:
            x = layer(x, memory, mask, memory_mask, train=train)
        return self._finish(x)

    def init_cache(self, memory: Memory, length: int, memory_mask: Mask | None = None) -> DecodingCache:
        """An empty cache with room for `length` steps."""
        config = self.config
        if length > config.max_len:
            raise InputError(f"a cache of {length} tokens is longer than max_len ({config.max_len})")
        batch = memory.shape[0]
        shape = (batch, config.num_heads, length, config.d_model // config.num_heads)
        return DecodingCache(
            position=jnp.zeros(batch, jnp.int32),
            past=tuple(KeyValues(jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)) for _ in self.layers),
            memory=tuple(layer.cross_attention.project(memory) for layer in self.layers),
            memory_mask=memory_mask,
        )

    def step(
        self, x: Float[Array, "batch 1 d_model"], cache: DecodingCache
    ) -> tuple[Float[Array, "batch 1 d_model"], DecodingCache]:
        """The output at the next position, and the cache that has taken it."""
        pasts = []
        for layer, past, memory in zip(self.layers, cache.past, cache.memory, strict=True):
            x, past = layer.step(x, cache.position, past, memory, cache.memory_mask)
            pasts.append(past)
        return self._finish(x), cache.replace(position=cache.position + 1, past=tuple(pasts))
