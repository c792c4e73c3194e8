"""What forbids, discourages or requires tokens: prefixes, banned ids, repetition controls and required terms.

Required terms use dynamic beam allocation (Post and Vilar, 2018). Hypotheses are grouped into banks by how many
required tokens they have, and the beam is shared among the banks. The highest bank always keeps a place, so some
hypothesis is sure to contain every term.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.sampling import top_k
from transformer_jax.decoding.search_state import FREE, Constraints, LogProbs, SearchState, Settings, take_beams


def restrict(
    log_probs: LogProbs,
    state: SearchState,
    forced: Int[Array, "batch beams"],
    settings: Settings,
    options: DecodingOptions,
    eos_id: int,
    banned: Bool[Array, "vocab"],
) -> LogProbs:
    """Each next token's score, which is -inf if it is forbidden. A forced token is never forbidden."""
    vocab_size = log_probs.shape[-1]
    scores = jnp.where(banned, -jnp.inf, log_probs)
    if options.repetition_penalty != 1:
        is_repeat = _would_repeat(state, 1, settings, vocab_size)
        scores *= jnp.where(is_repeat, settings.repetition_penalty[:, None, None], 1)
    if options.no_repeat_ngram:
        scores = jnp.where(_would_repeat(state, options.no_repeat_ngram, settings, vocab_size), -jnp.inf, scores)
    ids, forced = jnp.arange(vocab_size), forced[..., None]
    if options.renormalize:
        is_too_short = state.step - settings.prompt_length < settings.min_length
        scores = jnp.where((ids == eos_id) & is_too_short[:, None, None], -jnp.inf, scores)
        total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        scores -= jnp.where(jnp.isneginf(total), 0, total)
    # Once renormalized, the only token that is allowed is certain.
    forced_score = log_probs if options.score_forced and not options.renormalize else 0.0
    return jnp.where(forced == FREE, scores, jnp.where(ids == forced, forced_score, -jnp.inf))


def forced_tokens(state: SearchState, constraints: Constraints) -> Int[Array, "batch"]:
    return jnp.take_along_axis(constraints.prefix, state.step[:, None], axis=1, mode="clip")[:, 0]


def _would_repeat(state: SearchState, n: int, settings: Settings, vocab_size: int) -> Bool[Array, "batch beams vocab"]:
    """The tokens that would complete an n-gram that the hypothesis already has."""
    tokens, step = state.live.tokens, state.step[:, None, None]
    batch, beams, length = tokens.shape
    ends_a_match = (jnp.arange(length) >= settings.prompt_length[:, None, None] + n - 1) & (jnp.arange(length) < step)
    for back in range(1, n):
        recent = jnp.take_along_axis(tokens, jnp.maximum(step - back, 0), axis=2)
        ends_a_match &= jnp.roll(tokens, back, axis=2) == recent
    rows, columns = jnp.ogrid[:batch, :beams]
    marked = jnp.where(ends_a_match, tokens, vocab_size)
    return (
        jnp.zeros((batch, beams, vocab_size), bool)
        .at[rows[..., None], columns[..., None], marked]
        .set(True, mode="drop")
    )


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
