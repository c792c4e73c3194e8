"""A corpus as token ids, in memory or in a memory-mapped cache."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from transformer_jax.data.batching.packing import round_up
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.readers.text import in_chunks
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.files import staged
from transformer_jax.progress import log

DEFAULT_MAX_LENGTH = 256
MAX_DROPPED = 0.02  # The fraction of a corpus that default settings may leave out.
_CACHE_VERSION = 1
_CHECKSUMS = "checksums.json"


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

    def in_windows(self, length: int) -> "Sentences":
        """A longer sentence becomes several, which together have each of its tokens once."""
        counts = -(-self.lengths // length)
        skipped = length * (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))
        left = np.repeat(self.lengths, counts) - skipped
        return Sentences(self.ids, np.repeat(self.starts, counts) + skipped, np.minimum(left, length).astype(np.int32))


@dataclasses.dataclass(frozen=True)
class EncodedCorpus:
    """A language model's texts are both source and target, so that they are packed as pairs are."""

    source: Sentences
    target: Sentences

    @classmethod
    def from_text(
        cls, pairs: Iterable[tuple[str, str]], tokenizer: Tokenizer, decoder_only: bool = False
    ) -> "EncodedCorpus":
        pairs = list(pairs)
        if decoder_only:
            texts = Sentences.from_lists(tokenizer.encode_documents(text for _, text in pairs))
            return cls(texts, texts)
        sources = tokenizer.encode_all(source for source, _ in pairs)
        targets = tokenizer.encode_all((target for _, target in pairs), target=True)
        return cls(Sentences.from_lists(sources), Sentences.from_lists(targets))

    def __len__(self) -> int:
        return len(self.source.lengths)

    @property
    def lengths(self) -> np.ndarray:
        """The length of each pair's longer side."""
        return np.maximum(self.source.lengths, self.target.lengths)

    def length_limit(self) -> int:
        """The default `max_length`. It leaves out only outliers, which would make every batch large."""
        usual, longest = np.quantile(self.lengths, [0.99, 1], method="higher") if len(self) else (1, 1)
        return round_up(max(1, min(2 * usual, longest)), DEFAULT_MAX_LENGTH)

    def trainable(
        self,
        max_length: int,
        tokenizer: Tokenizer | None,
        max_ratio: float | None = None,
        lossy: Collection[int] = (),
    ) -> "Trainable":
        """A side is empty if it has only the tokenizer's special tokens. `lossy` are the indices of pairs to drop."""
        source = self.source.lengths - (len(tokenizer.encode("")) if tokenizer else 0)
        target = self.target.lengths - (len(tokenizer.encode_target("")) if tokenizer else 0)
        too_long = f"of more than {max_length} tokens"
        reasons = self._lossy(lossy) | {"with an empty side": np.minimum(source, target) <= 0}
        reasons[too_long] = self.lengths > max_length
        if max_ratio:
            uneven = np.maximum(source, target) > max_ratio * np.minimum(source, target)
            reasons[f"with a length ratio above {max_ratio:g}"] = uneven
        kept, dropped = self._without(reasons)
        return Trainable(kept, dropped, too_long=dropped[too_long])

    def in_windows(self, max_length: int, shortest: int = 2, lossy: Collection[int] = ()) -> "Trainable":
        """A language model's texts that have `shortest` tokens or more, with the long ones split."""
        kept, dropped = self._without(self._lossy(lossy) | {"blank": self.target.lengths < shortest})
        windows = kept.target.in_windows(max_length)
        return Trainable(EncodedCorpus(windows, windows), dropped, f"texts of up to {max_length} tokens")

    def _lossy(self, indices: Collection[int]) -> dict[str, np.ndarray]:
        return {"with text that the tokenizer loses": np.isin(np.arange(len(self)), list(indices))} if indices else {}

    def _without(self, reasons: dict[str, np.ndarray]) -> tuple["EncodedCorpus", dict[str, int]]:
        kept, dropped = np.ones(len(self), bool), {}
        for reason, applies in reasons.items():
            dropped[reason], kept = int((kept & applies).sum()), kept & ~applies
        return EncodedCorpus(self.source.select(kept), self.target.select(kept)), dropped

    def truncate(self, max_length: int) -> "EncodedCorpus":
        """Every pair, with no side longer than `max_length`."""
        sides = (self.source, self.target)
        return EncodedCorpus(*(dataclasses.replace(s, lengths=np.minimum(s.lengths, max_length)) for s in sides))


