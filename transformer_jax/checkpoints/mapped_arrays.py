"""Arrays that lie in a file until they are used, so that loading holds no second copy of the weights."""

import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Place = Callable[[str, np.ndarray], Any]  # Takes a weight's path and its array in the file, and gives what is kept.

_BLOCK_BYTES = 2**22
_ALIGNMENT = 64  # On a CPU, JAX takes such memory over without a copy.


def on_the_host(path: str, array: np.ndarray, dtype: DTypeLike = np.float32) -> np.ndarray:
    """A copy in `dtype`."""
    memory = np.empty(np.dtype(dtype).itemsize * array.size + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    for block in _blocks(array):
        copy[block] = array[block]
        _release(array[block])
    return copy


def map_file(path: Path) -> mmap.mmap:
    """It stays open as long as an array uses it."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def load_all(arrays: Mapping[str, np.ndarray], place: Place = on_the_host) -> dict[str, Any]:
    return {path: place(path, array) for path, array in arrays.items()}


def are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    for block in _blocks(first):
        is_equal = np.array_equal(first[block], second[block])
        _release(first[block])
        _release(second[block])
        if not is_equal:
            return False
    return True


def _blocks(array: np.ndarray) -> Iterator[tuple]:
    """Indices of parts that each lie together in the file, even if the array is transposed."""
    if array.nbytes <= _BLOCK_BYTES:
        yield (...,)
        return
    axis = max(range(array.ndim), key=lambda axis: array.strides[axis] * (array.shape[axis] > 1))
    rows = math.ceil(array.shape[axis] * _BLOCK_BYTES / array.nbytes)
    for start in range(0, array.shape[axis], rows):
        yield (slice(None),) * axis + (slice(start, start + rows),)


def _release(array: np.ndarray) -> None:
    """Takes the pages that were read out of the process's memory. The array can still be used."""
    file: Any = array
    while isinstance(file, np.ndarray):
        file = file.base
    if isinstance(file, mmap.mmap) and array.size:
        origin = np.frombuffer(file, np.uint8).ctypes.data
        start, end = (address - origin for address in np.lib.array_utils.byte_bounds(array))
        start -= start % mmap.PAGESIZE
        file.madvise(mmap.MADV_DONTNEED, start, end - start)
