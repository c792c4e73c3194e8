"""Drawing the next token instead of searching for it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.restrictions import LogProbs
from transformer_jax.decoding.top_k import top_k


def draw(
    scores: LogProbs, keys: UInt32[Array, "batch 2"], step: Int[Array, "batch"], options: DecodingOptions
) -> Int[Array, "batch beams"]:
    """Applies temperature, top-k and top-p, in that order. A draw depends on its sentence's key alone."""
    scores /= options.temperature or 1.0
    vocab_size = scores.shape[-1]
    tokens = None
    if options.top_k or options.top_p:
        scores, tokens = top_k(scores, min(options.top_k or vocab_size, vocab_size))
    cumulative = jnp.cumsum(probabilities := jax.nn.softmax(scores), axis=-1)
    if options.top_p:
        cumulative = jnp.cumsum(jnp.where(cumulative - probabilities < options.top_p, probabilities, 0), axis=-1)

    def uniform(key: Array, step: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), step)
        return jax.random.uniform(key, (scores.shape[1], 1))

    # One number for each draw; `random.categorical` would need one for each token of the vocabulary.
    possible = probabilities > 0
    total = jnp.where(possible, cumulative, 0).max(axis=-1, keepdims=True)
    drawn = (possible & (cumulative >= jax.vmap(uniform)(keys, step) * total)).argmax(axis=-1)
    return drawn if tokens is None else jnp.take_along_axis(tokens, drawn[..., None], axis=-1)[..., 0]
