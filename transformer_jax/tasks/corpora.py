"""A run's text: reading it, and making a batcher of it."""

import dataclasses
import itertools
from pathlib import Path

from transformer_jax.config.schema import Data, Files, RunConfig
from transformer_jax.data.batching.batches import Batcher
from transformer_jax.data.batching.encoded import Trainable, encode_cached
from transformer_jax.data.batching.packing import LENGTH_MULTIPLE
from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.readers.tables import Table
from transformer_jax.data.readers.text import encode_lines
from transformer_jax.data.selection import split_by_source, without_duplicates
from transformer_jax.data.synthetic import synthetic_pairs
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.data.tokenizers.learned import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.files import write_whole
from transformer_jax.model.config import TransformerConfig
from transformer_jax.progress import log, progress_bar
from transformer_jax.runtime.allocator import release_freed_memory

_SYNTHETIC_PAIRS = 8100
_FEWEST_TO_SPLIT = 200
_MOST_TO_VALIDATE = 1000


@dataclasses.dataclass(frozen=True)
class Inputs:
    """`duplicates` counts those that were dropped; `held_out` has the parts that were split off `train`."""

    train: list[Corpus]
    valid: Corpus | None
    held_out: dict[str, Corpus]
    duplicates: int

    @classmethod
    def open(cls, data: Data) -> "Inputs":
        keys = [f"data.train.{n}" if isinstance(data.train, list) else "data.train" for n in range(len(data.corpora))]
        train = [_open(data, files, key) for files, key in zip(data.corpora, keys, strict=True)]
        if not train:
            pairs = synthetic_pairs(_SYNTHETIC_PAIRS)
            train = [Corpus.of("the synthetic pairs", lambda: pairs)]
        valid = _open(data, data.valid, "data.valid") if data.valid else None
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

    def write_held_out(self, run: Path) -> None:
        for name, corpus in self.held_out.items():
            for side, lines in zip(("source", "target"), zip(*corpus, strict=True), strict=True):
                write_whole(run / "split" / f"{name}.{side}", encode_lines(lines))
            log.info("Held out %d pairs as split/%s.source and split/%s.target", corpus.size, name, name)

    def train_tokenizer(self, config: RunConfig) -> Tokenizer:
        settings = config.tokenizer
        sentences = itertools.chain.from_iterable(itertools.chain.from_iterable(self.train))
        with progress_bar("Learning pieces", None):
            tokenizer = Tokenizer.train(sentences, **settings.model_dump(), seed=config.seed)
        release_freed_memory()
        log.info("Tokenizer: %d pieces (at most %d were asked for)", tokenizer.vocab_size, settings.vocab_size)
        return tokenizer

    def encode(self, config: RunConfig, tokenizer: BaseTokenizer, model: TransformerConfig) -> list[Trainable]:
        data, corpora = config.data, []
        max_length = min(data.max_length, model.max_len, config.training.batch_tokens)
        cache_dir = Path(data.cache_dir).expanduser() if data.cache_dir else config.folder / "cache"
        for corpus in self.train:
            with progress_bar(f"Tokenizing {Path(corpus.name).name}", corpus.size) as update:
                encoded = encode_cached(corpus, tokenizer, cache_dir, update)
            trainable = encoded.trainable(max_length, tokenizer, data.max_length_ratio)
            if not len(trainable.kept):
                raise InputError(
                    f"{corpus.name} has no pair to train on: {trainable}; "
                    "the limit is the least of data.max_length, model.max_len and training.batch_tokens"
                )
            log.info("%s: %s", corpus.name, trainable)
            log.info("Its first source is %.60r, and its first target %.60r", *next(iter(corpus)))
            corpora.append(trainable)
        return corpora


def make_batcher(
    config: RunConfig, corpora: list[Trainable], tokenizer: BaseTokenizer, model: TransformerConfig
) -> Batcher:
    weighted = any(files.weight for files in config.data.corpora)
    weights = [files.weight or 1.0 for files in config.data.corpora] if weighted else None
    kept, batch_tokens = [corpus.kept for corpus in corpora], config.training.batch_tokens
    multiple = config.training.length_multiple or LENGTH_MULTIPLE
    return Batcher(kept, batch_tokens, tokenizer.start_id, config.seed, weights, shortest_row(model), multiple)


def shortest_row(config: TransformerConfig) -> int:
    """In a row this short, attention is a small part of a layer's work, and shorter ones would only pack worse."""
    return max(1, config.d_model // 8)


def _open(data: Data, files: Files, key: str) -> Corpus:
    if files.source and files.target:
        return Corpus.open(data.path(files.source), data.path(files.target))
    table = Table(data.path(files.path or ""), files.columns, files.separator, files.header, files.quoted, key)
    return Corpus.of(str(table.path), lambda: table)


def _without_duplicates(corpus: Corpus) -> Corpus:
    unique = without_duplicates(corpus)
    log.info("%s: dropped %d duplicates", corpus.name, corpus.size - unique.size)
    return unique
