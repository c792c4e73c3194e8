"""A run's text: read once, filtered and split."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from transformer_jax.config.schema import Data, Files, ValidationFiles
from transformer_jax.data.corpus import Corpus, split_by_source, without_duplicates
from transformer_jax.data.readers.compression import format_of
from transformer_jax.data.readers.tables import FORMATS, Table
from transformer_jax.data.readers.text import read_lines
from transformer_jax.data.synthetic import synthetic_pairs
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, is_stream
from transformer_jax.progress import log

_PLAIN_TEXT_KEYS = ("path", "weight", "name")
_SYNTHETIC_PAIRS = 8100
_MIN_PAIRS_TO_SPLIT = 200
_MAX_VALIDATION_PAIRS = 1000


@dataclasses.dataclass(frozen=True)
class Corpora:
    """
    Attributes:
        train: Each training corpus. A corpus that is used both ways is followed by its reverse.
        valid: The validation sets, by name.
        held_out: The parts that were split off `train`, by the name of their files.
        duplicates: How many duplicate pairs were dropped.
    """

    train: list[Corpus]
    valid: dict[str, Corpus]
    held_out: dict[str, Corpus]
    duplicates: int

    @classmethod
    def open(cls, data: Data, single_texts: bool = False) -> "Corpora":
        """With neither `data.train` nor `data.synthetic`, `train` is empty."""
        read_files = open_texts if single_texts else open_pairs

        def read(key: str, corpora: Sequence[Files]) -> Iterator[Corpus]:
            for number, files in enumerate(corpora):
                full_key = f"data.{key}.{number}" if isinstance(getattr(data, key), list) else f"data.{key}"
                yield dataclasses.replace(
                    read_files(data, files, full_key), direction=(files.source_lang, files.target_lang)
                )

        train = list(read("train", data.corpora))
        if not train and data.synthetic:
            pairs = [(pair[0], pair[0]) if single_texts else pair for pair in synthetic_pairs(_SYNTHETIC_PAIRS)]
            train = [Corpus.of("the synthetic pairs", lambda: pairs)]
        valid = _by_name(list(read("valid", data.validation_sets)), data.validation_sets)
        pairs_read = sum(corpus.size for corpus in train)
        if data.drop_duplicates:
            train = [_without_duplicates(corpus) for corpus in train]
        total, valid_pairs = sum(corpus.size for corpus in train), data.split.valid
        if valid_pairs is None:
            valid_pairs = 0 if valid or total < _MIN_PAIRS_TO_SPLIT else min(total // 20, _MAX_VALIDATION_PAIRS)
        *parts, train = split_by_source(train, [data.split.test, valid_pairs])
        if emptied := [corpus.name for corpus in train if not corpus.size]:
            raise InputError(f"data.split leaves {emptied[0]} no pair to train on; lower data.split.valid or .test")
        test, split_off = (_by_direction(_each_way(part, data.corpora)) for part in parts)
        held_out = {
            f"{kind}.{name}" if len(part) > 1 else kind: corpus
            for kind, part in (("test", test), ("valid", split_off))
            for name, corpus in part.items()
        }
        return cls(_each_way(train, data.corpora), valid or split_off, held_out, pairs_read - total)

    @property
    def fingerprints(self) -> dict:
        train, valid = ([corpus.fingerprint for corpus in corpora] for corpora in (self.train, self.valid.values()))
        return {"train": train, "valid": valid[0] if len(valid) == 1 else valid or None}

    @property
    def not_trained_on(self) -> list[Corpus]:
        return [*self.valid.values(), *self.held_out.values()]


def sampling_weights(data: Data, sizes: Sequence[int]) -> list[float] | None:
    """A weight for each corpus of `Corpora.train`, given their sizes; None if the config asks for no weights.

    A corpus that is used both ways shares its weight between the two directions.
    """
    if temperature := data.sampling_temperature:
        return [(size / max(sizes)) ** (1 / temperature) for size in sizes]
    if not any(files.weight for files in data.corpora):
        return None
    ways = [(files.weight or 1.0, 1 + files.both_ways) for files in data.corpora]
    return [weight / count for weight, count in ways for _ in range(count)]


def open_pairs(data: Data, files: Files, key: str) -> Corpus:
    if files.source and files.target:
        return Corpus.open(_file(data, files.source), _file(data, files.target))
    table = _table(data, files, key)
    if files.source_lang and files.target_lang not in (None, files.source_lang) and not files.columns:
        by_language = dataclasses.replace(table, columns=(files.source_lang, files.target_lang or ""))
        with contextlib.suppress(InputError):  # Without such columns, the default columns are read.
            next(iter(by_language), None)
            table = by_language
    return Corpus.of(str(table.path), lambda: table)


def open_texts(data: Data, files: Files, key: str) -> Corpus:
    """Each line is both source and target, so that it is filtered, held out and measured as a pair is."""
    if pair_keys := [
        name for name, value in files if name not in _PLAIN_TEXT_KEYS and value != Files.model_fields[name].default
    ]:
        raise InputError(f"{key}.{pair_keys[0]} is for pairs; this task takes one file, as {key}=text.txt")
    path = _file(data, files.path)
    if format_of(path) in FORMATS:
        raise InputError(f"{path} is a table, and this task takes plain text, one text a line")
    return Corpus.of(str(path), lambda: ((line, line) for line in read_lines(path)))


def _file(data: Data, name: str | None) -> AnyPath:
    path = data.path(name or "")
    if is_stream(path):
        raise InputError(f"{path} can be read only once, and a corpus is read several times; save it as a file")
    return path


def _table(data: Data, files: Files, key: str) -> Table:
    path, languages = _file(data, files.path), (files.source_lang, files.target_lang)
    return Table(path, files.columns, files.separator, files.header, files.quoted, key, files.sheet, languages)


def _each_way(corpora: Sequence[Corpus], settings: Sequence[Files]) -> list[Corpus]:
    directions = []
    for corpus, files in zip(
        corpora, itertools.chain(settings, [None]), strict=False
    ):  # The synthetic corpus has no settings.
        directions += [corpus, corpus.reverse()] if files and files.both_ways else [corpus]
    return directions


def _by_name(corpora: Sequence[Corpus], settings: Sequence[ValidationFiles]) -> dict[str, Corpus]:
    named: dict[str, Corpus] = {}
    for given, files in zip(corpora, settings, strict=True):
        for corpus in _each_way([given], [files]):
            stem = re.sub(r"\W", "_", Path(given.name).name.partition(".")[0])
            name = files.name or _languages(corpus) or stem
            name += f"-{_languages(corpus)}" * bool(files.name and files.both_ways)
            if named.setdefault(name, corpus) is not corpus:
                raise InputError(f"two sets in data.valid would be called {name}; give each a name")
    return named


def _by_direction(parts: Sequence[Corpus]) -> dict[str, Corpus]:
    """The held-out pairs of all corpora, in memory."""
    joined = {}
    for direction in dict.fromkeys(part.direction for part in parts if part.size):
        pairs = [pair for part in parts if part.direction == direction for pair in part]
        corpus = dataclasses.replace(Corpus.of("the held-out pairs", pairs.copy), direction=direction)
        joined[_languages(corpus) or "held_out"] = corpus
    return joined


def _languages(corpus: Corpus) -> str:
    return "-".join(filter(None, corpus.direction))


def _without_duplicates(corpus: Corpus) -> Corpus:
    unique = without_duplicates(corpus)
    log.info("%s: dropped %d duplicates", corpus.name, corpus.size - unique.size)
    return unique
