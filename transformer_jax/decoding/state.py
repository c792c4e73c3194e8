"""What a search is asked for and what it has so far. Every array has the sentence axis first."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer_jax.decoding.options import DecodingOptions

FREE = -1


class Sampling(NamedTuple):
    """As in `DecodingOptions`, with 0 for a limit that is unset. Each is a number, or one for each sentence."""

    temperature: Any = 1.0
    top_k: Any = 0
    top_p: Any = 0.0

    @classmethod
    def of(cls, options: DecodingOptions) -> "Sampling":
        return cls(float(options.temperature or 1), min(options.top_k or 0, 2**31 - 1), float(options.top_p or 0))


class Constraints(NamedTuple):
    """What differs from sentence to sentence.

    Attributes:
        start: The decoder's first input.
        max_length: The cap.
        prefix: The tokens that the output must start with, then `FREE`.
        keys: Random keys for sampling.
        terms: Token sequences that the output must contain, padded with `FREE`.
        candidates: How many hypotheses the search must deliver.
        sampling: How to draw, if the search samples.
    """

    start: Int[Array, "batch"]
    max_length: Int[Array, "batch"]
    prefix: Int[Array, "batch length"]
    keys: UInt32[Array, "batch 2"]
    terms: Int[Array, "batch terms tokens"]
    candidates: Int[Array, "batch"]
    sampling: Sampling


class Hypotheses(NamedTuple):
    """Several outputs for each sentence. A place that holds none has the score -inf.

    Attributes:
        tokens: The ids, with the end token if there was one; zeros after `lengths`.
        token_scores: The model's log-probability of each token.
        lengths: How many tokens each has.
        scores: What they are ranked by, penalties included.
        hit_cap: Whether it was cut off at the maximum length.
    """

    tokens: Int[Array, "batch beams length"]
    token_scores: Float[Array, "batch beams length"]
    lengths: Int[Array, "batch beams"]
    scores: Float[Array, "batch beams"]
    hit_cap: Bool[Array, "batch beams"]


class SearchState(NamedTuple):
    """`live` hypotheses all have `step` tokens and no length penalty yet; `finished` ones are sorted."""

    step: Int[Array, "batch"]
    last_tokens: Int[Array, "batch beams"]
    live: Hypotheses
    finished: Hypotheses
    progress: Int[Array, "batch beams terms"]
    done: Bool[Array, "batch"]


def initial_state(constraints: Constraints, beams: int, independent: bool) -> SearchState:
    """Beams start as one hypothesis, or they would all make the same choices; samples are `independent`."""
    batch, length = constraints.prefix.shape
    empty = Hypotheses(
        tokens=jnp.zeros((batch, beams, length), jnp.int32),
        token_scores=jnp.zeros((batch, beams, length), jnp.float32),
        lengths=jnp.zeros((batch, beams), jnp.int32),
        scores=jnp.full((batch, beams), -jnp.inf, jnp.float32),
        hit_cap=jnp.zeros((batch, beams), bool),
    )
    return SearchState(
        step=jnp.zeros(batch, jnp.int32),
        last_tokens=jnp.broadcast_to(constraints.start[:, None], (batch, beams)).astype(jnp.int32),
        live=empty._replace(scores=empty.scores.at[:, : beams if independent else 1].set(0)),
        finished=empty,
        progress=jnp.zeros((batch, beams, constraints.terms.shape[1]), jnp.int32),
        done=jnp.zeros(batch, bool),
    )


def take_beams(array: Array, beams: Int[Array, "batch picked"]) -> Array:
    return array[jnp.arange(len(beams))[:, None], beams]


def where_sentences(condition: Bool[Array, "batch"], chosen: Array, other: Array) -> Array:
    return jnp.where(condition.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)
