"""Safetensors and JSON files, with errors that name the file."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from transformer_jax.checkpoints.checksums import checksums, first_difference
from transformer_jax.checkpoints.mapped_arrays import map_file
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_file, read_bytes

MAX_JSON_BYTES = 16_000_000
MEND = "copy it again, or make it anew (`train RUN` rebuilds a run's model)"
CHECKSUMS = "transformer_jax.checksums"  # In the file's own header, so that the two are replaced together.
_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16, "I64": "<i8", "I32": "<i4", "I16": "<i2",
    "I8": "i1", "U8": "u1", "BOOL": "?",
}  # fmt: skip


def read_tensors(path: AnyPath) -> dict[str, np.ndarray]:
    return read_tensors_and_metadata(path)[0]


def read_tensors_and_metadata(path: AnyPath) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors stay in the file; see `mapped_arrays`. Compares the checksums, if the file has ours."""
    # The library checks the header against the file, but it could only copy the tensors.
    with _reading(path), local_file(path) as file, safetensors.safe_open(file, "numpy"):
        content = map_file(file)
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:start])
        metadata = header.pop("__metadata__", None) or {}
        others = sorted({entry["dtype"] for entry in header.values()} - _DTYPES.keys())
        tensors = {
            name: np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], content, start + entry["data_offsets"][0])
            for name, entry in header.items()
            if not others
        }
        saved = dict(json.loads(metadata[CHECKSUMS])) if CHECKSUMS in metadata else None
    if others:
        raise InputError(f"cannot read {path}: its tensors of type {others[0]} are not supported")
    if saved is not None and (name := first_difference(checksums(tensors), saved)):
        raise InputError(f"{path} is damaged: tensor {name} differs from what was saved; {MEND}")
    return tensors, metadata


def read_metadata(path: AnyPath) -> dict[str, str]:
    """Reads the header alone, so a remote file is not downloaded."""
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
    # Safetensors writes an array's memory as it lies, so a transposed view would come back scrambled.
    contiguous = {name: np.asarray(tensor, np.float32, order="C") for name, tensor in tensors.items()}
    metadata = (metadata or {}) | {CHECKSUMS: json.dumps(checksums(contiguous))}
    # Its own writer makes files that only their owner can read, and hides a full disk in its own error.
    path.write_bytes(safetensors.numpy.save(contiguous, metadata))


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
