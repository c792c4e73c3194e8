"""Checks of a corpus before training: misaligned lines, overlap with validation, and how well the tokenizer fits."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

import numpy as np

from transformer_jax.data.corpus import Corpus
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import normalize
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

_BLOCK = 100
_MIN_PAIRS = 30
_SHIFTS = np.array([0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5])
UNEVEN_RATIO = 3
_FALLBACK_PIECE = re.compile("<0x[0-9A-F]{2}>|<unk>")


@dataclasses.dataclass(frozen=True)
class Alignment:
    """Whether a corpus's lines correspond, judged by their lengths.

    If the target lengths correlate better with a neighboring source than with their own, a line was lost or added.

    Attributes:
        correlation: Between the two sides' log lengths in characters. None if there are too few, or they hardly vary.
        shift: The index of the pair near which the first shift begins, and by how many lines the targets are late.
        uneven: The indices of pairs whose length ratio is `UNEVEN_RATIO` times above or below the usual one.
        copies: How many pairs have the same text on both sides.
    """

    correlation: float | None
    shift: tuple[int, int] | None
    uneven: np.ndarray
    copies: int

    @classmethod
    def of(cls, corpus: Corpus) -> "Alignment":
        rows = ((len(source), len(target), bool(source) and source == target) for source, target in corpus)
        stats = np.fromiter(rows, (np.int32, 3), corpus.size)
        # The offset keeps a short reply such as "No." from counting as uneven.
        source, target = np.log(stats[:, :2].T + 5.0)
        ratios = target - source
        uneven = np.flatnonzero(abs(ratios - np.median(ratios)) > np.log(UNEVEN_RATIO))
        is_informative = len(source) >= _MIN_PAIRS and min(source.std(), target.std()) > 0.1
        correlation = float(_correlation(source, target)) if is_informative else None
        return cls(correlation, _first_shift(source, target), uneven, int(stats[:, 2].sum()))


def _first_shift(source: np.ndarray, target: np.ndarray) -> tuple[int, int] | None:
    max_shift, block = _SHIFTS.max(), min(_BLOCK, len(source) - 2 * _SHIFTS.max())
    if block < _MIN_PAIRS:
        return None
    last = len(source) - max_shift - block
    for start in (*range(max_shift, last, block), last):
        window = np.arange(start, start + block)
        correlations = _correlation(source[window], target[window + _SHIFTS[:, None]])
        if correlations.max() > max(0.65, correlations[0] + 0.4):
            shift, before = (
                int(_SHIFTS[correlations.argmax()]),
                np.arange(max(max_shift, start - 2 * block), start + block),
            )
            ratio = np.median(target[window + shift] - source[window])
            errors = [abs(target[before + offset] - source[before] - ratio) for offset in (0, shift)]
            return int(before[np.cumsum(errors[0] - errors[1]).argmin()]), shift
    return None


def _correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = (values - values.mean(axis=-1, keepdims=True) for values in (first, second))
    return (first * second).sum(axis=-1) / np.sqrt((first**2).sum(axis=-1) * (second**2).sum(axis=-1) + 1e-9)


def count_overlap(valid: Corpus, train: Sequence[Corpus]) -> int:
    """The number of validation pairs whose source also occurs in the training data, in any letter case."""
    sources = [normalize(source).casefold() for source, _ in valid]
    seen = (set(sources) - {""}).intersection(normalize(source).casefold() for source, _ in itertools.chain(*train))
    return sum(source in seen for source in sources)


def tokenizer_fit(texts: Sequence[str], tokenizer: Tokenizer, *, target: bool) -> tuple[float, float]:
    """The tokens per word (fertility), and the fraction of tokens that are byte fallbacks or unknown."""
    empty, *rows = tokenizer.encode_all(["", *texts], target=target)
    ids, counts = np.unique(np.concatenate(rows), return_counts=True)
    pieces = (tokenizer if target else tokenizer.source_side).pieces(ids)
    fallbacks = counts[[bool(_FALLBACK_PIECE.fullmatch(piece)) for piece in pieces]].sum()
    tokens, words = counts.sum() - len(empty) * len(rows), sum(len(text.split()) for text in texts)
    return tokens / max(1, words), fallbacks / max(1, tokens)
