"""Choosing among a vocabulary's scores: a fast top-k, and sampling with temperature, top-k and top-p."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer_jax.decoding.search_state import LogProbs, Settings

_BLOCK = 64
_WIDTHS = range(_BLOCK // 2, 2 * _BLOCK + 1)


def top_k(
    scores: Float[Array, "*batch n"], k: int, rows: int = 1, column_major: bool = False
) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
    """`lax.top_k` in two stages: the best `k` scores lie in the `k` blocks with the highest maxima.

    If the last axis joins several `rows`, blocks that are aligned with the rows are five times as fast.
    `column_major` says that the rows are transposed in memory. Neither changes the result.
    """
    *batch, size = scores.shape
    if size <= 2 * k * _BLOCK:
        return _partial_sort(scores, k)
    # Padding copies all scores, so a width that divides their number is taken if there is one.
    width = min(_WIDTHS, key=lambda width: (size // rows % width != 0, abs(width - _BLOCK)))
    if size % width:
        scores = jnp.pad(scores, [(0, 0)] * len(batch) + [(0, -size % width)], constant_values=-jnp.inf)
    blocks = scores.reshape(*batch, -1, width)
    if column_major and size // rows % width == 0:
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


_FEW = 64  # Up to this `top_k`, the vocabulary is not sorted whole.


def sample(
    scores: LogProbs,
    keys: UInt32[Array, "batch 2"],
    step: Int[Array, "batch"],
    settings: Settings,
    is_busy: Bool[Array, "batch"],
) -> Int[Array, "batch beams"]:
    """Applies temperature, top-k and top-p, in that order. A sample depends only on its sentence's key and settings."""
    temperature, most, top_p = (x[:, None, None] for x in (settings.temperature, settings.top_k, settings.top_p))
    scores, vocab_size = scores / temperature, scores.shape[-1]

    def uniform(key: Array, step: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), step)
        return jax.random.uniform(key, (scores.shape[1], 1))

    # One number for each draw; `random.categorical` would need one for each token of the vocabulary.
    chance = jax.vmap(uniform)(keys, step)

    def among_best(count: int) -> Array:
        best, tokens = top_k(scores, count)
        probabilities = jax.nn.softmax(jnp.where((jnp.arange(count) < most) | (most == 0), best, -jnp.inf))
        is_kept = (jnp.cumsum(probabilities, axis=-1) - probabilities < top_p) | (top_p == 0)
        drawn = _pick(jnp.where(is_kept, probabilities, 0), chance)
        return jnp.take_along_axis(tokens, drawn[..., None], axis=-1)[..., 0]

    freely = _pick(jax.nn.softmax(scores), chance)
    is_cut = (settings.top_k > 0) | (settings.top_p > 0)
    effort = jnp.where(is_cut & is_busy, 1 + ((settings.top_k == 0) | (settings.top_k > _FEW)), 0).max()
    ways: list[Any] = [functools.partial(among_best, count) for count in (min(_FEW, vocab_size), vocab_size)]
    return jnp.where(is_cut[:, None], jax.lax.switch(effort, [lambda: freely, *ways]), freely)


def _pick(weights: Float[Array, "batch beams n"], chance: Float[Array, "batch beams 1"]) -> Int[Array, "batch beams"]:
    cumulative, possible = jnp.cumsum(weights, axis=-1), weights > 0
    total = jnp.where(possible, cumulative, 0).max(axis=-1, keepdims=True)
    return (possible & (cumulative >= chance * total)).argmax(axis=-1)
