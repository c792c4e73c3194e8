"""Checksums of arrays' values, which are the same however the arrays are split over devices and hosts.

Each row of an array is read as 64-bit words. The checksum is the sum, modulo 2**64, of every word times an odd factor
for each of its coordinates. So the sums of an array's blocks add up to the whole's, and one changed word always shows.
It guards against accidents, not against forgery.
"""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from transformer_jax.runtime import hosts

Checksums = dict[str, str]  # By path, such as "float32[512, 2048] 09f3a1c47be2d850".

_MOST_THREADS = 8


def checksums(tree: Any) -> Checksums:
    """If an array lies on several hosts, all must call it. Each reads only its own blocks."""
    leaves = {path_name(path): _as_array(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:  # NumPy lets them run at once.
        sums = dict(zip(leaves, threads.map(_own_sum, leaves.values()), strict=True))
    if spread := [name for name, leaf in leaves.items() if not getattr(leaf, "is_fully_addressable", True)]:
        shares = zip(*hosts.from_each([sums[name] for name in spread]), strict=True)
        sums |= dict(zip(spread, map(sum, shares), strict=True))
    return {name: f"{leaf.dtype.name}{list(leaf.shape)} {sums[name] % 2**64:016x}" for name, leaf in leaves.items()}


def first_difference(found: Checksums, saved: Checksums) -> str | None:
    return min((name for name in found.keys() | saved.keys() if found.get(name) != saved.get(name)), default=None)


def dtype_of(checksum: str) -> np.dtype:
    return np.dtype(checksum.partition("[")[0])


def path_name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf) if is_key(leaf) else leaf
    return np.frombuffer(leaf.encode(errors="surrogatepass"), np.uint8) if isinstance(leaf, str) else np.asarray(leaf)


def _own_sum(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return _block_sum(array, [0] * array.ndim)
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    return sum(_block_sum(np.asarray(shard.data), [span.start or 0 for span in shard.index]) for shard in shards)


def _block_sum(block: np.ndarray, corner: Sequence[int]) -> int:
    """`corner` is the index that the block's first value has in the whole array."""
    if not block.size:
        return 0
    rows = np.ascontiguousarray(block).view(np.uint8)
    *outer, column = corner or [0]
    word, before = divmod(column * block.itemsize, 8)
    after = -(before + rows.shape[-1]) % 8
    if before or after:  # The rest of a word that two blocks share counts as zeros in each.
        rows = np.pad(rows, [(0, 0)] * len(outer) + [(before, after)])
    total = rows.view("<u8")
    for axis, start in reversed(list(enumerate([*outer, word]))):
        total = np.einsum("...i,i->...", total, _factors(axis, start, total.shape[-1]))
    return int(total)


@functools.lru_cache(maxsize=64)
def _factors(axis: int, start: int, count: int) -> np.ndarray:
    """SplitMix64's output for the states `axis * 2**48 + index`, made odd. Saved checksums depend on it."""
    mixed = np.arange(start, start + count, dtype=np.uint64) + np.uint64((axis * 2**48 + 0x9E3779B97F4A7C15) % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint64(factor)
    return (mixed ^ (mixed >> 31)) | 1
