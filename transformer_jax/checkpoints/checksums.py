"""Detecting damaged files: checksums of arrays, and which read errors mean damage.

A checksum does not depend on how the array is sharded. Each row of the array is read as 64-bit words, and the checksum
is the sum, modulo 2**64, of every word times an odd factor for each of its coordinates. The checksums of the shards
therefore add up to that of the whole array, and one changed word always shows. This detects accidents, not forgery.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import safetensors

from transformer_jax.runtime import hosts

Checksums = dict[str, str]  # From an array's path to a text such as "float32[512, 2048] 09f3a1c47be2d850".

_MAX_THREADS = 8
_BAD_CONTENT_ERRORS = (FileNotFoundError, ValueError, LookupError, TypeError, safetensors.SafetensorError)
# TensorStore raises a ValueError for every failure, with the status in its text. OS error 2 is "no such file".
_SYSTEM_FAILURE = re.compile(
    r"\b(ABORTED|CANCELLED|DEADLINE_EXCEEDED|INTERNAL|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED|UNAVAILABLE"
    r"|UNIMPLEMENTED|CURL error|OS error (?!2\b))|HTTP response code: (?!404|416)|^[45]\d\d\b"
)


def checksums(tree: Any, release: Callable[[Any], None] = lambda leaf: None) -> Checksums:
    """The checksum of every leaf. If an array spans several hosts, all must call this, and each reads its shards.

    `release` is called with each leaf after the leaf has been read.
    """

    def local_sum(leaf: jax.Array | np.ndarray) -> int:
        total = _local_sum(leaf)
        release(leaf)
        return total

    leaves = {path_name(path): _as_array(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:  # NumPy releases the GIL.
        sums = dict(zip(leaves, threads.map(local_sum, leaves.values()), strict=True))
    if multi_host := [name for name, leaf in leaves.items() if not getattr(leaf, "is_fully_addressable", True)]:
        partial_sums = zip(*hosts.all_gather([sums[name] for name in multi_host]), strict=True)
        sums |= dict(zip(multi_host, map(sum, partial_sums), strict=True))
    return {name: f"{leaf.dtype.name}{list(leaf.shape)} {sums[name] % 2**64:016x}" for name, leaf in leaves.items()}


def first_difference(actual: Checksums, saved: Checksums) -> str | None:
    """The path of the first array whose checksums differ, or None if all agree."""
    return min((name for name in actual.keys() | saved.keys() if actual.get(name) != saved.get(name)), default=None)


def dtype_of(checksum: str) -> np.dtype:
    return np.dtype(checksum.partition("[")[0])


def path_name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_prng_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_array(leaf: Any) -> jax.Array | np.ndarray:
    if isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf) if is_prng_key(leaf) else leaf
    return np.frombuffer(leaf.encode(errors="surrogatepass"), np.uint8) if isinstance(leaf, str) else np.asarray(leaf)


def _local_sum(array: jax.Array | np.ndarray) -> int:
    if isinstance(array, np.ndarray):
        return _shard_sum(array, [0] * array.ndim)
    shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    return sum(_shard_sum(np.asarray(shard.data), [span.start or 0 for span in shard.index]) for shard in shards)


def _shard_sum(shard: np.ndarray, offset: Sequence[int]) -> int:
    """`offset` is the index of the shard's first value in the whole array."""
    if not shard.size:
        return 0
    rows = np.ascontiguousarray(shard).view(np.uint8)
    *outer, column = offset or [0]
    word, before = divmod(column * shard.itemsize, 8)
    after = -(before + rows.shape[-1]) % 8
    if before or after:  # If two shards share a word, each pads its part with zeros.
        rows = np.pad(rows, [(0, 0)] * len(outer) + [(before, after)])
    total = rows.view("<u8")
    for axis, start in reversed(list(enumerate([*outer, word]))):
        total = np.einsum("...i,i->...", total, _factors(axis, start, total.shape[-1]))
    return int(total)


@functools.lru_cache(maxsize=64)
def _factors(axis: int, start: int, count: int) -> np.ndarray:
    """SplitMix64's output for the states `axis * 2**48 + index`, made odd. Changing this breaks saved checksums."""
    mixed = np.arange(start, start + count, dtype=np.uint64) + np.uint64((axis * 2**48 + 0x9E3779B97F4A7C15) % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint64(factor)
    return (mixed ^ (mixed >> 31)) | 1


def is_damage(error: BaseException) -> bool:
    """Whether `error` means that a file is missing or has the wrong content, rather than that reading it failed.

    Only damaged files may be renamed or rebuilt. Other OS errors and unknown exception types do not count as damage.
    """
    *wrappers, cause = _causes(error)
    errors = [cause, *(wrapper for wrapper in wrappers if type(wrapper) is not Exception)]
    return all(isinstance(each, _BAD_CONTENT_ERRORS) and not _SYSTEM_FAILURE.search(str(each)) for each in errors)


def describe_error(error: BaseException) -> str:
    """The root cause of `error`, in one short line."""
    cause = _causes(error)[-1]
    return str(cause).partition("\n")[0].partition(" [")[0][:300] or type(cause).__name__


def _causes(error: BaseException) -> list[BaseException]:
    """`error` and its chain of causes, which Orbax makes up to three long. The chain ends at our caller's exception."""
    if isinstance(error, BaseExceptionGroup):
        return _causes(error.exceptions[0])
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return [error, *(_causes(cause) if cause and cause is not sys.exception() else ())]
