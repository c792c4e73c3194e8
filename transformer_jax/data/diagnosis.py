"""What can be told about a corpus before training: lengths, misalignment, overlap, and how well the pieces fit."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

import numpy as np

from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.learned import normalize

_BLOCK = 100
_FEWEST_TO_CORRELATE = 30
_SHIFTS = np.array([0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5])
UNEVEN_RATIO = 3
_SPELLING_PIECE = re.compile("<0x[0-9A-F]{2}>|<unk>")


@dataclasses.dataclass(frozen=True)
class Alignment:
    """A translation's length follows its source's. Where it follows a neighbour's instead, a line was lost or added.

    Attributes:
        correlation: Of the two sides' log lengths in characters; None if there are too few, or they hardly vary.
        shift: The pair near which the first shift begins, counted from 0, and how many lines later the targets are.
        uneven: The pairs whose length ratio is `UNEVEN_RATIO` times above or below the usual one.
        copies: How many pairs have the same text on both sides.
    """

    correlation: float | None
    shift: tuple[int, int] | None
    uneven: np.ndarray
    copies: int

    @classmethod
    def of(cls, corpus: Corpus) -> "Alignment":
        rows = ((len(source), len(target), bool(source) and source == target) for source, target in corpus)
        table = np.fromiter(rows, (np.int32, 3), corpus.size)
        # The offset keeps a short reply such as "No." from counting as uneven.
        source, target = np.log(table[:, :2].T + 5.0)
        ratios = target - source
        uneven = np.flatnonzero(abs(ratios - np.median(ratios)) > np.log(UNEVEN_RATIO))
        telling = len(source) >= _FEWEST_TO_CORRELATE and min(source.std(), target.std()) > 0.1
        correlation = float(_correlation(source, target)) if telling else None
        return cls(correlation, _first_shift(source, target), uneven, int(table[:, 2].sum()))


def _first_shift(source: np.ndarray, target: np.ndarray) -> tuple[int, int] | None:
    reach, block = _SHIFTS.max(), min(_BLOCK, len(source) - 2 * _SHIFTS.max())
    if block < _FEWEST_TO_CORRELATE:
        return None
    last = len(source) - reach - block
    for start in (*range(reach, last, block), last):
        window = np.arange(start, start + block)
        fits = _correlation(source[window], target[window + _SHIFTS[:, None]])
        if fits.max() > max(0.65, fits[0] + 0.4):
            shift, before = int(_SHIFTS[fits.argmax()]), np.arange(max(reach, start - 2 * block), start + block)
            ratio = np.median(target[window + shift] - source[window])
            errors = [abs(target[before + offset] - source[before] - ratio) for offset in (0, shift)]
            return int(before[np.cumsum(errors[0] - errors[1]).argmin()]), shift
    return None


def _correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = (values - values.mean(axis=-1, keepdims=True) for values in (first, second))
    return (first * second).sum(axis=-1) / np.sqrt((first**2).sum(axis=-1) * (second**2).sum(axis=-1) + 1e-9)


def count_overlap(valid: Corpus, train: Sequence[Corpus]) -> int:
    """How many validation pairs have a source that is trained on too, in any letter case."""
    sources = [normalize(source).casefold() for source, _ in valid]
    seen = (set(sources) - {""}).intersection(normalize(source).casefold() for source, _ in itertools.chain(*train))
    return sum(source in seen for source in sources)


def piece_fit(texts: Sequence[str], tokenizer: BaseTokenizer, *, target: bool) -> tuple[float, float]:
    """Tokens for each word, and the share of the tokens that are single bytes or unknown."""
    empty, *rows = tokenizer.encode_all(["", *texts], target=target)
    ids, counts = np.unique(np.concatenate(rows), return_counts=True)
    pieces = (tokenizer if target else tokenizer.source_side).pieces(ids)
    spelled = counts[[bool(_SPELLING_PIECE.fullmatch(piece)) for piece in pieces]].sum()
    tokens, words = counts.sum() - len(empty) * len(rows), sum(len(text.split()) for text in texts)
    return tokens / max(1, words), spelled / max(1, tokens)
