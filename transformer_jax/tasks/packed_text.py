"""What translation and language modeling share: texts of any length, packed into rows."""

import abc
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from transformer_jax.data.batching.batches import Batcher, GlobalBatch, PackedBatches
from transformer_jax.data.batching.buckets import choose_buckets
from transformer_jax.data.batching.encoded import MAX_DROPPED, EncodedCorpus, Trainable, encode_cached
from transformer_jax.data.batching.packing import LENGTH_MULTIPLE, pack
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.tokenizers.spelling import Losses
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.findings import Finding
from transformer_jax.progress import log, progress_bar
from transformer_jax.tasks.corpora import sampling_weights
from transformer_jax.tasks.corpus_report import report_on_corpora
from transformer_jax.tasks.run_tokenizer import (
    losses_in,
    tokenizer_for,
)
from transformer_jax.tasks.text_task import TextTask

_MIN_VALIDATION_ROWS = 16


class PackedTextTask(TextTask, abc.ABC):
    @abc.abstractmethod
    def select_for_training(
        self, encoded: EncodedCorpus, tokenizer: Tokenizer, max_length: int, lossy: Collection[int]
    ) -> Trainable:
        """Drops or splits what cannot be trained on. `lossy` are the indices of pairs to drop in any case."""

    @abc.abstractmethod
    def select_for_validation(self, encoded: EncodedCorpus) -> EncodedCorpus:
        """Makes a validation set fit the model."""

    # Training.

    def batches(self, tokenizer: Tokenizer | None, step: int) -> PackedBatches:
        # A run that resumes keeps its pairs, whichever release chose them.
        corpora = self.training_corpora(tokenizer, limit_dropped=step == 0)
        return PackedBatches(self._batcher(corpora, tokenizer), is_global=True)

    def training_corpora(self, tokenizer: Tokenizer | None, limit_dropped: bool = False) -> list[Trainable]:
        """The ids to train on. With `limit_dropped`, defaults that would drop much of a corpus are refused."""
        if not (self.corpora.train and tokenizer):
            keys = "data.train" if self.single_texts else "data.train.source and data.train.target, or data.train.path"
            raise InputError(f"the config needs {keys}; or from Python, pass batches")
        return [self._encode(corpus, tokenizer_for(corpus, tokenizer), limit_dropped) for corpus in self.corpora.train]

    def _batcher(self, corpora: Sequence[Trainable], tokenizer: Any) -> Batcher:
        return Batcher(
            [corpus.kept for corpus in corpora],
            self.config.training.batch_tokens,
            [tokenizer_for(corpus, tokenizer).start_id for corpus in self.corpora.train],
            self.config.seed,
            sampling_weights(self.config.data, [len(corpus.kept) for corpus in corpora]),
            self.config.model.d_model,
            self.config.training.length_multiple or LENGTH_MULTIPLE,
            self.single_texts,
        )

    def _encode(self, corpus: Corpus, tokenizer: Tokenizer, limit_dropped: bool) -> Trainable:
        data, losses = self.config.data, losses_in(corpus, self.corpora, tokenizer, self.single_texts)
        with progress_bar(f"Tokenizing {Path(corpus.name).name}", corpus.size) as update:
            encoded = encode_cached(corpus, tokenizer, self.config.cache_dir, update, self.single_texts)
        max_length = min(data.max_length, self.config.model.max_len, self.config.training.batch_tokens)
        keeps_lossy = data.drop_lossy is False
        trainable = self.select_for_training(encoded, tokenizer, max_length, () if keeps_lossy else losses.places)
        if limit_dropped:
            self._require_few_dropped(corpus, trainable, losses, max_length)
        if not len(trainable.kept):
            raise InputError(
                f"{corpus.name} has no {'text' if self.single_texts else 'pair'} to train on: {trainable}; "
                "the limit is the least of data.max_length, model.max_len and training.batch_tokens"
            )
        log.info("%s: %s", corpus.name, trainable)
        for finding in losses.findings:
            if keeps_lossy:
                log.warning("%s; they are trained on, because data.drop_lossy is false", finding)
            else:
                log.info("  %s", finding)
        return trainable

    def _require_few_dropped(self, corpus: Corpus, trainable: Trainable, losses: Losses, max_length: int) -> None:
        """It counts neither the pairs that the config asks to drop, nor pairs with an empty side."""
        config, dropped, causes = self.config, 0, []
        if losses.places and config.data.drop_lossy is None:
            extend = "tokenizer.extend=true to add characters, or " * (config.tokenizer.extend is False)
            dropped += len(losses.places)
            causes.append(f"{losses}; set {extend}data.drop_lossy=true to leave these out, or false to train on them")
        is_requested = (
            "max_length" in self.initial_config.data.model_fields_set and config.data.max_length == max_length
        )
        if trainable.too_long and not is_requested:
            limits = {"model.max_len": config.model.max_len, "training.batch_tokens": config.training.batch_tokens}
            keys = [key for key, limit in limits.items() if limit == max_length]
            if "model.max_len" in keys and config.training.init_from and config.model.positions == "learned":
                fix = "start from a model with more positions"
            else:
                fix = f"raise {' and '.join(keys or ['data.max_length'])}"
            dropped += trainable.too_long
            causes.append(
                f"{trainable.too_long:,} have more than {max_length} tokens; {fix}, "
                f"or set data.max_length={max_length} to leave these out"
            )
        if dropped > MAX_DROPPED * corpus.size:
            raise InputError(
                f"{corpus.name}: the run would drop {dropped:,} of {corpus.size:,} ({dropped / corpus.size:.1%}), and "
                f"by default drops at most {MAX_DROPPED:.0%}: {'; '.join(causes)}"
            )

    # Validation.

    def valid_batches(self, tokenizer: Tokenizer | None) -> dict[str, list[GlobalBatch]] | None:
        """All sets share their row lengths and a few numbers of rows, so that many sets need few compilations."""
        if not self.corpora.valid:
            return None
        if tokenizer is None:
            raise InputError("data.valid is text, so pass train the tokenizer of your batches")
        tokenizers = {name: tokenizer_for(corpus, tokenizer) for name, corpus in self.corpora.valid.items()}
        sets = {name: self._encode_validation_set(self.corpora.valid[name], tokenizers[name]) for name in tokenizers}
        sources = np.concatenate([encoded.source.lengths for encoded in sets.values()])
        targets = np.concatenate([encoded.target.lengths for encoded in sets.values()])
        batch_tokens = max(self.config.training.batch_tokens, int(targets.max()))
        [shape] = choose_buckets(sources, targets, batch_tokens, max_buckets=1)

        def one_pass(encoded: EncodedCorpus, start_id: int) -> Iterator[GlobalBatch]:
            needed = max(_MIN_VALIDATION_ROWS, len(pack(encoded.source.lengths, encoded.target.lengths, shape)))
            fitted = shape._replace(rows=min(shape.rows, 4 ** math.ceil(math.log2(needed) / 2)))
            batcher = Batcher([encoded], batch_tokens, start_id, decoder_only=self.single_texts, shape=fitted)
            for plan in batcher.plan():
                yield batcher.global_batch(plan.pairs, plan.shape)
                if plan.after.epoch:
                    return

        return {name: list(one_pass(encoded, tokenizers[name].start_id)) for name, encoded in sets.items()}

    def _encode_validation_set(self, corpus: Corpus, tokenizer: Tokenizer) -> EncodedCorpus:
        for finding in losses_in(corpus, self.corpora, tokenizer, self.single_texts).findings:
            log.warning("%s; validation keeps them, as the tokenizer reads them", finding)
        encoded = self.select_for_validation(EncodedCorpus.from_text(corpus, tokenizer, self.single_texts))
        if not len(encoded):
            raise InputError(f"{corpus.name} has no text to validate on")
        return encoded

    def report(self, tokenizer: Tokenizer | None) -> Iterator[Finding]:
        corpora = self.training_corpora(tokenizer)
        assert tokenizer
        return report_on_corpora(self.config, self.corpora, corpora, self._batcher(corpora, tokenizer), tokenizer)
