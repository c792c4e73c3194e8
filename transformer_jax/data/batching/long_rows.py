"""The batches of release 1, whose runs resume with them: rows of several pairs, however long those are."""

import numpy as np

from transformer_jax.data.batching.batches import Batcher
from transformer_jax.data.batching.packing import LENGTH_MULTIPLE, BatchShape, require_room, round_up

# Longer rows pack tighter, but attention's cost grows with their square.
_PAIRS_A_ROW = 3.5
_PAIRS_A_SHORT_ROW = 2.3
_SHARE_IN_SHORT_ROWS = 0.98
# A second shape is a second compilation, which a corpus of few batches would not repay.
_BATCHES_FOR_TWO_SHAPES = 32


class LongRowBatcher(Batcher):
    def _choose_shapes(self, batch_tokens: int, multiple: int, d_model: int | None) -> tuple[BatchShape, ...]:
        require_room(self._target_lengths, batch_tokens, multiple)
        lengths = self._source_lengths, self._target_lengths
        full = _choose_shape(*lengths, batch_tokens, multiple)
        short = d_model and _choose_short_shape(*lengths, full, max(1, d_model // 8), multiple)
        return (full, short) if short else (full,)

    def _spread_over_pools(self, offered: np.ndarray) -> np.ndarray:
        return offered


def _choose_shape(
    source_lengths: np.ndarray, target_lengths: np.ndarray, batch_tokens: int, multiple: int
) -> BatchShape:
    """At most `batch_tokens` target slots, in rows that hold any pair and whose two sides fill up together."""
    longest_source, longest_target = int(source_lengths.max()), int(target_lengths.max())
    ratio = source_lengths.mean() / target_lengths.mean()
    wanted = max(longest_target, longest_source / ratio, _PAIRS_A_ROW * target_lengths.mean())
    rows, source_length, target_length = _shape_near(wanted, ratio, batch_tokens, multiple)
    return BatchShape(rows, max(source_length, round_up(longest_source, multiple)), max(target_length, longest_target))


def _choose_short_shape(
    source_lengths: np.ndarray, target_lengths: np.ndarray, full: BatchShape, shortest_row: int, multiple: int
) -> BatchShape | None:
    """Rows for all but the longest pairs, if they are much shorter than those of `full`."""
    slots, ratio = full.rows * full.target_length, source_lengths.mean() / target_lengths.mean()
    usual = max(np.quantile(lengths, _SHARE_IN_SHORT_ROWS) for lengths in (source_lengths / ratio, target_lengths))
    wanted = max(usual, _PAIRS_A_SHORT_ROW * target_lengths.mean(), shortest_row)
    short = _shape_near(wanted, ratio, slots, multiple)
    pays = short.target_length <= 0.8 * full.target_length and target_lengths.sum() >= _BATCHES_FOR_TWO_SHAPES * slots
    return short if pays else None


def _shape_near(target_length: float, ratio: float, batch_tokens: int, multiple: int) -> BatchShape:
    rows = max(1, batch_tokens // round_up(target_length, multiple))
    target_length = batch_tokens // rows // multiple * multiple
    # A large multiple is met by rounding to the nearest, or a source of 130 slots would get 256.
    leeway = max(0, multiple - LENGTH_MULTIPLE) / 2
    return BatchShape(rows, round_up(max(target_length * ratio - leeway, 1), multiple), target_length)