class Trainable(NamedTuple):
    """The pairs to train on, and how many were dropped for each reason. A pair counts under its first reason."""

    kept: EncodedCorpus
    dropped: dict[str, int]
    unit: str = "pairs"
    too_long: int = 0

    def __str__(self) -> str:
        reasons = " and ".join(f"{count} {reason}" for reason, count in self.dropped.items())
        return f"kept {len(self.kept)} {self.unit}; dropped {reasons}"


def encode_cached(
    corpus: Corpus,
    tokenizer: Tokenizer,
    cache_dir: Path,
    on_progress: Callable[[int], None] = lambda done: None,
    decoder_only: bool = False,
) -> EncodedCorpus:
    """Tokenizes `corpus` unless the cache holds this text under this tokenizer, undamaged, and maps it into memory."""
    arrays = _cached_arrays(corpus, tokenizer, cache_dir, on_progress, decoder_only)
    sides = [Sentences.end_to_end(side["ids"], side["lengths"]) for side in arrays]
    return EncodedCorpus(sides[0], sides[-1])


def encode_as_one_array(
    texts: Corpus, tokenizer: Tokenizer, cache_dir: Path, on_progress: Callable[[int], None]
) -> np.ndarray:
    """Like `encode_cached`, for single texts: all their ids in order, with the end token after each text."""
    return _cached_arrays(texts, tokenizer, cache_dir, on_progress, decoder_only=True)[0]["ids"]


def _cached_arrays(
    corpus: Corpus, tokenizer: Tokenizer, cache_dir: Path, on_progress: Callable[[int], None], decoder_only: bool
) -> list[dict[str, np.ndarray]]:
    """The memory-mapped "ids" and "lengths" of each side."""
    is_wide = max(tokenizer.vocab_size, tokenizer.source_side.vocab_size) > 2**16
    key = f"{_CACHE_VERSION} {corpus.fingerprint} {tokenizer.fingerprint}" + " decoder-only" * decoder_only
    sides = ("target",) if decoder_only else ("source", "target")
    folder = cache_dir / hashlib.sha256((key + " wide" * is_wide).encode()).hexdigest()[:32]
    dtypes = {"ids": np.dtype("<i4" if is_wide else "<u2"), "lengths": np.dtype("<i4")}
    names = [f"{side}.{part}" for side in sides for part in dtypes]
    if not _is_intact(folder, names):
        cache_dir.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not _is_intact(folder, names):  # Another process may have built it while this one waited.
                if folder.exists():
                    log.warning("the token cache %s is damaged or has no checksums, so it is rebuilt", folder)
                with staged(folder) as draft:
                    encode = functools.partial(EncodedCorpus.from_text, tokenizer=tokenizer, decoder_only=decoder_only)
                    _write(corpus, encode, draft, sides, dtypes, on_progress)
                    (draft / _CHECKSUMS).write_text(json.dumps({name: _crc32(draft / name) for name in names}))

    def mapped(side: str, part: str) -> np.ndarray:
        return np.asarray(np.memmap(folder / f"{side}.{part}", dtypes[part], mode="r"))

    return [{part: mapped(side, part) for part in dtypes} for side in sides]


def _is_intact(folder: Path, names: Sequence[str]) -> bool:
    try:
        return json.loads((folder / _CHECKSUMS).read_bytes()) == {name: _crc32(folder / name) for name in names}
    except (FileNotFoundError, ValueError):
        return False


def _crc32(path: Path) -> int:
    with path.open("rb") as file:
        return functools.reduce(lambda crc, block: zlib.crc32(block, crc), iter(lambda: file.read(2**20), b""), 0)


def _write(
    corpus: Corpus,
    encode: Callable,
    folder: Path,
    sides: Sequence[str],
    dtypes: dict,
    on_progress: Callable[[int], None],
) -> None:
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        files = {
            (side, part): stack.enter_context((folder / f"{side}.{part}").open("wb"))
            for side in sides
            for part in dtypes
        }
        done = 0
        for chunk in in_chunks(corpus, lambda pair: len(pair[0]) + len(pair[1])):
            encoded = encode(chunk)
            for (side, part), file in files.items():
                file.write(getattr(getattr(encoded, side), part).astype(dtypes[part]).tobytes())
            done += len(chunk)
            on_progress(done)
