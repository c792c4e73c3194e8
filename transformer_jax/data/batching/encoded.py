"""A corpus as token ids, in memory or in a memory-mapped cache."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.files import staged

_CACHE_VERSION = 1
_PAIRS_A_CHUNK = 20_000


@dataclasses.dataclass(frozen=True)
class Sentences:
    """Sentence `i` is `ids[starts[i] : starts[i] + lengths[i]]`, end token included."""

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def end_to_end(cls, ids: np.ndarray, lengths: np.ndarray) -> "Sentences":
        return cls(ids, np.cumsum(lengths, dtype=np.int64) - lengths, lengths)

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> "Sentences":
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return cls.end_to_end(ids, np.fromiter(map(len, rows), np.int32))

    def select(self, which: np.ndarray) -> "Sentences":
        return Sentences(self.ids, self.starts[which], self.lengths[which])


@dataclasses.dataclass(frozen=True)
class EncodedCorpus:
    source: Sentences
    target: Sentences

    @classmethod
    def from_text(cls, pairs: Iterable[tuple[str, str]], tokenizer: BaseTokenizer) -> "EncodedCorpus":
        pairs = list(pairs)
        sources = tokenizer.encode_all(source for source, _ in pairs)
        targets = tokenizer.encode_all((target for _, target in pairs), target=True)
        return cls(Sentences.from_lists(sources), Sentences.from_lists(targets))

    def __len__(self) -> int:
        return len(self.source.lengths)

    def trainable(self, max_length: int, tokenizer: BaseTokenizer, max_ratio: float | None = None) -> "Trainable":
        source = self.source.lengths - len(tokenizer.encode(""))
        target = self.target.lengths - len(tokenizer.encode_target(""))
        faults = {
            "with an empty side": np.minimum(source, target) <= 0,
            f"of more than {max_length} tokens": np.maximum(self.source.lengths, self.target.lengths) > max_length,
        }
        if max_ratio:
            uneven = np.maximum(source, target) > max_ratio * np.minimum(source, target)
            faults[f"with a length ratio above {max_ratio:g}"] = uneven
        kept, dropped = np.ones(len(self), bool), {}
        for reason, faulty in faults.items():
            dropped[reason], kept = int((kept & faulty).sum()), kept & ~faulty
        return Trainable(EncodedCorpus(self.source.select(kept), self.target.select(kept)), dropped)

    def cut(self, max_length: int) -> "EncodedCorpus":
        """Every pair, with no side longer than `max_length`."""
        sides = (self.source, self.target)
        return EncodedCorpus(*(dataclasses.replace(s, lengths=np.minimum(s.lengths, max_length)) for s in sides))


class Trainable(NamedTuple):
    """The pairs fit to train on, and for each reason to drop a pair, how many it was the first reason of."""

    kept: EncodedCorpus
    dropped: dict[str, int]

    def __str__(self) -> str:
        reasons = " and ".join(f"{count} {reason}" for reason, count in self.dropped.items())
        return f"kept {len(self.kept)} pairs; dropped {reasons}"


def encode_cached(
    corpus: Corpus, tokenizer: BaseTokenizer, cache_dir: Path, on_progress: Callable[[int], None] = lambda done: None
) -> EncodedCorpus:
    """Tokenizes `corpus` unless the cache holds this text under this tokenizer, and maps it into memory."""
    key = f"{_CACHE_VERSION} {corpus.fingerprint} {tokenizer.fingerprint}"
    folder = cache_dir / hashlib.sha256(key.encode()).hexdigest()[:32]
    dtypes = {"ids": np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<i4"), "lengths": np.dtype("<i4")}
    if not folder.exists():
        cache_dir.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():  # Another process may have built it while this one waited.
                with staged(folder) as draft:
                    _write(corpus, tokenizer, draft, dtypes, on_progress)

    def mapped(side: str, part: str) -> np.ndarray:
        return np.asarray(np.memmap(folder / f"{side}.{part}", dtypes[part], mode="r"))

    sides = ("source", "target")
    return EncodedCorpus(*(Sentences.end_to_end(mapped(side, "ids"), mapped(side, "lengths")) for side in sides))


def _write(
    corpus: Corpus, tokenizer: BaseTokenizer, folder: Path, dtypes: dict, on_progress: Callable[[int], None]
) -> None:
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        files = {
            (side, part): stack.enter_context((folder / f"{side}.{part}").open("wb"))
            for side in ("source", "target")
            for part in dtypes
        }
        pairs, done = iter(corpus), 0
        while chunk := list(itertools.islice(pairs, _PAIRS_A_CHUNK)):
            encoded = EncodedCorpus.from_text(chunk, tokenizer)
            for (side, part), file in files.items():
                file.write(getattr(getattr(encoded, side), part).astype(dtypes[part]).tobytes())
            done += len(chunk)
            on_progress(done)
