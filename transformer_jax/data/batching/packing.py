"""Packing sentence pairs into rows of fixed length, so that a compiled step wastes little on padding."""

import math
from typing import NamedTuple

import numpy as np

from transformer_jax.errors import InputError

# Longer rows pack tighter, but attention's cost grows with their square.
_PAIRS_A_ROW = 3.5
_PAIRS_A_SHORT_ROW = 2.3
_SHARE_IN_SHORT_ROWS = 0.98
# A second shape is a second compilation, which a corpus of few batches would not repay.
_BATCHES_FOR_TWO_SHAPES = 32
LENGTH_MULTIPLE = 4
# How many pairs compete for a place in a row. The packer's work for each pair grows with it.
_POOL_SIZE = 1024


class BatchShape(NamedTuple):
    rows: int
    source_length: int
    target_length: int


def choose_shape(
    source_lengths: np.ndarray, target_lengths: np.ndarray, batch_tokens: int, multiple: int = LENGTH_MULTIPLE
) -> BatchShape:
    """At most `batch_tokens` target slots, in rows that hold any pair and whose two sides fill up together."""
    longest_source, longest_target = int(source_lengths.max()), int(target_lengths.max())
    if longest_target > batch_tokens:
        raise InputError(
            f"batch_tokens ({batch_tokens}) is less than the longest target ({longest_target} tokens); "
            "raise it, or lower max_length"
        )
    if multiple > max(batch_tokens, LENGTH_MULTIPLE):
        raise InputError(f"length_multiple ({multiple}) must be at most batch_tokens ({batch_tokens})")
    ratio = source_lengths.mean() / target_lengths.mean()
    wanted = max(longest_target, longest_source / ratio, _PAIRS_A_ROW * target_lengths.mean())
    rows, source_length, target_length = _shape_near(wanted, ratio, batch_tokens, multiple)
    return BatchShape(rows, max(source_length, _round_up(longest_source, multiple)), max(target_length, longest_target))


def choose_short_shape(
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
    rows = max(1, batch_tokens // _round_up(target_length, multiple))
    target_length = batch_tokens // rows // multiple * multiple
    # A large multiple is met by rounding to the nearest, or a source of 130 slots would get 256.
    leeway = max(0, multiple - LENGTH_MULTIPLE) / 2
    return BatchShape(rows, _round_up(max(target_length * ratio - leeway, 1), multiple), target_length)


def pack(source_lengths: np.ndarray, target_lengths: np.ndarray, shape: BatchShape) -> np.ndarray:
    """Puts every pair in one row. Returns `[rows, most pairs in a row]` of pair indices, -1 where none is.

    Pairs are dealt into pools, and each pool fills one row at a time. A row takes the pairs in their
    given order while two more would fit, and then the one that fills it best. All pools take their
    turns together, in NumPy.
    """
    count = len(source_lengths)
    pools = np.arange(math.ceil(count / _POOL_SIZE))
    pool_size = math.ceil(count / len(pools))
    taken = np.iinfo(np.int32).max  # A length that fits no row.
    lengths: np.ndarray = np.full((2, len(pools) * pool_size), taken, np.int32)
    lengths[:, :count] = source_lengths, target_lengths
    lengths = lengths.reshape(2, len(pools), pool_size)
    capacity = np.array([[shape.source_length], [shape.target_length]], np.int32)
    roomy = 1.5 * np.array([[source_lengths.mean()], [target_lengths.mean()]])
    size = lengths[0].clip(max=capacity[0]) + lengths[1].clip(max=capacity[1])

    room = np.repeat(capacity, len(pools), axis=1)
    open_row, rows, place = pools.copy(), len(pools), np.zeros(len(pools), int)
    row_of, place_of = np.full((2, len(pools), pool_size), -1)
    while (waiting := (row_of[pools] < 0) & (lengths[0] != taken)).any():
        fits = (lengths[0] <= room[0, :, None]) & (lengths[1] <= room[1, :, None])
        choice = np.where((room > roomy).all(axis=0), fits.argmax(axis=1), (fits * size).argmax(axis=1))
        placed = fits[pools, choice]
        pool, choice = pools[placed], choice[placed]
        row_of[pool, choice], place_of[pool, choice] = open_row[pool], place[pool]
        room[:, pool] -= lengths[:, pool, choice]
        lengths[:, pool, choice] = taken
        place[pool] += 1

        full = pools[~placed & waiting.any(axis=1)]
        open_row[full] = rows + np.arange(len(full))
        rows += len(full)
        room[:, full], place[full] = capacity, 0

    packed = np.full((rows, place_of.max() + 1), -1)
    packed[row_of.ravel()[:count], place_of.ravel()[:count]] = np.arange(count)
    return packed


def _round_up(length: float, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple
