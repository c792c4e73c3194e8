"""Denoising: pretraining an encoder-decoder on plain text, by T5's span corruption or UL2's mixture of denoisers."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.ignored import BATCH_KEYS
from transformer_jax.config.resolve import CorpusStatistics
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.batches import GlobalBatch
from transformer_jax.data.batching.denoising_rows import DenoisingBatches, DenoisingRows
from transformer_jax.data.batching.encoded import MAX_DROPPED, EncodedCorpus, encode_as_one_array
from transformer_jax.data.batching.span_corruption import UL2, Counts, Denoiser, counts_for
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.tokenizers.sentinels import SENTINEL, USUAL_SENTINELS, missing_sentinels, with_sentinels
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.findings import Finding
from transformer_jax.model.base import Model
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.progress import log, progress_bar
from transformer_jax.registry import register
from transformer_jax.tasks.corpora import sampling_weights
from transformer_jax.tasks.corpus_report import report_on_pieces, report_on_selection
from transformer_jax.tasks.new_embeddings import with_embeddings_for
from transformer_jax.tasks.run_tokenizer import learn_tokenizer, losses_in
from transformer_jax.tasks.text_task import TextTask

_VALIDATION_SEED = 0  # Not the run's, so that the losses of runs with different seeds can be compared.
_MIN_VALIDATION_LENGTH = 16
_TOKENS_SHOWN = 24


@register("task", "denoising")
class DenoisingTask(TextTask):
    """The task `denoising`. Subclass it to keep its data and change its denoisers, its loss or its scores."""

    reads = (
        *(key for key in BATCH_KEYS if key not in ("data.max_length_ratio", "training.length_multiple")),
        *("data.valid", "denoising"),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        "data.max_length": 512,
        "training.label_smoothing": 0.0,
        "model.token_dropout": 0.0,  # It would erase sentinels.
        "decoding.text_steps": (),
    }
    single_texts, metrics = True, ("loss",)

    def __init__(self, config: RunConfig) -> None:
        if config.tokenizer.is_separate:
            raise InputError("denoising needs one vocabulary, so tokenizer.shared is true and tokenizer.path one file")
        super().__init__(config)

    def denoisers(self) -> Sequence[Denoiser]:
        """The kinds of noise. Each corrupts an equal share of the rows, so list one twice to double its share."""
        settings = self.config.denoising
        return UL2 if settings.objective == "ul2" else [Denoiser(settings.noise_density, settings.mean_span_length)]

    @property
    def _source_length(self) -> int:
        return min(self.config.data.max_length, self.config.model.max_len)

    @property
    def _counts(self) -> list[Counts]:
        """Upper bounds that need no tokenizer, because they leave no room for a prefix."""
        return [Counts.for_source(self._source_length, denoiser) for denoiser in self.denoisers()]

    @property
    def _sentinels_needed(self) -> int:
        return max(counts.spans for counts in self._counts)

    # Defaults.

    @functools.cached_property
    def statistics(self) -> CorpusStatistics:
        """The defaults follow the number of target tokens, and only a part of the text is a target."""
        text, targets = CorpusStatistics.of(self.corpora.train), [counts.target_length for counts in self._counts]
        fraction = len(targets) * max(targets) / sum(counts.text_length for counts in self._counts)
        return text._replace(
            source_tokens=0,
            target_tokens=fraction * text.target_tokens,
            longest=max(targets),
            preset="t5",
            sentinels=max(self._sentinels_needed, USUAL_SENTINELS),
        )

    # The tokenizer and the model.

    def tokenizer(self) -> Tokenizer | None:
        if self.config.tokenizer.path or self.config.training.teacher or not self.corpora.train:
            return super().tokenizer()
        sentinels = max(self._sentinels_needed, USUAL_SENTINELS)
        return learn_tokenizer(self.config, self.corpora.train, single_texts=True, sentinels=sentinels)

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        settings = self.config.tokenizer
        may_extend = not (settings.path and settings.extend is False)
        return self._with_sentinels(super().adapt_tokenizer(tokenizer), may_extend)

    def adapt_pretrained(self, pretrained: Bundle, may_extend: bool) -> Bundle:
        pretrained = super().adapt_pretrained(pretrained, may_extend)
        if not (old := pretrained.tokenizer):
            return pretrained
        # The sources of this task have no prefix.
        pretrained = pretrained._replace(tokenizer=(old := old.replace(source_prefix="")))
        if (new := self._with_sentinels(old, may_extend and self.config.tokenizer.extend is not False)) is old:
            return pretrained
        log.info("Tokenizer: added %d sentinels", new.vocab_size - old.vocab_size)
        self.extension_settings.setdefault("training.first_new_ids", (old.vocab_size, old.vocab_size))
        return with_embeddings_for(new, pretrained, (), self.config.seed)

    def _with_sentinels(self, tokenizer: Tokenizer, may_extend: bool) -> Tokenizer:
        if not tokenizer.is_shared:
            raise InputError("denoising needs one vocabulary, and the tokenizer has one for each side")
        teacher = self.config.training.teacher
        if (teacher or not may_extend) and (missing := missing_sentinels(tokenizer, self._sentinels_needed)):
            reason = "with training.teacher" if teacher else "with tokenizer.extend=false or train(tokenizer=)"
            raise InputError(f"the tokenizer lacks the sentinel {missing[0]}, and cannot be extended {reason}")
        return with_sentinels(tokenizer, self._sentinels_needed)

    def model(self, config: TransformerConfig) -> Model:
        return Transformer(config)

    def fine_tuned_model(self, pretrained: Model, config: TransformerConfig) -> Model:
        self.require_model_class(pretrained, Transformer, "an encoder-decoder model with a tokenizer")
        return pretrained.clone(config=config)

    # Training.

    def batches(self, tokenizer: Tokenizer | None, step: int) -> DenoisingBatches:
        rows = self._training_rows(tokenizer, limit_dropped=step == 0)
        return DenoisingBatches(rows, self._batch_size(rows))

    def _training_rows(self, tokenizer: Tokenizer | None, limit_dropped: bool) -> DenoisingRows:
        if not (self.corpora.train and tokenizer):
            raise InputError("the config needs data.train; or from Python, pass batches")
        corpora = [self._encode_training_text(corpus, tokenizer, limit_dropped) for corpus in self.corpora.train]
        weights = sampling_weights(self.config.data, [len(ids) for ids in corpora])
        return DenoisingRows(corpora, self.denoisers(), tokenizer, self._source_length, self.config.seed, weights)

    def _batch_size(self, rows: DenoisingRows) -> int:
        config = self.config
        limits = {"training.batch_tokens": config.training.batch_tokens, "model.max_len": config.model.max_len}
        for key, limit in limits.items():
            if limit < rows.target_length:
                raise InputError(
                    f"{key} ({limit}) is less than a target's {rows.target_length} tokens; raise it, "
                    "or lower data.max_length"
                )
        return config.training.batch_tokens // rows.target_length

    def _encode_training_text(self, corpus: Corpus, tokenizer: Tokenizer, limit_dropped: bool) -> np.ndarray:
        losses, drop_lossy = losses_in(corpus, self.corpora, tokenizer, single_texts=True), self.config.data.drop_lossy
        if limit_dropped and drop_lossy is None and len(losses.places) > MAX_DROPPED * corpus.size:
            extend = "tokenizer.extend=true to add characters, or " * (self.config.tokenizer.extend is False)
            raise InputError(
                f"{corpus.name}: by default a run drops at most {MAX_DROPPED:.0%} of a corpus, but {losses}; "
                f"set {extend}data.drop_lossy=true to leave these out, or false to train on them"
            )
        for finding in losses.findings:
            log.warning("%s; they are %s", finding, "trained on" if drop_lossy is False else "dropped")
        kept = _usable_lines(corpus, dropped=() if drop_lossy is False else losses.places)
        with progress_bar(f"Tokenizing {Path(corpus.name).name}", kept.size) as update:
            ids = encode_as_one_array(kept, tokenizer, self.config.cache_dir, update)
        log.info(
            "%s: %d tokens in %d lines; dropped %d lines", corpus.name, len(ids), kept.size, corpus.size - kept.size
        )
        if len(ids) < (needed := self._tokens_needed(tokenizer, self._source_length)):
            raise InputError(
                f"{corpus.name} has {len(ids):,} tokens, and full rows need at least {needed:,}; lower data.max_length"
            )
        return ids

    def _tokens_needed(self, tokenizer: Tokenizer, source_length: int) -> int:
        """For one row of each denoiser."""
        return sum(counts_for(denoiser, tokenizer, source_length).text_length for denoiser in self.denoisers())

    # Validation.

    def valid_batches(self, tokenizer: Tokenizer | None) -> dict[str, list[GlobalBatch]] | None:
        """Every validation has the same rows and the same noise."""
        if not self.corpora.valid:
            return None
        if tokenizer is None:
            raise InputError("data.valid is text, so pass train the tokenizer of your batches")
        sets = {name: self._validation_rows(corpus, tokenizer) for name, corpus in self.corpora.valid.items()}
        most_rows = max(rows.epoch_length for rows in sets.values())
        return {name: rows.one_epoch(min(self._batch_size(rows), most_rows)) for name, rows in sets.items()}

    def _validation_rows(self, corpus: Corpus, tokenizer: Tokenizer) -> DenoisingRows:
        """A set that cannot fill a row gets shorter rows."""
        for finding in losses_in(corpus, self.corpora, tokenizer, single_texts=True).findings:
            log.warning("%s; validation keeps them, as the tokenizer reads them", finding)
        ids = EncodedCorpus.from_text(_usable_lines(corpus), tokenizer, decoder_only=True).target.ids
        length = self._source_length
        while len(ids) < self._tokens_needed(tokenizer, length):
            if (length := length // 2) < _MIN_VALIDATION_LENGTH:
                raise InputError(f"{corpus.name} has only {len(ids)} tokens to validate on; give data.valid more text")
        return DenoisingRows([ids], self.denoisers(), tokenizer, length, _VALIDATION_SEED)

    def report(self, tokenizer: Tokenizer | None) -> Iterator[Finding]:
        rows = self._training_rows(tokenizer, limit_dropped=False)
        assert tokenizer
        batch_size, example = self._batch_size(rows), rows.build(np.arange(1))
        shape = f"{rows.source_length} source and {rows.target_length} target positions"
        yield Finding("Rows", f"{rows.epoch_length:,} in an epoch and {batch_size:,} in a batch, of {shape}")
        for topic, ids in (("First source", example.src), ("First target", example.labels)):
            yield Finding(topic, tokenizer.decode(ids[0, :_TOKENS_SHOWN], keep_special_tokens=True) + " ...")
        yield from report_on_selection(self.config, self.corpora, single_texts=True)
        yield from report_on_pieces(self.config, self.corpora, tokenizer, sides=["text"])
        yield Finding("Epochs", f"about {self.config.training.max_steps * batch_size / rows.epoch_length:.1f}")


def _usable_lines(corpus: Corpus, dropped: Collection[int] = ()) -> Corpus:
    """Leaves out blank lines, the lines with the indices `dropped`, and lines that spell a sentinel."""

    def read() -> Iterator[tuple[str, str]]:
        for index, (text, _) in enumerate(corpus):
            if text.strip() and index not in dropped and not SENTINEL.search(text):
                yield text, text

    return Corpus.of(f"the usable text of {corpus.name}", read)
