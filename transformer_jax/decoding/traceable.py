"""Searches over one fixed batch, which can be called under `jit`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.decoding.options import DecodingOptions, chosen_options
from transformer_jax.decoding.search import advance
from transformer_jax.decoding.state import FREE, Constraints, Hypotheses, Sampling, SearchState, initial_state
from transformer_jax.errors import InputError

Cache = TypeVar("Cache")

_WITHOUT_SOURCES = dict.fromkeys(("max_source_tokens", "summarizes", "text_steps"), "the search sees no source")


def beam_search(
    step: Callable[[Int[Array, "rows"], Cache], tuple[Float[Array, "rows vocab"], Cache]],
    cache: Cache,
    start_tokens: Int[Array, "batch"],
    *,
    eos_id: int,
    max_length: int,
    prefix: Int[Array, "batch forced"] | None = None,
    banned_ids: Sequence[int] = (),
    first_row: int | Int[Array, ""] = 0,
    **options: Any,
) -> Hypotheses:
    """The `n_best` outputs for each row, best first. It can be called under `jit`.

    The result has `tokens` and `token_scores` as `[batch, n_best, max_length]`, and `lengths`, `scores` and
    `hit_cap` as `[batch, n_best]`. A place that holds no output has the score -inf.

    Args:
        step: Takes each row's last token and the cache; returns the next token's logits and the new cache.
        cache: Any tree whose arrays have the batch axis first. Its rows are repeated and reordered for beams.
        start_tokens: Each row's first input.
        eos_id: The token that ends an output.
        max_length: The most tokens in an output, the end token included.
        prefix: Tokens that each output must start with, padded with -1.
        banned_ids: Tokens that are never chosen.
        first_row: When sampling, the rows draw as those from this one on would in a larger batch.
        **options: Fields of `DecodingOptions`, such as `beam_size`.
    """
    settings = chosen_options(DecodingOptions(), options | {"max_length": max_length}, _WITHOUT_SOURCES)
    if settings.mbr:
        raise InputError("mbr compares texts, so it needs a Translator")
    batch, beams = len(start_tokens), settings.width
    forced = jnp.full((batch, max_length), FREE)
    key = jax.random.key(settings.seed, impl="threefry2x32")
    constraints = Constraints(
        start=jnp.asarray(start_tokens),
        max_length=jnp.full(batch, max_length),
        prefix=forced if prefix is None else forced.at[:, : prefix.shape[1]].set(prefix),
        keys=jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, first_row + jnp.arange(batch))),
        terms=jnp.zeros((batch, 0, 1), jnp.int32),
        candidates=jnp.full(batch, settings.candidates),
        sampling=Sampling(*(jnp.full(batch, value) for value in Sampling.of(settings))),
    )

    def take_step(carry: tuple[SearchState, Cache]) -> tuple[SearchState, Cache]:
        state, cache = carry
        logits, cache = step(state.last_tokens.ravel(), cache)
        log_probs = jax.nn.log_softmax(logits.astype(jnp.float32)).reshape(batch, beams, -1)
        banned = jnp.isin(jnp.arange(logits.shape[-1]), jnp.array(banned_ids, int))
        state, parents = advance(state, log_probs, constraints, settings, eos_id, banned)
        rows = (jnp.arange(batch)[:, None] * beams + parents).ravel()
        return state, jax.tree.map(lambda array: array[rows], cache)

    state = initial_state(constraints, beams, settings.samples)
    cache = jax.tree.map(lambda array: jnp.repeat(array, beams, axis=0), cache)
    state, _ = jax.lax.while_loop(lambda carry: ~carry[0].done.all(), take_step, (state, cache))
    return jax.tree.map(lambda array: array[:, : settings.n_best], state.finished)
