"""Packing sentence pairs into rows of fixed length, so that a compiled step wastes little on padding."""

import math
from typing import NamedTuple

import numpy as np

from transformer_jax.errors import InputError

LENGTH_MULTIPLE = 4
# How many pairs compete for a place in a row. The packer's work for each pair grows with it.
_POOL_SIZE = 1024


class BatchShape(NamedTuple):
    rows: int
    source_length: int
    target_length: int

    def holds(self, source_lengths: np.ndarray, target_lengths: np.ndarray) -> np.ndarray:
        return (source_lengths <= self.source_length) & (target_lengths <= self.target_length)


def require_room(target_lengths: np.ndarray, batch_tokens: int, multiple: int) -> None:
    if (longest := int(target_lengths.max())) > batch_tokens:
        raise InputError(
            f"batch_tokens ({batch_tokens}) is less than the longest target ({longest} tokens); "
            "raise it, or lower max_length"
        )
    if multiple > max(batch_tokens, LENGTH_MULTIPLE):
        raise InputError(f"length_multiple ({multiple}) must be at most batch_tokens ({batch_tokens})")


def dealt_to_pools(pairs: np.ndarray) -> np.ndarray:
    """In an order that gives each of `pack`'s pools an even share of the first pairs, and of the later ones."""
    pools = math.ceil(len(pairs) / _POOL_SIZE)
    return pairs[np.argsort(np.arange(len(pairs)) % pools, kind="stable")]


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


def round_up(length: float, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple
