"""Position schemes from later papers: fairseq's sinusoids, T5's relative bias and rotary embeddings.

The last two depend only on the distance from query to key, so packed rows need no special treatment.
"""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops.block_attention import DistanceBias
from transformer_jax.ops.symbolic_shapes import numpy_for

_FIRST_POSITION = 2  # It counts on from the id for padding.


@functools.lru_cache(maxsize=8)
def fairseq_positions(length: int, d_model: int) -> Float[np.ndarray, "length d_model"]:
    """Sines, then cosines. Unlike the paper's, the lowest frequency is exactly 1 / 10000."""
    angles = np.outer(_FIRST_POSITION + np.arange(length), np.geomspace(1, 1e-4, d_model // 2))
    table = np.hstack([np.sin(angles), np.cos(angles), np.zeros((length, d_model % 2))]).astype(np.float32)
    table.flags.writeable = False  # Every caller gets this same array.
    return table


Bias = Float[Array, "#batch #heads queries keys"]


class RelativeBias(nn.Module):
    """T5's positions (Raffel et al., 2020): a learned score for each head and bucket of distances.

    Near distances have a bucket each, and far ones share buckets that grow logarithmically.
    """

    num_heads: int
    buckets: int
    max_distance: int
    bidirectional: bool

    @nn.compact
    def __call__(self, queries: Int[Array, "#batch queries"], keys: Int[Array, "keys"]) -> Bias:
        table = self.param("embedding", nn.initializers.normal(0.02), (self.buckets, self.num_heads))
        reach = self.max_distance
        offsets = jnp.clip(keys - queries[..., None], -reach, reach)
        by_offset = jnp.asarray(table)[self._buckets(np.arange(-reach, reach + 1))]
        return jnp.moveaxis(by_offset[offsets + reach], -1, 1)

    def by_distance(self, length: int) -> DistanceBias:
        """The same for a whole row, without its square."""
        return DistanceBias(self(jnp.array([[length - 1]]), jnp.arange(2 * length - 1))[0, :, 0])

    @nn.nowrap
    def _buckets(self, offsets: np.ndarray) -> np.ndarray:
        count = self.buckets // 2 if self.bidirectional else self.buckets
        distance = abs(offsets) if self.bidirectional else np.maximum(-offsets, 0)
        near = count // 2
        # The nudge keeps a distance that lies exactly on a bucket's edge from rounding down.
        growth = np.log(np.maximum(distance, near) / near) / np.log(self.max_distance / near) + 1e-9
        far = np.minimum(near + (growth * (count - near)).astype(int), count - 1)
        return np.where(distance < near, distance, far) + count * (self.bidirectional & (offsets > 0))


def as_scores(bias: Bias | DistanceBias) -> Bias:
    return bias.as_array() if isinstance(bias, DistanceBias) else bias


def relative_bias_of(config: TransformerConfig, bidirectional: bool) -> RelativeBias | None:
    if config.positions != "relative":
        return None
    return RelativeBias(config.num_heads, config.relative_buckets, config.relative_max_distance, bidirectional)


def rotate(
    heads: Float[Array, "batch heads length d_head"], base: float, at: Int[Array, "batch"] | None = None
) -> Float[Array, "batch heads length d_head"]:
    """Turns columns `i` and `i + d/2` by `position / base^(2i/d)`. Positions count from 0, or are all `at`."""
    length, half = heads.shape[2], heads.shape[3] // 2
    speeds = base ** (-np.arange(half) / half)
    speeds = np.concatenate([-speeds, speeds]).astype(np.float32)
    # Known positions go through NumPy, or XLA would take the sines anew for every row and head.
    xp = numpy_for(length) if at is None else jnp
    positions = xp.arange(length, dtype=np.float32)[:, None] if at is None else at[:, None, None, None]
    turned = heads * xp.cos(positions * speeds) + jnp.roll(heads, half, axis=-1) * xp.sin(positions * speeds)
    return turned.astype(heads.dtype)
