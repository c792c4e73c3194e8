"""Drawing the next token instead of searching for it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer_jax.decoding.restrictions import LogProbs
from transformer_jax.decoding.state import Sampling
from transformer_jax.decoding.top_k import top_k

_FEW = 64  # Up to this `top_k`, the vocabulary is not sorted whole.


def draw(
    scores: LogProbs,
    keys: UInt32[Array, "batch 2"],
    step: Int[Array, "batch"],
    sampling: Sampling,
    is_busy: Bool[Array, "batch"],
) -> Int[Array, "batch beams"]:
    """Applies temperature, top-k and top-p, in that order. A draw depends on its own sentence's key and settings."""
    temperature, most, top_p = (own[:, None, None] for own in sampling)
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
    is_cut = (sampling.top_k > 0) | (sampling.top_p > 0)
    effort = jnp.where(is_cut & is_busy, 1 + ((sampling.top_k == 0) | (sampling.top_k > _FEW)), 0).max()
    ways: list[Any] = [functools.partial(among_best, count) for count in (min(_FEW, vocab_size), vocab_size)]
    return jnp.where(is_cut[:, None], jax.lax.switch(effort, [lambda: freely, *ways]), freely)


def _pick(weights: Float[Array, "batch beams n"], chance: Float[Array, "batch beams 1"]) -> Int[Array, "batch beams"]:
    cumulative, possible = jnp.cumsum(weights, axis=-1), weights > 0
    total = jnp.where(possible, cumulative, 0).max(axis=-1, keepdims=True)
    return (possible & (cumulative >= chance * total)).argmax(axis=-1)
