"""The decoder with no encoder to attend to: a language model."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.errors import InputError
from transformer_jax.model import cache as kv_cache
from transformer_jax.model.base import Model
from transformer_jax.model.cache import DecodingCache
from transformer_jax.model.layers import Decoder, Vectors
from transformer_jax.model.transformer import Ids, IsReal, OutputLayer, OutputOperands, embed, new_embedding
from transformer_jax.model.variants.gemma import soft_cap
from transformer_jax.ops.masks import Mask, Segments, as_mask, as_segments
from transformer_jax.ops.matmul import project
from transformer_jax.registry import register


@register("model", "language_model")
class LanguageModel(Model):
    """A decoder-only Transformer. For packed sequences, pass `segments` in place of `mask`.

    Attributes:
        config, dtype, activation_dtype, attention_backend, remat, scan_layers: As in `Model`.
        start_token: Whether its training texts began with the start id. If so, `generate` puts that before a prompt.
    """

    _: dataclasses.KW_ONLY
    start_token: bool = True

    has_encoder = False

    def setup(self) -> None:
        self.embedding = new_embedding(self.config, self.config.tgt_vocab_size)
        self.decoder = Decoder(self.config)
        self.output = OutputLayer(self.config)

    def __call__(
        self, ids: Ids, mask: IsReal | None = None, *, segments: Segments | None = None, train: bool = False
    ) -> Float[Array, "batch length vocab"]:
        """The logits of the token that follows each token."""
        return self.logits(self.hidden_states(ids, mask, segments, train))

    def hidden_states(
        self, ids: Ids, mask: IsReal | None = None, segments: Segments | None = None, train: bool = False
    ) -> Vectors:
        """The decoder's output: `__call__` without the output layer."""
        key_segments = as_segments("ids", ids.shape, mask, segments)
        x = embed(self.embedding, ids, key_segments, packed=segments is not None, train=train)
        return self.decoder(x, None, as_mask(Mask(segments, key_segments), x), train=train)

    def logits(self, hidden: Vectors) -> Float[Array, "batch length vocab"]:
        """As in `Transformer`."""
        return soft_cap(project(*self.output_operands(hidden), self.execution.dtype), self.config.logit_softcap)

    def output_operands(self, hidden: Vectors) -> OutputOperands:
        """As in `Transformer`."""
        return self.output(hidden, self.embedding.tokens)

    def init_cache(self, batch: int, length: int) -> DecodingCache:
        """An empty KV cache for up to `length` calls of `decode_step`."""
        return self.decoder.init_cache(batch, length)

    def prefill(self, ids: Ids, lengths: Int[Array, "batch"], length: int, beams: int = 1) -> DecodingCache:
        """A KV cache for `length` tokens, filled in one pass with the first `lengths[i]` ids of each row `i`."""
        if ids.shape[1] > length:
            raise InputError(f"a cache of {length} tokens has no room for rows of {ids.shape[1]}")
        x = embed(self.embedding, ids, jnp.arange(ids.shape[1]) < lengths[:, None], packed=False, train=False)
        return kv_cache.start(self.decoder, ids.shape[0], length, beams, prompt=(x, lengths))

    def decode_step(
        self, tokens: Int[Array, "batch *beams"], cache: DecodingCache
    ) -> tuple[Float[Array, "batch *beams vocab"], DecodingCache]:
        """Appends one token to each hypothesis. Returns the next token's logits and the new cache."""
        x = self.embedding(tokens.reshape(tokens.shape[0], -1), cache.position[:, None])
        x, cache = self.decoder.step(x, cache)
        return self.logits(x).reshape(*tokens.shape, -1), cache

    @nn.nowrap
    def example_inputs(self) -> tuple:
        return (jnp.zeros((1, 1), jnp.int32),)


@register("model", "gpt2")
class Gpt2(LanguageModel):
    """GPT-2 (Radford et al., 2019): a `LanguageModel` whose texts have no start token.

    Its config must have `scale_embeddings=False`, `tie_output=True` and `output_bias=False`.
    """

    _: dataclasses.KW_ONLY
    start_token: bool = False

    def setup(self) -> None:
        config = self.config
        if config.scale_embeddings or config.output_bias or not config.tie_output:
            raise InputError("Gpt2 needs a config with scale_embeddings=False, tie_output=True and output_bias=False")
        super().setup()
