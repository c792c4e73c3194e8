"""The whole model (figure 1 of the paper): ids in, logits out."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.model.cache import DecodingCache
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.embeddings import TokenEmbedding, TransformerEmbedding
from transformer_jax.model.initializers import embedding_stddev
from transformer_jax.model.layers import Decoder, Encoder, Memory, Vectors, new_norm
from transformer_jax.model.variants.gemma import soft_cap
from transformer_jax.ops.masks import Mask, Segments, as_mask, as_segments, segment_positions
from transformer_jax.ops.matmul import project
from transformer_jax.registry import register

Ids = Int[Array, "batch length"]
IsReal = Shaped[Array, "batch length"]
OutputOperands = tuple[Vectors, Float[Array, "d_model vocab"], Float[Array, "vocab"] | None]


@register("model", "transformer")
class Transformer(Model, kw_only=True):
    """The encoder-decoder Transformer of "Attention Is All You Need". Its attributes are those of `Model`.

    `src_mask` and `tgt_mask` are false on padding; without them nothing is masked. Packed rows, which hold several
    sentences, pass `src_segments` and `tgt_segments` instead: each token's sentence number from 1, the same on both
    sides, and 0 on padding. `train=True` turns dropout on, and needs a "dropout" PRNG key.
    """

    has_encoder = True
    masks_source = True  # False in a subclass whose encoder takes no padding mask.

    def setup(self) -> None:
        config = self.config
        self.shared_embedding = new_shared_embedding(config)
        self.src_embedding = new_embedding(config, config.src_vocab_size, self.shared_embedding)
        self.tgt_embedding = new_embedding(config, config.tgt_vocab_size, self.shared_embedding)
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)
        self.output = OutputLayer(config)

    def __call__(
        self,
        src: Ids,
        tgt: Ids,
        src_mask: IsReal | None = None,
        tgt_mask: IsReal | None = None,
        *,
        src_segments: Segments | None = None,
        tgt_segments: Segments | None = None,
        train: bool = False,
    ) -> Float[Array, "batch length vocab"]:
        """The logits of the token that follows each token of `tgt`."""
        memory = self.encode(src, src_mask, src_segments=src_segments, train=train)
        return self.decode(
            tgt, memory, src_mask, tgt_mask, src_segments=src_segments, tgt_segments=tgt_segments, train=train
        )

    def encode(
        self,
        src: Ids,
        src_mask: IsReal | None = None,
        *,
        src_segments: Segments | None = None,
        train: bool = False,
        return_hidden_states: bool = False,
    ) -> Any:
        """The encoder's output, one vector for each source token. `return_hidden_states` is as in `Encoder`."""
        segments = as_segments("src", src.shape[:2], src_mask, src_segments)
        x = embed(self.embed_source, src, segments, packed=src_segments is not None, train=train)
        options = {"return_hidden_states": True} if return_hidden_states else {}  # A custom encoder need not take it.
        return self.encoder(x, as_mask(Mask(src_segments, segments), x), train=train, **options)

    def embed_source(
        self, src: Array, positions: Int[Array, "batch length"] | None = None, *, train: bool = False
    ) -> Vectors:
        """The encoder's input. Override it for another kind of source, such as `[batch, length, features]`.

        `positions` is given only for packed rows. Pass it to `PositionalEncoding`.
        """
        if src.ndim != 2:
            raise InputError(
                f"src must have shape [batch, length], not {list(src.shape)}; for other sources, override embed_source"
            )
        return self.src_embedding(src, positions, train=train)

    def decode(
        self,
        tgt: Ids,
        memory: Memory,
        src_mask: IsReal | None = None,
        tgt_mask: IsReal | None = None,
        *,
        src_segments: Segments | None = None,
        tgt_segments: Segments | None = None,
        train: bool = False,
    ) -> Float[Array, "batch length vocab"]:
        """The logits of the token that follows each token of `tgt`, given the encoder's output."""
        return self.logits(self.hidden_states(tgt, memory, src_mask, tgt_mask, src_segments, tgt_segments, train))

    def hidden_states(
        self,
        tgt: Ids,
        memory: Memory,
        src_mask: IsReal | None = None,
        tgt_mask: IsReal | None = None,
        src_segments: Segments | None = None,
        tgt_segments: Segments | None = None,
        train: bool = False,
    ) -> Vectors:
        """The decoder's output: `decode` without the output layer."""
        if (src_segments is None) != (tgt_segments is None):
            raise InputError("packed rows need both src_segments and tgt_segments")
        if tgt.shape[0] != memory.shape[0]:
            raise InputError(f"tgt has {tgt.shape[0]} rows, but the source has {memory.shape[0]}")
        segments = as_segments("tgt", tgt.shape, tgt_mask, tgt_segments)
        memory_segments = as_segments("src", memory.shape[:-1], src_mask, src_segments)
        x = embed(self.tgt_embedding, tgt, segments, packed=tgt_segments is not None, train=train)
        mask = as_mask(Mask(tgt_segments, segments), x)
        return self.decoder(x, memory, mask, as_mask(Mask(tgt_segments, memory_segments), x, memory), train=train)

    def logits(self, hidden: Vectors) -> Float[Array, "batch length vocab"]:
        """The output layer, applied to the decoder's output."""
        return soft_cap(project(*self.output_operands(hidden), self.execution.dtype), self.config.logit_softcap)

    def output_operands(self, hidden: Vectors) -> OutputOperands:
        """The `x`, `W` and `b` of `x W + b`, which are the logits unless the config has a `logit_softcap`.

        `output_cross_entropy` takes them in place of the logits.
        """
        return self.output(hidden, self.tgt_embedding.tokens)

    def init_cache(self, memory: Memory, length: int, src_mask: IsReal | None = None, beams: int = 1) -> DecodingCache:
        """An empty KV cache for up to `length` calls of `decode_step`, with `beams` hypotheses in each row."""
        segments = as_segments("src", memory.shape[:-1], src_mask, None)
        memory_mask = None if segments is None else segments[:, None, None, :]
        return self.decoder.init_cache(memory.shape[0], length, beams, memory, memory_mask)

    def decode_step(
        self, tokens: Int[Array, "batch *beams"], cache: DecodingCache
    ) -> tuple[Float[Array, "batch *beams vocab"], DecodingCache]:
        """Appends one token to each hypothesis. Returns the next token's logits and the new cache."""
        x = self.tgt_embedding(tokens.reshape(tokens.shape[0], -1), cache.position[:, None])
        x, cache = self.decoder.step(x, cache)
        return self.logits(x).reshape(*tokens.shape, -1), cache

    @nn.nowrap
    def example_inputs(self) -> tuple:
        return (jnp.zeros((1, 1), jnp.int32),) * 2


