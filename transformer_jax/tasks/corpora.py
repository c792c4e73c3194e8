"""A run's text: read once, filtered and split."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from transformer_jax.config.schema import Data, Files
from transformer_jax.data.readers import release_1
from transformer_jax.data.readers.archives import format_of
from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.readers.tables import FORMATS, Table
from transformer_jax.data.readers.text import encode_lines, read_lines
from transformer_jax.data.selection import split_by_source, without_duplicates
from transformer_jax.data.synthetic import synthetic_pairs
from transformer_jax.errors import InputError
from transformer_jax.files import write_whole
from transformer_jax.progress import log

_SYNTHETIC_PAIRS = 8100
_FEWEST_TO_SPLIT = 200
_MOST_TO_VALIDATE = 1000
_stored_fingerprints: contextvars.ContextVar[dict | None] = contextvars.ContextVar("fingerprints", default=None)


@contextlib.contextmanager
def resuming(fingerprints: dict | None) -> Iterator[None]:
    """Tells `Corpora.open` which text a run had, past a task's constructor, which takes only the config."""
    token = _stored_fingerprints.set(fingerprints)
    try:
        yield
    finally:
        _stored_fingerprints.reset(token)


@dataclasses.dataclass(frozen=True)
class Corpora:
    """`duplicates` counts those that were dropped; `held_out` has the parts that were split off `train`."""

    train: list[Corpus]
    valid: Corpus | None
    held_out: dict[str, Corpus]
    duplicates: int

    @classmethod
    def open(cls, data: Data, decoder_only: bool = False) -> "Corpora":
        """With neither `data.train` nor `data.synthetic`, `train` is empty.

        A run that resumes keeps its text, even if only the readers of release 1 get that out of its files.
        """
        stored = _stored_fingerprints.get()
        try:
            corpora = cls._read(data, open_texts if decoder_only else open_pairs, decoder_only)
        except InputError as error:
            if old := stored and cls._of_release_1(data, stored, f"be refused: {error}"):
                return old
            raise
        if stored and corpora.fingerprints != stored:
            return cls._of_release_1(data, stored, "read them differently") or corpora
        return corpora

    @classmethod
    def _of_release_1(cls, data: Data, stored: dict, today: str) -> "Corpora | None":
        try:
            corpora = cls._read(data, _open_as_release_1, False)
        except release_1.FAULTS:
            return None
        if corpora.fingerprints != stored:
            return None
        log.warning("This run goes on reading its files as release 1 did. A new run would %s", today)
        return corpora

    @classmethod
    def _read(cls, data: Data, read_files: Callable[[Data, Files, str], Corpus], decoder_only: bool) -> "Corpora":
        keys = [f"data.train.{n}" if isinstance(data.train, list) else "data.train" for n in range(len(data.corpora))]
        train = [read_files(data, files, key) for files, key in zip(data.corpora, keys, strict=True)]
        if not train and data.synthetic:
            pairs = [(pair[0], pair[0]) if decoder_only else pair for pair in synthetic_pairs(_SYNTHETIC_PAIRS)]
            train = [Corpus.of("the synthetic pairs", lambda: pairs)]
        valid = read_files(data, data.valid, "data.valid") if data.valid else None
        read = sum(corpus.size for corpus in train)
        if data.drop_duplicates:
            train = [_without_duplicates(corpus) for corpus in train]
        total, valid_pairs = sum(corpus.size for corpus in train), data.split.valid
        if valid_pairs is None:
            valid_pairs = 0 if valid or total < _FEWEST_TO_SPLIT else min(total // 20, _MOST_TO_VALIDATE)
        train, parts = split_by_source(train, [data.split.test, valid_pairs])
        if emptied := [corpus.name for corpus in train if not corpus.size]:
            raise InputError(f"data.split leaves {emptied[0]} no pair to train on; lower data.split.valid or .test")
        held_out = {name: part for name, part in zip(("test", "valid"), parts, strict=True) if part}
        return cls(train, valid or held_out.get("valid"), held_out, read - total)

    @property
    def fingerprints(self) -> dict:
        return {"train": [corpus.fingerprint for corpus in self.train], "valid": self.valid and self.valid.fingerprint}

    def write_held_out(self, run: Path, endings: Sequence[str]) -> None:
        for name, corpus in self.held_out.items():
            files = [f"split/{name}.{ending}" for ending in endings]
            for file, lines in zip(files, zip(*corpus, strict=True), strict=False):
                write_whole(run / file, encode_lines(lines))
            log.info("Held out %d %s as %s", corpus.size, "pairs" if len(files) == 2 else "texts", " and ".join(files))


def open_pairs(data: Data, files: Files, key: str) -> Corpus:
    if files.source and files.target:
        return Corpus.open(data.path(files.source), data.path(files.target))
    table = _table(data, files, key)
    return Corpus.of(str(table.path), lambda: table)


def open_texts(data: Data, files: Files, key: str) -> Corpus:
    """Each line stands on both sides, so that it is filtered, held out and measured as a pair is."""
    if of_pairs := [name for name, value in files if value is not None and name not in ("path", "weight")]:
        raise InputError(f"{key}.{of_pairs[0]} is for pairs; a language model takes one file, as {key}=text.txt")
    path = data.path(files.path or "")
    if format_of(path) in FORMATS:
        raise InputError(f"{path} is a table, and a language model takes plain text, one text a line")
    return Corpus.of(str(path), lambda: ((line, line) for line in read_lines(path)))


def _open_as_release_1(data: Data, files: Files, key: str) -> Corpus:
    if files.source and files.target:
        paths = data.path(files.source), data.path(files.target)
        return Corpus.of(str(paths[0]), lambda: zip(*map(release_1.read_lines, paths), strict=True))  # type: ignore[arg-type]
    table = _table(data, files, key)
    return Corpus.of(str(table.path), lambda: release_1.read_table(table))


def _table(data: Data, files: Files, key: str) -> Table:
    path = data.path(files.path or "")
    return Table(path, files.columns, files.separator, files.header, files.quoted, key, files.sheet)


def _without_duplicates(corpus: Corpus) -> Corpus:
    unique = without_duplicates(corpus)
    log.info("%s: dropped %d duplicates", corpus.name, corpus.size - unique.size)
    return unique
