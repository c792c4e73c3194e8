"""Choosing a few shapes of batch for a corpus, by what they would cost.

Long rows pack tightly, but attention pays for their square. So each pair goes in the shortest rows that hold it,
unless it fills a gap in longer ones. Saved runs depend on the choice, so changing it needs a migration.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from transformer_jax.data.batching.packing import LENGTH_MULTIPLE, BatchShape, pack, require_room, round_up

MAX_BUCKETS = 4
# A batch has at most this many source positions for each of its `batch_tokens`.
MAX_SOURCE_RATIO = 2
# Each further bucket is a further compilation. It needs this many batches in an epoch, and must save this fraction.
_BATCHES_PER_BUCKET, _MIN_GAIN = 32, 0.02
# Attention equals the rest of a layer's work in rows of this many times `d_model`, by the profile of a CPU's step.
_ROW_OF_EQUAL_WORK = 1.5
# What a batch's unused fraction of `batch_tokens` costs: the optimizer's work is the same for fewer tokens.
_COST_OF_UNUSED = 0.25
_QUANTILES, _PAIRS_PER_ROW = (0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 0.998), (2, 3, 4.5)
_PAIRS_TO_COUNT, _PAIRS_TO_PACK = 65_536, 512


def choose_buckets(
    source_lengths: np.ndarray,
    target_lengths: np.ndarray,
    batch_tokens: int,
    multiple: int = LENGTH_MULTIPLE,
    d_model: int = 512,
    max_buckets: int = MAX_BUCKETS,
) -> tuple[BatchShape, ...]:
    """Batch shapes from the longest to the shortest. The first holds any pair, and each holds what the next does."""
    require_room(target_lengths, batch_tokens, multiple)
    longest = (
        round_up(source_lengths.max(), multiple),
        min(round_up(target_lengths.max(), multiple), batch_tokens),
    )
    sample = np.random.RandomState(0).permutation(len(source_lengths))[:_PAIRS_TO_COUNT]
    lengths = np.stack([source_lengths[sample], target_lengths[sample]]).astype(np.int64)
    costs, candidates = _Costs(lengths, batch_tokens, d_model), _candidates(lengths, batch_tokens, multiple)

    tops = sorted({longest, *((max(s, longest[0]), t) for s, t in candidates if t >= longest[1])})
    best = min(([_shape(*top, batch_tokens)] for top in tops), key=costs.of)
    batches = lengths.sum() / (best[0].rows * (best[0].source_length + best[0].target_length))
    for count in range(1, min(max_buckets, 1 + int(batches / _BATCHES_PER_BUCKET))):
        choices = []
        for top in {longest, best[0][1:]}:
            shorter = sorted({(min(s, top[0]), min(t, top[1])) for s, t in candidates} - {top}, reverse=True)
            choices += [[top, *others] for others in itertools.combinations(shorter, count)]
        shapes = ([_shape(*sides, batch_tokens) for sides in choice] for choice in sorted(choices))
        candidate = min(shapes, key=costs.of, default=best)
        if costs.of(candidate) > (1 - _MIN_GAIN) * costs.of(best):
            break
        best = candidate
    return tuple(best)


def _candidates(lengths: np.ndarray, batch_tokens: int, multiple: int) -> set[tuple[int, int]]:
    """Source and target lengths of rows whose two sides fill up together."""
    ratio = lengths[0].mean() / lengths[1].mean()
    sizes = np.maximum(lengths[0] / ratio, lengths[1])
    wanted = [*np.quantile(sizes, (*_QUANTILES, 1)), *(count * lengths[1].mean() for count in _PAIRS_PER_ROW)]
    targets = {min(round_up(length, multiple), batch_tokens) for length in wanted}
    # Where rows are few, longer ones may use more of the batch.
    stretched = {
        batch_tokens // (batch_tokens // length) // multiple * multiple
        for length in targets
        if batch_tokens < 8 * length
    }
    # A large multiple is met by rounding to the nearest, or a source of 130 positions would get 256.
    leeway = max(0, multiple - LENGTH_MULTIPLE) / 2
    return {(round_up(max(length * ratio - leeway, 1), multiple), length) for length in (targets | stretched) - {0}}


def _shape(source_length: int, target_length: int, batch_tokens: int) -> BatchShape:
    rows = min(batch_tokens // target_length, MAX_SOURCE_RATIO * batch_tokens // source_length)
    return BatchShape(max(1, rows), source_length, target_length)


class _Costs:
    """The work of training on some pairs, whose `lengths` are `[2, pairs]`. A position without attention costs 1."""

    def __init__(self, lengths: np.ndarray, batch_tokens: int, d_model: int) -> None:
        self._lengths, self._batch_tokens, self._d_model = lengths, batch_tokens, d_model
        self._holding = functools.cache(self._measure)
        self._beyond = functools.cache(self._count_beyond)

    def of(self, shapes: Sequence[BatchShape]) -> float:
        total, left = 0.0, 1.0  # The fraction of the shorter pairs that no longer row has taken.
        for shape, shorter in itertools.zip_longest(shapes, shapes[1:]):
            tokens, tokens_per_row = self._holding(shape)
            below = self._holding(shorter)[0] if shorter else 0
            rows = max(left * (tokens - below) / tokens_per_row, left * self._beyond(shape, shorter))
            if shorter:
                rows = math.ceil(rows / shape.rows) * shape.rows
                left = max(0, left * tokens - rows * tokens_per_row) / max(below, 1)
            total += rows * self._row_cost(shape)
        return total

    def _row_cost(self, shape: BatchShape) -> float:
        rows, source, target = shape
        attention = 2 / 3 * (source**2 + source * target + target**2) / (_ROW_OF_EQUAL_WORK * self._d_model)
        used = min(1, rows * max(target, source / MAX_SOURCE_RATIO) / self._batch_tokens)
        return (source + target + attention) * (1 + _COST_OF_UNUSED * (1 - used))

    def _measure(self, shape: BatchShape) -> tuple[int, float]:
        """The tokens of the pairs that fit, and how many of them a row holds once it is packed."""
        fitting = self._lengths[:, shape.holds(*self._lengths)]
        if not fitting.size:
            return 0, 1.0
        some = fitting[:, :_PAIRS_TO_PACK]
        return int(fitting.sum()), some.sum() / len(pack(some[0], some[1], shape))

    def _count_beyond(self, shape: BatchShape, shorter: BatchShape | None) -> int:
        """How many of a bucket's pairs are too long for two to share a row."""
        in_bucket = shape.holds(*self._lengths) & ~(shorter.holds(*self._lengths) if shorter else np.False_)
        return int((in_bucket & ~shape.holds(*(2 * self._lengths))).sum())
