"""The few largest of very many scores."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_BLOCK = 64
_WIDTHS = range(_BLOCK // 2, 2 * _BLOCK + 1)


def top_k(
    scores: Float[Array, "*batch n"], k: int, rows: int = 1, in_columns: bool = False
) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
    """`lax.top_k` in two stages: the best `k` scores lie in the `k` blocks with the highest maxima.

    If the last axis joins several `rows`, blocks that end with those are five times as fast to fill.
    `in_columns` says that the rows lie transposed in memory. Neither changes the result.
    """
    *batch, size = scores.shape
    if size <= 2 * k * _BLOCK:
        return _partial_sort(scores, k)
    # Padding copies all scores, so a width that divides their number is taken if there is one.
    width = min(_WIDTHS, key=lambda width: (size // rows % width != 0, abs(width - _BLOCK)))
    if size % width:
        scores = jnp.pad(scores, [(0, 0)] * len(batch) + [(0, -size % width)], constant_values=-jnp.inf)
    blocks = scores.reshape(*batch, -1, width)
    if in_columns and size // rows % width == 0:
        columns = scores.reshape(-1, size // rows).T
        maxima = columns.reshape(-1, width, columns.shape[1]).max(axis=1).T.reshape(*batch, -1)
    else:
        maxima = blocks.max(axis=-1)
    _, best_blocks = _partial_sort(maxima, k)
    values, places = _partial_sort(jnp.take_along_axis(blocks, best_blocks[..., None], axis=-2).reshape(*batch, -1), k)
    return values, jnp.take_along_axis(best_blocks, places // width, axis=-1) * width + places % width


def _partial_sort(scores: Array, k: int) -> tuple[Array, Array]:
    # Without the barrier, XLA turns a top-k whose result is sliced into a full sort.
    # One barrier around both results crashes XLA's partitioner.
    values, places = jax.lax.top_k(scores, k)
    return jax.lax.optimization_barrier(values), jax.lax.optimization_barrier(places)
