"""One step of the search. Greedy search is a beam of one, and samples are beams that never compete."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.decoding.constraints import all_met, choose_by_bank, forced_tokens, restrict
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.sampling import sample, top_k
from transformer_jax.decoding.search_state import (
    FREE,
    Constraints,
    Hypotheses,
    LogProbs,
    SearchState,
    Settings,
    take_beams,
    where_sentences,
)
from transformer_jax.errors import InputError

Scores = Float[Array, "batch beams"]
Indices = Int[Array, "batch beams"]


class _Choice(NamedTuple):
    """The beams that continue, and each old beam's score if it ends here (else -inf)."""

    scores: Scores
    parents: Indices
    tokens: Indices
    progress: Int[Array, "batch beams terms"]
    ending: Scores


def advance(
    state: SearchState,
    log_probs: LogProbs,
    constraints: Constraints,
    options: DecodingOptions,
    eos_id: int,
    banned: Bool[Array, "vocab"],
    column_major: bool = False,
) -> tuple[SearchState, Indices]:
    """The state one token later, and the old beam that each new one continues. `column_major` is as in `top_k`."""
    step, settings = state.step + 1, constraints.settings
    at_cap = step >= constraints.max_length
    prefix, terms_met = forced_tokens(state, constraints)[:, None], all_met(state.progress, constraints.terms)
    if options.stop_ids:  # Within a prefix, a stop id is an ordinary token.
        log_probs = jnp.where(prefix[..., None] == FREE, _with_one_end_token(log_probs, options, eos_id), log_probs)
    # A forced end gives way to a prefix or a term that needs the last place.
    must_end = (at_cap[:, None] & (prefix == FREE) & terms_met) if options.force_end else False
    may_end = must_end | ((state.step - settings.prompt_length >= settings.min_length)[:, None] & terms_met)
    forced = jnp.where(must_end, eos_id, prefix)
    totals = state.live.scores[..., None] + restrict(log_probs, state, forced, settings, options, eos_id, banned)
    ending = jnp.where(may_end, totals[..., eos_id], -jnp.inf)
    continuing = jnp.where(jnp.arange(totals.shape[-1]) == eos_id, -jnp.inf, totals)
    if options.samples:
        choice = _sampled(continuing, ending, state, constraints, eos_id)
    else:
        choice = _best(continuing, ending, state, constraints, column_major)

    # With every other token forbidden, a hypothesis ends even if it is too short.
    stuck = jnp.isneginf(choice.scores)
    stuck = stuck if options.samples else stuck.all(axis=1, keepdims=True)
    ending = jnp.where(stuck & ~may_end, state.live.scores + log_probs[..., eos_id], choice.ending)
    same_beams = jnp.broadcast_to(jnp.arange(ending.shape[1]), ending.shape)
    ended = _extend(state, log_probs, same_beams, jnp.full_like(same_beams, eos_id), ending)
    ended = ended._replace(hit_cap=ended.hit_cap | must_end)
    live = _extend(state, log_probs, choice.parents, choice.tokens, choice.scores)

    cut_off = at_cap[:, None] & all_met(choice.progress, constraints.terms)
    if not options.samples:
        cut_off &= _among_best(choice.scores, ending)
    capped = live._replace(scores=jnp.where(cut_off, live.scores, -jnp.inf), hit_cap=cut_off)
    penalty = _length_penalty(step, settings)[:, None]
    finished = _keep_best(state.finished, *(new._replace(scores=new.scores / penalty) for new in (ended, capped)))

    done = at_cap | _is_finished(step, live, finished, constraints, options)
    new_state = SearchState(step, choice.tokens, live, finished, choice.progress, done)
    return jax.tree.map(lambda old, new: where_sentences(state.done, old, new), state, new_state), choice.parents


def _with_one_end_token(log_probs: LogProbs, options: DecodingOptions, eos_id: int) -> LogProbs:
    """The end token stands for all of `stop_ids`: a search takes the likeliest of them, and a sample may draw any."""
    vocab_size = log_probs.shape[-1]
    if max(options.stop_ids) >= vocab_size:
        raise InputError(f"stop_ids has {max(options.stop_ids)}, which is past the model's vocabulary of {vocab_size}")
    ids, ends = jnp.arange(vocab_size), jnp.array(sorted({eos_id, *options.stop_ids}))
    of_ends = log_probs[..., ends]
    joint = jax.nn.logsumexp(of_ends, axis=-1) if options.samples else of_ends.max(axis=-1)
    return jnp.where(ids == eos_id, joint[..., None], jnp.where(jnp.isin(ids, ends), -jnp.inf, log_probs))


