"""Rotary positions (Su et al., 2021).

Packed rows need no care: scores depend only on distances, which are the same wherever a sentence starts.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer_jax.ops.lengths import numpy_for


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
