"""Safetensors and JSON files, with errors that name the file."""

import hashlib
import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (It teaches NumPy bfloat16.)
import numpy as np
import safetensors
import safetensors.numpy

from transformer_jax.errors import InputError
from transformer_jax.files import read_bytes

MAX_JSON_BYTES = 16_000_000


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}, which is missing, cut off or damaged: {error}") from error


def read_metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata() or {}


def checksum(tensors: dict[str, np.ndarray]) -> str:
    """The SHA-256 of the values as float32, in the order of the tensors' names."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(np.ascontiguousarray(tensors[name], "<f4").data)
    return digest.hexdigest()


def write_tensors(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    # Safetensors writes an array's memory as it lies, so a transposed view would come back scrambled.
    contiguous = {name: np.asarray(tensor, np.float32, order="C") for name, tensor in tensors.items()}
    # Its own writer makes files that only their owner can read, and hides a full disk in its own error.
    path.write_bytes(safetensors.numpy.save(contiguous, metadata))


def read_json(path: Path) -> dict:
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