def _best(
    continuing: LogProbs, ending: Scores, state: SearchState, constraints: Constraints, column_major: bool
) -> _Choice:
    batch, beams, vocab_size = continuing.shape
    if constraints.terms.shape[1]:
        scores, parents, tokens, progress = choose_by_bank(continuing, state.progress, constraints.terms)
    else:
        scores, places = top_k(continuing.reshape(batch, -1), beams, beams, column_major)
        (parents, tokens), progress = jnp.divmod(places, vocab_size), state.progress
    # An end token counts only if it would have won a place in the beam, or unlikely ones would stop
    # the search early. Beams that still lack a required term do not compete with it.
    counts = _among_best(ending, scores) | _has_terms(constraints)[:, None]
    return _Choice(scores, parents, tokens, progress, jnp.where(counts, ending, -jnp.inf))


def _sampled(
    continuing: LogProbs, ending: Scores, state: SearchState, constraints: Constraints, eos_id: int
) -> _Choice:
    totals = continuing.at[..., eos_id].set(ending)
    tokens = sample(totals, constraints.keys, state.step, constraints.settings, ~state.done)
    scores = jnp.take_along_axis(continuing, tokens[..., None], axis=-1)[..., 0]
    parents = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return _Choice(scores, parents, tokens, state.progress, jnp.where(tokens == eos_id, ending, -jnp.inf))


def _among_best(scores: Scores, rivals: Scores) -> Bool[Array, "batch beams"]:
    better = jnp.concatenate([scores, rivals], axis=1)[:, None, :] > scores[:, :, None]
    return better.sum(axis=-1) < scores.shape[1]


def _extend(state: SearchState, log_probs: LogProbs, parents: Indices, tokens: Indices, scores: Scores) -> Hypotheses:
    old = jax.tree.map(lambda array: take_beams(array, parents), state.live)
    here = jnp.arange(old.tokens.shape[-1]) == state.step[:, None, None]
    token_scores = log_probs[jnp.arange(len(parents))[:, None], parents, tokens]
    return old._replace(
        tokens=jnp.where(here, tokens[..., None], old.tokens),
        token_scores=jnp.where(here, token_scores[..., None], old.token_scores),
        lengths=old.lengths + 1,
        scores=scores,
    )


def _keep_best(*groups: Hypotheses) -> Hypotheses:
    joined = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *groups)
    _, best = top_k(joined.scores, groups[0].scores.shape[1])
    return jax.tree.map(lambda array: take_beams(array, best), joined)


def _length_penalty(length: Int[Array, "batch"], settings: Settings) -> Float[Array, "batch"]:
    length = jnp.maximum(length - settings.prompt_length, 1)
    return ((settings.length_offset + length) / (settings.length_offset + 1)) ** settings.length_penalty


def _has_terms(constraints: Constraints) -> Bool[Array, "batch"]:
    return (constraints.terms != FREE).any(axis=(1, 2))


def _is_finished(
    step: Int[Array, "batch"],
    live: Hypotheses,
    finished: Hypotheses,
    constraints: Constraints,
    options: DecodingOptions,
) -> Bool[Array, "batch"]:
    settings = constraints.settings
    # A live score can only fall, so its best case is the largest penalty that it can still reach.
    largest = jnp.maximum(_length_penalty(step + 1, settings), _length_penalty(constraints.max_length, settings))
    cannot_win = (
        live.scores.max(axis=1) / largest <= take_beams(finished.scores, constraints.candidates[:, None] - 1)[:, 0]
    )
    if options.exact_stopping:
        return cannot_win
    enough = jnp.isfinite(finished.scores[:, -1]) & ~_has_terms(constraints)
    if not options.early_stopping:
        enough &= live.scores.max(axis=1) / _length_penalty(step, settings) <= finished.scores[:, -1]
    return cannot_win | enough
