"""A parallel corpus: sentence pairs that can be read again and again."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from transformer_jax.data.readers.text import read_lines
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath

Pair = tuple[str, str]
Direction = tuple[str | None, str | None]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Iterating reads the pairs anew, so a corpus of any size takes no memory.

    Attributes:
        name: What messages call it.
        size: How many pairs there are.
        fingerprint: A hash of the text, which ignores the files' names, format, compression and line endings.
        first: The first pair as it was read, before any was dropped or held out.
        direction: The languages of its sources and of its targets, where the user has named them.
    """

    name: str
    read: Callable[[], Iterable[Pair]]
    size: int
    fingerprint: str
    first: Pair
    direction: Direction = (None, None)

    @classmethod
    def of(cls, name: str, read: Callable[[], Iterable[Pair]]) -> "Corpus":
        """Reads everything once, so that a fault shows before any slow work starts."""
        size, digest, first = 0, hashlib.sha256(), None
        for source, target in read():
            size, first = size + 1, first or (source, target)
            digest.update(f"{source}\n{target}\n".encode())
        if first is None:
            raise InputError(f"{name} is empty")
        return cls(name, read, size, digest.hexdigest(), first)

    @classmethod
    def open(cls, source: AnyPath, target: AnyPath) -> "Corpus":
        """Two files whose lines translate each other."""
        return cls.of(str(source), lambda: _aligned(source, target))

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.read())

    def select(self, kept: np.ndarray) -> "Corpus":
        """The pairs at which `kept` is true."""
        if kept.all():
            return self
        fingerprint = hashlib.sha256(self.fingerprint.encode() + kept.tobytes()).hexdigest()
        return dataclasses.replace(
            self, read=lambda: itertools.compress(self, kept), size=int(kept.sum()), fingerprint=fingerprint
        )

    def turned_round(self) -> "Corpus":
        """With its targets as the sources."""
        name, fingerprint = f"{self.name} (turned round)", hashlib.sha256(self.fingerprint.encode()).hexdigest()
        return Corpus(
            name, lambda: (pair[::-1] for pair in self), self.size, fingerprint, self.first[::-1], self.direction[::-1]
        )


def read_aligned(source: AnyPath, *targets: AnyPath) -> list[list[str]]:
    """The lines of files that fit in memory. Each is read once, so it may be a pipe."""
    sides = [list(read_lines(path)) for path in (source, *targets)]
    for target, lines in zip(targets, sides[1:], strict=True):
        _require_aligned(source, len(sides[0]), target, len(lines))
    return sides


def _aligned(source: AnyPath, target: AnyPath) -> Iterator[Pair]:
    source_size = target_size = 0
    for left, right in itertools.zip_longest(read_lines(source), read_lines(target)):
        source_size, target_size = source_size + (left is not None), target_size + (right is not None)
        if source_size == target_size:
            yield left, right
    _require_aligned(source, source_size, target, target_size)


def _require_aligned(source: AnyPath, source_size: int, target: AnyPath, target_size: int) -> None:
    if source_size != target_size:
        raise InputError(
            f"{source} has {source_size} lines but {target} has {target_size}; "
            "line n of one must translate line n of the other"
        )
    if source_size == 0:
        raise InputError(f"{source} and {target} are empty")
