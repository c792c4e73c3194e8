"""A parallel corpus: two files whose lines translate each other."""

import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path

from transformer_jax.data.text import read_lines
from transformer_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Iterating reads the pairs anew, so a corpus of any size takes no memory.

    Attributes:
        size: How many pairs there are.
        fingerprint: A hash of the text, which ignores the files' names, compression and line endings.
    """

    source: Path
    target: Path
    size: int
    fingerprint: str

    @classmethod
    def open(cls, source: Path, target: Path) -> "Corpus":
        """Reads both files once, so that a fault in either shows before any slow work starts."""
        (size, source_hash), (target_size, target_hash) = _count_and_hash(source), _count_and_hash(target)
        _check_aligned(source, size, target, target_size)
        return cls(source, target, size, hashlib.sha256(source_hash + target_hash).hexdigest())

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return zip(read_lines(self.source), read_lines(self.target), strict=True)


def read_aligned(source: Path, target: Path) -> tuple[list[str], list[str]]:
    """Both sides of a corpus that fits in memory. Each file is read once, so it may be a pipe."""
    sources, targets = list(read_lines(source)), list(read_lines(target))
    _check_aligned(source, len(sources), target, len(targets))
    return sources, targets


def _count_and_hash(path: Path) -> tuple[int, bytes]:
    count, digest = 0, hashlib.sha256()
    for line in read_lines(path):
        count += 1
        digest.update(line.encode() + b"\n")
    return count, digest.digest()


def _check_aligned(source: Path, source_size: int, target: Path, target_size: int) -> None:
    if source_size != target_size:
        raise InputError(
            f"{source} has {source_size} lines but {target} has {target_size}; "
            "line n of one must translate line n of the other"
        )
    if source_size == 0:
        raise InputError(f"{source} and {target} are empty")
