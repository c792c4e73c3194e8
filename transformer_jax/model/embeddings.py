"""From token ids to vectors that encode their position (sections 3.4 and 3.5 of the paper)."""

import functools
from collections.abc import Callable
from typing import get_args

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer_jax.errors import InputError
from transformer_jax.model.config import Positions
from transformer_jax.model.variants.positions import fairseq_positions
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.symbolic_shapes import check_length, first_rows


class TokenEmbedding(nn.Module):
    """Looks ids up in an embedding matrix and multiplies by `sqrt(d_model)`. An id past the vocabulary gives NaN.

    Attributes:
        vocab_size: Rows of the embedding matrix.
        d_model: Width of a vector.
        scale: Multiply by `sqrt(d_model)`.
        padding_idx: An id whose vector is zero and gets no gradient.
        stddev: The standard deviation of the initial matrix. If unset, `1 / sqrt(d_model)`.
    """

    vocab_size: int
    d_model: int
    scale: bool = True
    padding_idx: int | None = None
    stddev: float | None = None

    def setup(self) -> None:
        initializer = nn.initializers.normal(self.stddev or self.d_model**-0.5)
        self.embedding = self.param("embedding", initializer, (self.vocab_size, self.d_model))

    def embedding_matrix(self) -> Float[Array, "vocab d_model"]:
        """The unscaled embedding matrix, which a tied output layer uses too."""
        matrix = jnp.asarray(self.embedding)
        return matrix if self.padding_idx is None else matrix.at[self.padding_idx].set(0)

    def __call__(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch d_model"]:
        vectors = jnp.take(self.embedding_matrix(), ids, axis=0)
        return vectors * np.float32(self.d_model**0.5) if self.scale else vectors


@functools.lru_cache(maxsize=8)
def sinusoidal_positions(length: int, d_model: int) -> Float[np.ndarray, "length d_model"]:
    """`PE[pos, 2i] = sin(pos / 10000^(2i / d_model))` and `PE[pos, 2i + 1]` its cosine, as float32."""
    column = np.arange(d_model)
    angles = np.arange(length)[:, None] / 10000.0 ** (2 * (column // 2) / d_model)
    vectors = np.where(column % 2 == 0, np.sin(angles), np.cos(angles)).astype(np.float32)
    vectors.flags.writeable = False  # Every caller gets this same array.
    return vectors


def sines_first(d_model: int) -> Int[np.ndarray, "d_model"]:
    """The order of columns that puts all sines before all cosines."""
    return np.concatenate([np.arange(0, d_model, 2), np.arange(1, d_model, 2)])


FIXED_POSITIONS: dict[str, Callable[[int, int], np.ndarray]] = {
    "sinusoidal": sinusoidal_positions,
    "sines_then_cosines": lambda length, d_model: sinusoidal_positions(length, d_model)[:, sines_first(d_model)],
    "fairseq": fairseq_positions,
}


class PositionalEncoding(nn.Module):
    """Adds each position's vector to its input.

    Attributes:
        d_model: Width of a vector.
        max_len: How many positions there are.
        scheme: As `TransformerConfig.positions`. With "relative", "rotary" or "none", the input is returned as it is.
    """

    d_model: int
    max_len: int = 5000
    scheme: Positions = "sinusoidal"

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length d_model"], positions: Int[Array, "#batch length"] | None = None
    ) -> Float[Array, "batch length d_model"]:
        """`positions` count from 0 along each row unless given. A position beyond `max_len` gives NaN."""
        shape, length = (self.max_len, self.d_model), x.shape[-2]
        if positions is None:
            check_length(length, self.max_len)
        # `init` often runs only to get shapes, so it computes `length` sinusoids instead of `max_len`.
        sinusoid_shape = (length, self.d_model) if positions is None and self.is_initializing() else shape
        vectors: Array | np.ndarray
        if self.scheme in FIXED_POSITIONS:
            vectors = FIXED_POSITIONS[self.scheme](*sinusoid_shape)
        elif self.scheme == "learned":
            vectors = self.param("embedding", nn.initializers.normal(self.d_model**-0.5), shape)
        elif self.scheme in get_args(Positions):
            return x
        else:
            raise InputError(f"scheme must be one of {get_args(Positions)}, not {self.scheme!r}")
        return x + (first_rows(vectors, length) if positions is None else jnp.take(vectors, positions, axis=0))


class TransformerEmbedding(nn.Module):
    """The input of the encoder or the decoder: `dropout(token embedding + positions)`.

    Attributes:
        vocab_size, d_model, scale, padding_idx, stddev: As in `TokenEmbedding`.
        max_len, scheme: As in `PositionalEncoding`.
        dropout: Dropout rate on the sum.
        shared: Another module's token embedding, to use instead of creating one.
        norm: Applied to the sum, before dropout.
        token_dropout: The fraction of tokens whose embedding is zeroed in training.
    """

    vocab_size: int
    d_model: int
    max_len: int = 5000
    dropout: float = 0.1
    scale: bool = True
    padding_idx: int | None = None
    scheme: Positions = "sinusoidal"
    shared: TokenEmbedding | None = None
    norm: nn.Module | None = None
    token_dropout: float = 0.0
    stddev: float | None = None

    def setup(self) -> None:
        fields = self.vocab_size, self.d_model, self.scale, self.padding_idx, self.stddev
        self.tokens = self.shared or TokenEmbedding(*fields)
        self.positions = PositionalEncoding(self.d_model, self.max_len, self.scheme)
        self.drop = Dropout(self.dropout)
        self.drop_tokens = Dropout(self.token_dropout)

    def __call__(
        self,
        ids: Int[Array, "batch length"],
        positions: Int[Array, "#batch length"] | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "batch length d_model"]:
        x = self.tokens(ids)
        if train and self.token_dropout:  # The kept tokens are not scaled up, so they look as they will at inference.
            x *= self.drop_tokens(jnp.ones((*ids.shape, 1)), train=True) != 0
        x = self.positions(x, positions)
        return self.drop(self.norm(x) if self.norm else x, train=train)
