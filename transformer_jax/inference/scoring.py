"""Scoring given targets with teacher forcing, and filtering a corpus by those scores."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.data.tokenizers.tokenizer import pad
from transformer_jax.decoding.slot_shapes import bucket
from transformer_jax.decoding.steps import Program, mean_probability
from transformer_jax.decoding.weights import DecodingWeights
from transformer_jax.errors import InputError
from transformer_jax.inference.directions import Language
from transformer_jax.runtime import sharding

if TYPE_CHECKING:
    from transformer_jax.inference.translator import Translator

_BATCH_TOKENS = 1024
_CHUNK_PAIRS = 2048
_SPECIAL_TOKENS = 2  # The most that any family puts around a target.


def token_scores(
    weights: DecodingWeights, max_len: int, sources: list[list[int]], starts: list[int], targets: list[list[int]]
) -> list[list[float]]:
    for number, target in enumerate(targets, start=1):
        if len(target) > max_len:
            raise InputError(f"target {number} has {len(target)} tokens, more than the model's max_len ({max_len})")

    scores: list[list[float]] = [[] for _ in sources]
    for indices, arrays in forced_batches(sources, starts, targets, max_len, _BATCH_TOKENS):
        for index, row in zip(indices, weights.full_pass(_score, *arrays), strict=False):
            scores[index] = row[: len(targets[index])].tolist()
    return scores


def forced_batches(
    sources: list[list[int]], starts: list[int], targets: list[list[int]], max_len: int, batch_tokens: int
) -> Iterator[tuple[list[int], tuple[np.ndarray, ...]]]:
    """Each batch's indices, with its sources, source mask, decoder inputs and labels. Only a few shapes occur."""

    def padded_length(index: int) -> int:
        return min(max_len, bucket(max(len(sources[index]), len(targets[index]))))

    for length, group in itertools.groupby(sorted(range(len(sources)), key=padded_length), padded_length):
        rows = max(1, batch_tokens // length)
        while indices := list(itertools.islice(group, rows)):
            spare: list[list[int]] = [[]] * (rows - len(indices))
            src, src_mask = pad([sources[index] for index in indices] + spare, 0, length)
            labels, _ = pad([targets[index] for index in indices] + spare, 0, length)
            tgt, _ = pad([[starts[index], *targets[index][:-1]] for index in indices] + spare, 0, length)
            yield indices, (src, src_mask, tgt, labels)


@functools.partial(jax.jit, static_argnums=0)
def _score(
    program: Program, variables: tuple, src: jax.Array, src_mask: jax.Array, tgt: jax.Array, labels: jax.Array
) -> jax.Array:
    logits = program.apply(
        sharding.all_gather_weights(variables, program.mesh), lambda model: model(src, tgt, src_mask)
    )
    chosen = jnp.take_along_axis(mean_probability(logits), labels[..., None], axis=-1)[..., 0]
    return sharding.replicate(chosen, program.mesh)


def mean_scores(
    translator: "Translator",
    sources: Sequence[str],
    targets: Sequence[str],
    on_progress: Callable[[int], None] = lambda done: None,
    *,
    source_lang: Language = None,
    target_lang: Language = None,
) -> np.ndarray:
    """Each target's mean log-probability per token; -inf if a side is blank, or too long to score."""
    means, tokenizer = np.full(len(sources), -np.inf), translator.tokenizer
    forced = max(len(tokenizer.forced_ids), tokenizer.languages.target_tag == "forced")  # These say nothing of a pair.
    [prefix] = tokenizer.source.encode([tokenizer.source_prefix])
    source_room = translator.options.source_limit(translator.max_len) - _SPECIAL_TOKENS - 1 - len(prefix)  # 1 is a tag.
    for start in range(0, len(sources), _CHUNK_PAIRS):
        chunk = [list(side[start : start + _CHUNK_PAIRS]) for side in (sources, targets)]
        fits = [
            len(source_ids) <= source_room and len(target_ids) + _SPECIAL_TOKENS <= translator.max_len
            for source_ids, target_ids in zip(
                tokenizer.source.encode(chunk[0]), tokenizer.target.encode(chunk[1]), strict=True
            )
        ]
        # Blank pairs take the places of long ones, so that messages keep their line numbers.
        chunk = [[text if fit else "" for text, fit in zip(side, fits, strict=True)] for side in chunk]
        scored = translator.score(
            chunk[0], chunk[1], source_lang=source_lang, target_lang=target_lang, first_line=start + 1, truncate=True
        )
        for index, (source, target, result) in enumerate(zip(*chunk, scored, strict=True), start):
            if source.strip() and target.strip():
                means[index] = np.mean(result.token_scores[forced:])
        on_progress(start + len(scored))
    return means


def best_pairs(means: np.ndarray, share: float | None, least: float | None) -> np.ndarray:
    """The sorted indices of the pairs that are in the best fraction `share` and score `least` or more."""
    ranked = np.argsort(-means, kind="stable")[: round(len(means) * (1 if share is None else share))]
    return np.sort(ranked[np.isfinite(means[ranked]) & (means[ranked] >= (-math.inf if least is None else least))])
