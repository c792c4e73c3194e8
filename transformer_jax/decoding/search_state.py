"""What a search is asked for, and what it has found so far. Every array has the batch axis first."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer_jax.decoding.options import DecodingOptions

FREE = -1  # In a prefix or a term, a place where no token is required.
LogProbs = Float[Array, "batch beams vocab"]


class Settings(NamedTuple):
    """The numeric fields of `DecodingOptions`, as data, so that a new value needs no compilation.

    Each is a number, or one for each sentence. `top_k` and `top_p` are 0 if they are unset. `prompt_length` says
    how many tokens of the prefix are a prompt, which the length settings and the repetition controls do not count.
    """

    temperature: Any
    top_k: Any
    top_p: Any
    length_penalty: Any
    length_offset: Any
    min_length: Any
    repetition_penalty: Any
    prompt_length: Any = 0

    @classmethod
    def of(cls, options: DecodingOptions) -> "Settings":
        top_k, min_length = (min(count or 0, 2**31 - 1) for count in (options.top_k, options.min_length))
        penalty, offset = float(options.length_penalty), float(options.length_offset)
        temperature, top_p = float(options.temperature or 1), float(options.top_p or 0)
        return cls(temperature, top_k, top_p, penalty, offset, min_length, float(options.repetition_penalty))


_DEFAULT_SETTINGS = Settings.of(DecodingOptions())


class Constraints(NamedTuple):
    """What differs from sentence to sentence.

    Attributes:
        start: The decoder's first input.
        max_length: The most tokens in the output.
        prefix: The tokens that the output must start with, then `FREE`.
        keys: Random keys for sampling.
        terms: Token sequences that the output must contain, padded with `FREE`.
        candidates: How many hypotheses the search must deliver.
        settings: Its numeric options.
    """

    start: Int[Array, "batch"]
    max_length: Int[Array, "batch"]
    prefix: Int[Array, "batch length"]
    keys: UInt32[Array, "batch 2"]
    terms: Int[Array, "batch terms tokens"]
    candidates: Int[Array, "batch"]
    settings: Settings


class Hypotheses(NamedTuple):
    """Several outputs for each sentence. An entry that holds none has the score -inf.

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


@dataclasses.dataclass(frozen=True)
class Request:
    """One sentence to decode. `index` identifies it to the caller, and the rest is as in `Constraints`.

    A language model's `source` is its prompt without the last token, which is the `start`. For an engine with a
    `memory_length`, it is the encoder's output.
    """

    index: int
    source: Sequence[int] | Float[np.ndarray, "memory_length d_model"]
    start: int
    max_length: int
    prefix: Sequence[int] = ()
    key: tuple[int, int] = (0, 0)
    terms: Sequence[Sequence[int]] = ()
    candidates: int = 1


def terms_shape(requests: Sequence[Request]) -> tuple[int, int]:
    count = max((len(request.terms) for request in requests), default=0)
    longest = max((len(term) for request in requests for term in request.terms), default=1)
    return -(-count // 4) * 4, -(-longest // 8) * 8


def constraints_of(
    requests: Sequence[tuple[Request, Settings]], count: int, length: int, terms_shape: tuple[int, int]
) -> Constraints:
    """NumPy arrays with `count` rows, of which the first are those of `requests`."""
    (start, max_length, candidates), keys = np.ones((3, count), np.int32), np.zeros((count, 2), np.uint32)
    prefix, terms = (np.full((count, *shape), FREE, np.int32) for shape in ((length,), terms_shape))
    columns = [np.full(count, value, np.int32 if isinstance(value, int) else np.float32) for value in _DEFAULT_SETTINGS]
    for row, (request, settings) in enumerate(requests):
        start[row], max_length[row], candidates[row] = request.start, request.max_length, request.candidates
        keys[row], prefix[row, : len(request.prefix)] = request.key, request.prefix
        for column, value in zip(columns, settings, strict=True):
            column[row] = value
        for number, term in enumerate(request.terms):
            terms[row, number, : len(term)] = term
    return Constraints(start, max_length, prefix, keys, terms, candidates, Settings(*columns))  # type: ignore[arg-type]
