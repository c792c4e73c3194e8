"""Position schemes from later papers: fairseq's sinusoids, T5's relative bias and rotary embeddings.

The last two depend only on the distance from query to key, so packed rows need no special treatment.
"""

import functools
from typing import Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.initializers import relative_bias_stddev
from transformer_jax.ops.attention_kernels import Bias, Heads
from transformer_jax.ops.block_attention import DistanceBias
from transformer_jax.ops.execution import Module
from transformer_jax.ops.masks import Mask
from transformer_jax.ops.symbolic_shapes import numpy_for

_FIRST_FAIRSEQ_POSITION = 2  # fairseq numbers positions from `padding_idx + 1`.


@functools.lru_cache(maxsize=8)
def fairseq_positions(length: int, d_model: int) -> Float[np.ndarray, "length d_model"]:
    """The sinusoids of M2M100 and NLLB: sines, then cosines. Unlike in the paper, the lowest frequency is 1 / 10000."""
    angles = np.outer(_FIRST_FAIRSEQ_POSITION + np.arange(length), np.geomspace(1, 1e-4, d_model // 2))
    vectors = np.hstack([np.sin(angles), np.cos(angles), np.zeros((length, d_model % 2))]).astype(np.float32)
    vectors.flags.writeable = False  # Every caller gets this same array.
    return vectors


class RelativeBias(Module):
    """T5's positions (Raffel et al., 2020): a learned score for each head and bucket of distances.

    Short distances have a bucket each, and long ones share buckets that grow logarithmically.
    """

    num_heads: int
    buckets: int
    max_distance: int
    bidirectional: bool
    stddev: float

    @classmethod
    def from_config(cls, config: TransformerConfig, bidirectional: bool, shared: bool = True) -> Self | None:
        """A stack's `shared` bias, or else one layer's. None if the model has no such bias."""
        if config.positions != "relative" or shared != config.share_relative_bias:
            return None
        sizes = config.num_heads, config.relative_buckets, config.relative_max_distance
        return cls(*sizes, bidirectional, relative_bias_stddev(config))

    @nn.compact
    def __call__(self, mask: Mask) -> Bias:
        """The bias for the self-attention that `mask` belongs to."""
        embedding = self.param("embedding", nn.initializers.normal(self.stddev), (self.buckets, self.num_heads))
        reach, length = self.max_distance, mask.sizes[1]

        def between(queries: Int[Array, "#batch queries"], keys: Int[Array, "keys"]) -> Array:
            offsets = jnp.clip(keys - queries[..., None], -reach, reach)
            by_offset = jnp.asarray(embedding)[self._buckets(np.arange(-reach, reach + 1))]
            return jnp.moveaxis(by_offset[offsets + reach], -1, 1)

        if mask.position is not None:  # In a decoding step, a row's beams share one position.
            return between(mask.position[:, None], mask.key_positions[0])
        if self.execution.attention_backend == "blocks":  # It needs no [length, length] bias matrix.
            return DistanceBias(between(jnp.array([[length - 1]]), jnp.arange(2 * length - 1))[0, :, 0])
        return between(jnp.arange(length)[None], jnp.arange(length))

    @nn.nowrap
    def _buckets(self, offsets: np.ndarray) -> np.ndarray:
        count = self.buckets // 2 if self.bidirectional else self.buckets
        distance = abs(offsets) if self.bidirectional else np.maximum(-offsets, 0)
        near = count // 2
        # The epsilon keeps a distance that lies exactly on a bucket's edge from rounding down.
        growth = np.log(np.maximum(distance, near) / near) / np.log(self.max_distance / near) + 1e-9
        far = np.minimum(near + (growth * (count - near)).astype(int), count - 1)
        return np.where(distance < near, distance, far) + count * (self.bidirectional & (offsets > 0))


def rotary_frequencies(
    d_head: int, base: float, scaling: float = 1.0, original_len: int | None = None
) -> Float[np.ndarray, "half"]:
    """`1 / base^(2i/d)`, divided by `scaling`.

    Given `original_len`, Llama 3.1's rule applies: a frequency that turns four times within that length stays as it is,
    one that turns at most once is divided, and those in between are interpolated.
    """
    frequencies = base ** (-np.arange(0, d_head, 2) / d_head)
    turns = frequencies * (original_len or 0) / (2 * np.pi)
    return frequencies * np.interp(turns, (1, 4), (1 / scaling, 1))


def rotate(heads: Heads, frequencies: Float[np.ndarray, "half"], position: Int[Array, "batch"] | None = None) -> Heads:
    """Rotary embeddings (Su et al., 2021): rotates columns `i` and `i + d/2` by the angle `position * frequencies[i]`.

    Positions count from 0 along each row. In a decoding step, `position` gives the one position of each row's beams.
    """
    length, half = heads.shape[2], heads.shape[3] // 2
    frequencies = np.concatenate([-frequencies, frequencies]).astype(np.float32)
    # Known positions go through NumPy, or XLA would compute the sines again for every row and head.
    xp = numpy_for(length) if position is None else jnp
    positions = xp.arange(length, dtype=np.float32)[:, None] if position is None else position[:, None, None, None]
    angles = positions * frequencies
    return (heads * xp.cos(angles) + jnp.roll(heads, half, axis=-1) * xp.sin(angles)).astype(heads.dtype)
