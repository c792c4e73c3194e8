"""The decoder with no encoder to attend to: a language model."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.model.blocks import call_stack
from transformer_jax.model.cache import DecodingCache
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.embeddings import TransformerEmbedding
from transformer_jax.model.layers import Decoder, Vectors, new_norm
from transformer_jax.model.transformer import Ids, IsReal, OutputLayer, embed
from transformer_jax.ops.attention_kernels import Backend
from transformer_jax.ops.masks import Segments, StructuredMask, as_segments
from transformer_jax.ops.matmul import project
from transformer_jax.registry import register


@register("model", "language_model")
class LanguageModel(Model):
    """The target side of `Transformer` alone. Rows that hold several texts pass `segments` in place of `mask`.

    Attributes:
        config, dtype, attention_backend, remat, activation_dtype, scan_layers: As in `Transformer`.
        start_token: Every text that it learned from began with the start id, so `generate` puts that before a prompt.
    """

    config: TransformerConfig
    dtype: DTypeLike = jnp.float32
    attention_backend: Backend = "plain"
    remat: bool = False
    activation_dtype: DTypeLike = jnp.float32
    scan_layers: bool = False
    start_token: bool = True

    has_encoder = False

    @property
    def architecture(self) -> TransformerConfig:
        # The config as this class follows it.
        return self.config

    def setup(self) -> None:
        config = self.architecture
        self.embedding = TransformerEmbedding(
            config.tgt_vocab_size,
            config.d_model,
            max_len=config.max_len,
            dropout=config.dropout,
            scale=config.scale_embeddings,
            padding_idx=config.padding_idx,
            scheme=config.positions,
            norm=new_norm(config) if config.embedding_norm else None,
            token_dropout=config.token_dropout,
        )
        how = (self.dtype, self.attention_backend, self.remat, self.activation_dtype, self.scan_layers)
        self.decoder, self.output = Decoder(config, *how), OutputLayer(config)

    def __call__(
        self, ids: Ids, mask: IsReal | None = None, *, segments: Segments | None = None, train: bool = False
    ) -> Float[Array, "batch length vocab"]:
        """The logits of the token that follows each token."""
        return project(*self.output_factors(self.hidden_states(ids, mask, segments, train)), self.dtype)

    def init_cache(self, batch: int, length: int) -> DecodingCache:
        """An empty cache for up to `length` calls of `decode_step`."""
        return self.decoder.init_cache(batch, length)

    def prefill(self, ids: Ids, lengths: Int[Array, "batch"], length: int) -> DecodingCache:
        """A cache with room for `length` tokens that has taken the first `lengths` ids of each row, in one pass."""
        if ids.shape[1] > length:
            raise InputError(f"a cache of {length} tokens has no room for rows of {ids.shape[1]}")
        is_real = jnp.arange(ids.shape[1]) < lengths[:, None]
        return self.decoder.prefill(embed(self.embedding, ids, is_real, packed=False, train=False), lengths, length)

    def decode_step(
        self, tokens: Int[Array, "batch *beams"], cache: DecodingCache
    ) -> tuple[Float[Array, "batch *beams vocab"], DecodingCache]:
        """Takes one more token for each hypothesis. Returns the next token's logits and the new cache."""
        x, cache = self.decoder.step(self.embedding(tokens.reshape(len(tokens), -1), cache.position[:, None]), cache)
        return project(*self.output_factors(x), self.dtype).reshape(*tokens.shape, -1), cache

    def hidden_states(self, ids: Ids, mask: IsReal | None, segments: Segments | None, train: bool) -> Vectors:
        real = as_segments("ids", ids.shape, mask, segments)
        x = embed(self.embedding, ids, real, packed=segments is not None, train=train)
        return call_stack(self.decoder, x, None, StructuredMask(segments, real), None, train=train)

    def output_factors(self, x: Vectors) -> tuple[Vectors, Float[Array, "d_model vocab"], Array | None]:
        return self.output(x, self.embedding.tokens)

    @nn.nowrap
    def example_inputs(self) -> tuple:
        return (jnp.zeros((1, 1), jnp.int32),)


@register("model", "gpt2")
class Gpt2(LanguageModel):
    """GPT-2 (Radford et al., 2019). Whatever the config says, its table is unscaled and is its whole output layer.

    Attributes are those of `LanguageModel`.
    """

    start_token: bool = False

    @property
    def architecture(self) -> TransformerConfig:
        return dataclasses.replace(self.config, scale_embeddings=False, tie_output=True, output_bias=False)
