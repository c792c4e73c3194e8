"""Required terms, by dynamic beam allocation (Post and Vilar, 2018).

Hypotheses are put in banks by how many required tokens they have, and the beam is shared among the
banks. The highest bank always keeps a place, so some hypothesis is sure to get every term.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.decoding.restrictions import LogProbs
from transformer_jax.decoding.state import FREE, take_beams
from transformer_jax.decoding.top_k import top_k

Terms = Int[Array, "batch terms tokens"]
Progress = Int[Array, "batch beams terms"]


def all_met(progress: Progress, terms: Terms) -> Bool[Array, "batch beams"]:
    return (progress == _lengths(terms)).all(axis=-1)


def choose_by_bank(
    scores: LogProbs, progress: Progress, terms: Terms
) -> tuple[Float[Array, "batch beams"], Int[Array, "batch beams"], Int[Array, "batch beams"], Progress]:
    """The next beams' scores, parents, tokens and progress, from each continuation's total score."""
    batch, beams, vocab_size = scores.shape
    _, likeliest = top_k(scores, min(beams, vocab_size))
    tokens = jnp.concatenate([likeliest, _wanted(progress, terms)], axis=-1)
    repeated = jnp.tril(tokens[..., :, None] == tokens[..., None, :], -1).any(axis=-1)
    totals = jnp.where(repeated | (tokens == FREE), -jnp.inf, jnp.take_along_axis(scores, tokens, axis=-1))
    parents = jnp.broadcast_to(jnp.arange(beams)[:, None], tokens.shape).reshape(batch, -1)
    tokens, totals = tokens.reshape(batch, -1), totals.reshape(batch, -1)
    progress = _advance(take_beams(progress, parents), tokens, terms)

    met = progress == _lengths(terms)
    bank = (progress * met).sum(axis=-1) + (progress * ~met).max(axis=-1)
    place_in_bank = ((bank[:, :, None] == bank[:, None]) & (totals[:, :, None] < totals[:, None])).sum(axis=-1)
    chosen = jnp.lexsort((-bank, place_in_bank, jnp.isneginf(totals)))[:, :beams]
    totals, parents, tokens, progress = (take_beams(x, chosen) for x in (totals, parents, tokens, progress))
    return totals, parents, tokens, progress


def _lengths(terms: Terms) -> Int[Array, "batch 1 terms"]:
    return (terms != FREE).sum(axis=-1)[:, None]


def _wanted(progress: Progress, terms: Terms) -> Progress:
    """Each term's next token, or `FREE` once it is met."""
    return jnp.take_along_axis(terms[:, None], progress[..., None], axis=-1, fill_value=FREE)[..., 0]


def _advance(progress: Progress, tokens: Int[Array, "batch beams"], terms: Terms) -> Progress:
    wanted, tokens = _wanted(progress, terms), tokens[..., None]
    restarted = (tokens == terms[:, None, :, 0]).astype(progress.dtype)
    return jnp.where(wanted == FREE, progress, jnp.where(tokens == wanted, progress + 1, restarted))
