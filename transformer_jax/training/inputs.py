"""A run's text: reading it, and making a batcher of it."""

import dataclasses
import itertools
from pathlib import Path

from transformer_jax.allocator import release_freed_memory
from transformer_jax.data.base_tokenizer import BaseTokenizer
from transformer_jax.data.batches import Batcher
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.encoded import encode_cached
from transformer_jax.data.synthetic import write_synthetic
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.progress import log, progress_bar
from transformer_jax.training import hosts
from transformer_jax.training.config import Data, Files, RunConfig


@dataclasses.dataclass(frozen=True)
class Inputs:
    train: list[Corpus]
    valid: Corpus | None

    @classmethod
    def open(cls, data: Data) -> "Inputs":
        def corpus(files: Files) -> Corpus:
            return Corpus.open(data.path(files.source), data.path(files.target))

        return cls([corpus(files) for files in data.corpora], corpus(data.valid) if data.valid else None)

    @classmethod
    def synthetic(cls, config: RunConfig) -> "Inputs":
        folder = config.folder / "synthetic"
        if hosts.is_leader():
            write_synthetic(folder)
        hosts.wait_for_all("synthetic data")
        train, valid = (Corpus.open(folder / f"{part}.en", folder / f"{part}.de") for part in ("train", "valid"))
        return cls([train], cls.open(config.data).valid or valid)

    def train_tokenizer(self, config: RunConfig) -> Tokenizer:
        settings = config.tokenizer
        sentences = itertools.chain.from_iterable(itertools.chain.from_iterable(self.train))
        with progress_bar("Learning pieces", None):
            tokenizer = Tokenizer.train(sentences, **settings.model_dump(), seed=config.seed)
        release_freed_memory()
        log.info("Tokenizer: %d pieces (at most %d were asked for)", tokenizer.vocab_size, settings.vocab_size)
        return tokenizer

    def batcher(self, config: RunConfig, tokenizer: BaseTokenizer, max_len: int) -> Batcher:
        data, corpora = config.data, []
        max_length = min(data.max_length, max_len, config.training.batch_tokens)
        cache_dir = Path(data.cache_dir).expanduser() if data.cache_dir else config.folder / "cache"
        for corpus in self.train:
            with progress_bar(f"Tokenizing {corpus.source.name}", corpus.size) as update:
                encoded = encode_cached(corpus, tokenizer, cache_dir, update)
            kept, empty, too_long = encoded.trainable(max_length, tokenizer)
            counts = f"{empty} with an empty side and {too_long} of more than {max_length} tokens"
            if not len(kept):
                raise InputError(
                    f"{corpus.source} has no pair to train on: {counts}; "
                    "the limit is the least of data.max_length, model.max_len and training.batch_tokens"
                )
            log.info("%s: kept %d pairs; dropped %s", corpus.source, len(kept), counts)
            corpora.append(kept)
        weighted = any(files.weight for files in data.corpora)
        weights = [files.weight or 1.0 for files in data.corpora] if weighted else None
        return Batcher(corpora, config.training.batch_tokens, tokenizer.start_id, config.seed, weights)
