"""Telling a corpus's good pairs from its noise, by how likely a model finds each target."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from transformer_jax.inference.translator import Translator

_CHUNK_PAIRS = 2048
_SPECIAL_TOKENS = 2  # The most that any family puts around a target.


def mean_scores(
    translator: Translator,
    sources: Sequence[str],
    targets: Sequence[str],
    on_progress: Callable[[int], None] = lambda done: None,
    **languages: Any,
) -> np.ndarray:
    """Each target's mean log-probability for a token; -inf if a side is blank, or too long to score."""
    means = np.full(len(sources), -np.inf)
    tokenizer = translator.tokenizer
    forced = max(len(tokenizer.forced_ids), tokenizer.languages.target_tag == "forced")  # These say nothing of a pair.
    limit = translator.options.source_limit(translator.max_len)
    spare = _SPECIAL_TOKENS + 1 + len(tokenizer.source_side.encode_plain([tokenizer.source_prefix])[0])  # 1 is a tag.
    for start in range(0, len(sources), _CHUNK_PAIRS):
        own, given = sources[start : start + _CHUNK_PAIRS], targets[start : start + _CHUNK_PAIRS]
        fits = [len(ids) + _SPECIAL_TOKENS <= translator.max_len for ids in tokenizer.encode_plain(given)]
        fits = [
            fit and len(ids) + spare <= limit
            for fit, ids in zip(fits, tokenizer.source_side.encode_plain(own), strict=True)
        ]
        own = [source if fit else "" for source, fit in zip(own, fits, strict=True)]
        given = [target if fit else "" for target, fit in zip(given, fits, strict=True)]
        for place, pair in enumerate(translator.score(own, given, first_line=start + 1, truncate=True, **languages)):
            if own[place].strip() and given[place].strip():
                means[start + place] = np.mean(pair.token_scores[forced:])
        on_progress(start + len(own))
    return means


def best_pairs(means: np.ndarray, share: float | None, least: float | None) -> np.ndarray:
    """The places, in order, of the pairs that are among the best `share` and score `least` or more."""
    ranked = np.argsort(-means, kind="stable")[: round(len(means) * (1 if share is None else share))]
    return np.sort(ranked[np.isfinite(means[ranked]) & (means[ranked] >= (-math.inf if least is None else least))])