class OutputLayer(nn.Module):
    """Gives the `x`, `W` and `b` of the logits `x W + b`. In the paper, `W` is the embedding matrix."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: Vectors, tokens: TokenEmbedding) -> OutputOperands:
        config, shape = self.config, (self.config.d_model, self.config.tgt_vocab_size)
        init = nn.initializers.lecun_normal()
        kernel = tokens.embedding_matrix().T if config.tie_output else self.param("kernel", init, shape)
        bias = self.param("bias", nn.initializers.zeros, shape[1:]) if config.output_bias else None
        return x * config.d_model**-0.5 if config.scale_output else x, kernel, bias


def new_shared_embedding(config: TransformerConfig) -> TokenEmbedding | None:
    if not config.share_embeddings:
        return None
    return TokenEmbedding(
        config.tgt_vocab_size, config.d_model, config.scale_embeddings, config.padding_idx, embedding_stddev(config)
    )


def new_embedding(
    config: TransformerConfig, vocab_size: int, shared: TokenEmbedding | None = None
) -> TransformerEmbedding:
    return TransformerEmbedding(
        vocab_size,
        config.d_model,
        max_len=config.max_len,
        dropout=config.dropout,
        scale=config.scale_embeddings,
        padding_idx=config.padding_idx,
        scheme=config.positions,
        shared=shared,
        norm=new_norm(config) if config.embedding_norm else None,
        token_dropout=config.token_dropout,
        stddev=embedding_stddev(config),
    )


def embed(embedding: Callable, ids: Array, segments: Segments | None, packed: bool, train: bool) -> Vectors:
    if segments is None:
        return embedding(ids, train=train)
    # Padding is never looked up, so that an id such as -100 there does not turn into NaN.
    ids = jnp.where(jnp.expand_dims(segments != 0, range(2, ids.ndim)), ids, 0)
    return embedding(ids, segment_positions(segments) if packed else None, train=train)
