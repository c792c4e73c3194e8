"""Safetensors and JSON files, with errors that name the file.

Tensors are read as memory-mapped views, and are copied out in small blocks whose pages are then released. Loading a
model therefore never holds a second copy of its weights, even while they are transposed, cast or sharded.
"""

import contextlib
import json
import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import DTypeLike

from transformer_jax.checkpoints.checksums import checksums, first_difference
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_file, read_bytes

# Takes a weight's path and its memory-mapped array, and returns a copy on the host or on the devices.
PlaceWeight = Callable[[str, np.ndarray], Any]

MAX_JSON_BYTES = 16_000_000
HOW_TO_REPAIR = "copy it again, or save it again (`train RUN` rebuilds a run's model)"
CHECKSUMS = "transformer_jax.checksums"  # A key in the file's header, so that data and checksums are replaced together.
_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16, "I64": "<i8", "I32": "<i4", "I16": "<i2",
    "I8": "i1", "U8": "u1", "BOOL": "?",
}  # fmt: skip
_BLOCK_BYTES = 2**22
_ALIGNMENT = 64  # On a CPU, JAX adopts memory with this alignment without copying it.


def read_json(path: AnyPath) -> dict:
    text = read_bytes(path, MAX_JSON_BYTES)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def write_json(path: Path, content: dict) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_tensors_and_metadata(
    path: AnyPath, is_needed: Callable[[str], bool] | None = None
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Memory-maps all tensors. If the file has our checksums, it verifies those that are needed, by default all."""
    # `safe_open` validates the header against the file, but it returns only copies of tensors, and no offsets.
    with _reading(path), local_file(path) as file, safetensors.safe_open(file, "numpy"):
        content = map_file(file)
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:start])
        metadata = header.pop("__metadata__", None) or {}
        saved = dict(json.loads(metadata[CHECKSUMS])) if CHECKSUMS in metadata else None
    if unsupported := {entry["dtype"] for entry in header.values()} - _DTYPES.keys():
        raise InputError(f"cannot read {path}: its tensors of type {min(unsupported)} are not supported")
    with _reading(path):
        tensors = {
            name: np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], content, start + entry["data_offsets"][0])
            for name, entry in header.items()
        }
    if saved is not None:
        needed = {name: tensors[name] for name in filter(is_needed, tensors)}
        expected = {name: saved[name] for name in filter(is_needed, saved)}
        if name := first_difference(checksums(needed, _release_pages), expected):
            raise InputError(f"{path} is damaged: tensor {name} differs from what was saved; {HOW_TO_REPAIR}")
    return tensors, metadata


def read_metadata(path: AnyPath) -> dict[str, str]:
    """Reads only the header, so a remote file is not downloaded and a truncated one still works."""
    with _reading(path), path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return dict(dict(json.loads(file.read(min(size, MAX_JSON_BYTES)))).get("__metadata__") or {})


@contextlib.contextmanager
def _reading(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}, which is missing, cut off or damaged: {error}") from error


def write_tensors(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    """Writes float32 tensors with their checksums."""
    # Safetensors ignores strides, so a transposed view would come back scrambled.
    contiguous = {name: np.asarray(tensor, np.float32, order="C") for name, tensor in tensors.items()}
    metadata = (metadata or {}) | {CHECKSUMS: json.dumps(checksums(contiguous))}
    # `save_file` would create a file that only its owner can read, and would not raise an OSError for a full disk.
    path.write_bytes(safetensors.numpy.save(contiguous, metadata))


# Memory-mapped arrays.


def map_file(path: Path) -> mmap.mmap:
    """The mapping stays open for as long as an array uses it."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def copy_to_host(path: str, array: np.ndarray, dtype: DTypeLike = np.float32) -> np.ndarray:
    """The default `PlaceWeight`: a NumPy copy in `dtype`."""
    buffer = np.empty(np.dtype(dtype).itemsize * array.size + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, dtype, buffer, -buffer.ctypes.data % _ALIGNMENT)
    for block in _blocks(array):
        copy[block] = array[block]
        _release_pages(array[block])
    return copy


def leave_mapped(path: str, array: np.ndarray) -> np.ndarray:
    """The `PlaceWeight` that reads nothing yet."""
    return array


def load_all(arrays: Mapping[str, np.ndarray], place: PlaceWeight = copy_to_host) -> dict[str, Any]:
    return {path: place(path, array) for path, array in arrays.items()}


def arrays_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """`np.array_equal`, without keeping memory-mapped arrays in memory."""
    if first.shape != second.shape:
        return False
    for block in _blocks(first):
        is_equal = np.array_equal(first[block], second[block])
        _release_pages(first[block])
        _release_pages(second[block])
        if not is_equal:
            return False
    return True


def _blocks(array: np.ndarray) -> Iterator[tuple]:
    """Indices that cut `array` into blocks. Each block is contiguous in the file, even if the array is transposed."""
    if array.nbytes <= _BLOCK_BYTES:
        yield (...,)
        return
    axis = max(range(array.ndim), key=lambda axis: array.strides[axis] * (array.shape[axis] > 1))
    rows = math.ceil(array.shape[axis] * _BLOCK_BYTES / array.nbytes)
    for start in range(0, array.shape[axis], rows):
        yield (slice(None),) * axis + (slice(start, start + rows),)


def _release_pages(array: np.ndarray) -> None:
    """Drops a memory-mapped array's pages from the process's memory. The array remains readable."""
    file: Any = array
    while isinstance(file, np.ndarray):
        file = file.base
    if isinstance(file, mmap.mmap) and array.size:
        origin = np.frombuffer(file, np.uint8).ctypes.data
        start, end = (address - origin for address in np.lib.array_utils.byte_bounds(array))
        start -= start % mmap.PAGESIZE
        file.madvise(mmap.MADV_DONTNEED, start, end - start)
