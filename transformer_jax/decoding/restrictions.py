"""Controls that forbid or discourage next tokens: forced tokens, banned ids and repetition."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.state import FREE, Constraints, SearchState

LogProbs = Float[Array, "batch beams vocab"]


def restrict(
    log_probs: LogProbs,
    state: SearchState,
    forced: Int[Array, "batch beams"],
    options: DecodingOptions,
    eos_id: int,
    banned: Bool[Array, "vocab"],
) -> LogProbs:
    """Each next token's score, which is -inf if it is forbidden. A forced token is never forbidden."""
    vocab_size = log_probs.shape[-1]
    scores = jnp.where(banned, -jnp.inf, log_probs)
    if options.repetition_penalty != 1:
        scores *= jnp.where(_would_repeat(state, 1, vocab_size), options.repetition_penalty, 1)
    if options.no_repeat_ngram:
        scores = jnp.where(_would_repeat(state, options.no_repeat_ngram, vocab_size), -jnp.inf, scores)
    ids, forced = jnp.arange(vocab_size), forced[..., None]
    if options.renormalize:
        scores = jnp.where((ids == eos_id) & (state.step < options.min_length)[:, None, None], -jnp.inf, scores)
        total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        scores -= jnp.where(jnp.isneginf(total), 0, total)
    # Once renormalised, the only token that is allowed is certain.
    own = log_probs if options.score_forced and not options.renormalize else 0.0
    return jnp.where(forced == FREE, scores, jnp.where(ids == forced, own, -jnp.inf))


def forced_tokens(state: SearchState, constraints: Constraints) -> Int[Array, "batch"]:
    return jnp.take_along_axis(constraints.prefix, state.step[:, None], axis=1, mode="clip")[:, 0]


def _would_repeat(state: SearchState, n: int, vocab_size: int) -> Bool[Array, "batch beams vocab"]:
    """The tokens that would complete an n-gram that the hypothesis already has."""
    tokens, step = state.live.tokens, state.step[:, None, None]
    batch, beams, length = tokens.shape
    ends_a_match = (jnp.arange(length) >= n - 1) & (jnp.arange(length) < step)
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
