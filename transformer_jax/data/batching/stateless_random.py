"""Random numbers and shuffles as functions of an index, so that a data position is one integer and takes no memory."""

import numpy as np
from numpy.typing import ArrayLike

_FEISTEL_ROUNDS = 8


def random_bits(*keys: ArrayLike) -> np.ndarray:
    """64 random bits for each element of the broadcast `keys`. Each key is folded in by a step of SplitMix64."""
    bits = np.zeros(1, np.uint64)
    for key in keys:
        bits = bits + (np.array(key, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        bits ^= bits >> 31
    return bits


def shuffled(indices: np.ndarray, size: int, seeds: np.ndarray) -> np.ndarray:
    """`permutation[indices]` for a random permutation of `range(size)`, which is never built.

    A Feistel network permutes the numbers below a power of four. It is applied again until the result is below `size`.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    low_bits, values, pending = 2**half - 1, indices.astype(np.uint64), np.ones(len(indices), bool)
    while pending.any():
        left, right = values >> half, values & low_bits
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (random_bits(seeds + turn, right) & low_bits)
        values = np.where(pending, left << half | right, values)
        pending = values >= size
    return values.astype(np.int64)
