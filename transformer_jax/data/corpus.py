"""A parallel corpus, and ways to select from it: dropping duplicates, holding out pairs, and sampling."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from transformer_jax.data.readers.text import Pair, read_line_pairs
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import normalize
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath

Direction = tuple[str | None, str | None]

_MAX_SAMPLED_CHARACTERS = 64_000_000


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Sentence pairs that are read again on each iteration, so a corpus of any size takes no memory.

    Attributes:
        name: Its name in messages.
        size: The number of pairs.
        fingerprint: A hash of the text. File names, formats, compression and line endings do not affect it.
        first: The first pair in the files, even if that pair was later dropped or held out.
        mean_characters: The mean length of a pair in the files.
        direction: The source and target languages, if the user has named them.
    """

    name: str
    read: Callable[[], Iterable[Pair]]
    size: int
    fingerprint: str
    first: Pair
    mean_characters: float
    direction: Direction = (None, None)

    @classmethod
    def of(cls, name: str, read: Callable[[], Iterable[Pair]]) -> "Corpus":
        """Reads all pairs once, so that a bad file is reported before any slow work starts."""
        size, characters, digest, first = 0, 0, hashlib.sha256(), None
        for source, target in read():
            size, characters, first = size + 1, characters + len(source) + len(target), first or (source, target)
            digest.update(f"{source}\n{target}\n".encode())
        if first is None:
            raise InputError(f"{name} is empty")
        return cls(name, read, size, digest.hexdigest(), first, characters / size)

    @classmethod
    def open(cls, source: AnyPath, target: AnyPath) -> "Corpus":
        """Opens two files in which line n of one translates line n of the other."""
        return cls.of(str(source), lambda: read_line_pairs(source, target))

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.read())

    def select(self, mask: np.ndarray) -> "Corpus":
        """The pairs at which the boolean `mask` is true."""
        if mask.all():
            return self
        fingerprint = hashlib.sha256(self.fingerprint.encode() + mask.tobytes()).hexdigest()
        return dataclasses.replace(
            self, read=lambda: itertools.compress(self, mask), size=int(mask.sum()), fingerprint=fingerprint
        )

    def reverse(self) -> "Corpus":
        """The same pairs, with sources and targets swapped."""
        return dataclasses.replace(
            self,
            name=f"{self.name} (reversed)",
            read=lambda: (pair[::-1] for pair in self),
            fingerprint=hashlib.sha256(self.fingerprint.encode()).hexdigest(),
            first=self.first[::-1],
            direction=self.direction[::-1],
        )


def without_duplicates(corpus: Corpus) -> Corpus:
    """Keeps the first of all pairs that are equal after normalization."""
    hashes = _hashes(f"{normalize(source)}\n{normalize(target)}" for source, target in corpus)
    return corpus.select(np.isin(np.arange(corpus.size), np.unique(hashes, return_index=True)[1]))


def split_by_source(corpora: Sequence[Corpus], sizes: Sequence[int]) -> list[list[Corpus]]:
    """Holds out one split of about `size` pairs for each of `sizes`, and returns these splits and then the remainder.

    Each result has one `Corpus` for each of `corpora`. All pairs with the same source, in any letter case, go to the
    same split. The sources with the lowest hashes are held out, so neither a seed nor the order of the pairs matters.
    """
    if not (corpora and any(sizes)):
        return [*([] for _ in sizes), list(corpora)]
    hashes = [_hashes(normalize(source).casefold() for source, _ in corpus) for corpus in corpora]
    ordered = np.sort(np.concatenate(hashes))
    # A source belongs to the split in which its first pair falls.
    split_ids = [np.searchsorted(np.cumsum(sizes), np.searchsorted(ordered, keys), side="right") for keys in hashes]
    return [
        [corpus.select(ids == split) for corpus, ids in zip(corpora, split_ids, strict=True)]
        for split in range(len(sizes) + 1)
    ]


def even_sample(corpora: Sequence[Corpus], size: int = 30_000) -> list[Pair]:
    """Up to `size` evenly spaced pairs; fewer if they are so long that they would take much memory."""
    characters = sum(corpus.size * corpus.mean_characters for corpus in corpora)
    stride = math.ceil(max(sum(corpus.size for corpus in corpora) / size, characters / _MAX_SAMPLED_CHARACTERS))
    return list(itertools.islice(itertools.chain(*corpora), 0, None, stride))


def _hashes(texts: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.fromiter(map(int.from_bytes, digests), np.uint64)
