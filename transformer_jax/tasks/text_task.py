"""What translation and language modeling share: corpora, a learned tokenizer, packed rows and the loss."""

import abc
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.resolve import CORPUS_KEYS, CorpusStatistics, corpus_defaults, set_keys
from transformer_jax.config.schema import METRIC_MODES, Mode, RunConfig
from transformer_jax.data.batching.batches import Batcher, GlobalBatch, PackedBatches
from transformer_jax.data.batching.buckets import choose_buckets
from transformer_jax.data.batching.encoded import MAX_DROPPED, EncodedCorpus, Trainable, encode_cached
from transformer_jax.data.batching.packing import LENGTH_MULTIPLE, pack
from transformer_jax.data.corpus import Corpus, even_sample
from transformer_jax.data.readers.text import encode_lines
from transformer_jax.data.tokenizers.spelling import Losses
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.findings import Finding
from transformer_jax.inference.probes import require_cached_decoding
from transformer_jax.model.base import Model
from transformer_jax.progress import log, progress_bar
from transformer_jax.tasks.corpora import Corpora
from transformer_jax.tasks.corpus_report import report_on_corpora
from transformer_jax.tasks.new_embeddings import with_embeddings_for
from transformer_jax.tasks.next_token import next_token_loss
from transformer_jax.tasks.run_tokenizer import (
    extended_if_needed,
    losses_in,
    new_tokenizer,
    tokenizer_for,
    with_languages_of,
    with_only_its_prefix,
    with_reserved,
)
from transformer_jax.tasks.task import Task, average_sets

_CHARACTERS_SHOWN = 100
_MIN_VALIDATION_ROWS = 16


class TextTask(Task, abc.ABC):
    """
    Attributes:
        decoder_only: Whether a corpus has single texts, and not pairs.
        metrics: The names of the task's validation metrics.
        initial_config: The config before any default from the data, which tells what the user has set.
    """

    decoder_only: ClassVar[bool]
    metrics: ClassVar[Sequence[str]]

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.initial_config = config
        self._extension: dict[str, Any] = {}  # The settings that describe how the tokenizer was extended.

    @abc.abstractmethod
    def select_for_training(
        self, encoded: EncodedCorpus, tokenizer: Tokenizer, max_length: int, lossy: Collection[int]
    ) -> Trainable:
        """Drops or splits what cannot be trained on. `lossy` are the indices of pairs to drop in any case."""

    @abc.abstractmethod
    def select_for_validation(self, encoded: EncodedCorpus) -> EncodedCorpus:
        """Makes a validation set fit the model."""

    @functools.cached_property
    def corpora(self) -> Corpora:
        """Read on first use. The first pairs are logged at once, so that swapped or wrong columns are noticed."""
        corpora = Corpora.open(self.config.data, self.decoder_only)
        for corpus in (*corpora.train, *(corpora.valid.values() if self.config.data.valid else ())):
            log.info("%s starts with", corpus.name)
            for side, text in zip(["text"] if self.decoder_only else ["source", "target"], corpus.first, strict=False):
                log.info("  %s: %r%s", side, text[:_CHARACTERS_SHOWN], "..." * (len(text) > _CHARACTERS_SHOWN))
        return corpora

    @functools.cached_property
    def statistics(self) -> CorpusStatistics:
        return CorpusStatistics.of(self.corpora.train, self.decoder_only)

    def data_defaults(self, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        if not self.corpora.train or set_keys(self.initial_config).keys() >= set(CORPUS_KEYS):
            return self._extension  # A run that resumes need not measure its corpus again.
        return corpus_defaults(self.initial_config, self.statistics) | self._extension

    def fingerprints(self) -> dict[str, Any]:
        """Hashes of the text, so that the files may change their names, format or compression."""
        return self.corpora.fingerprints

    def files(self) -> dict[str, bytes]:
        endings, unit = (["txt"], "texts") if self.decoder_only else (["source", "target"], "pairs")
        files: dict[str, bytes] = {}
        for name, corpus in self.corpora.held_out.items():
            paths = [f"split/{name}.{ending}" for ending in endings]
            files |= dict(zip(paths, map(encode_lines, zip(*corpus, strict=True)), strict=False))
            log.info("Held out %d %s as %s", corpus.size, unit, " and ".join(paths))
        return files

    # The tokenizer and the model.

    def tokenizer(self) -> Tokenizer | None:
        if not (self.corpora.train or self.config.tokenizer.path):
            return None
        tokenizer = new_tokenizer(self.config, self.corpora, self.decoder_only)
        if not self.config.tokenizer.path:
            return tokenizer
        return self._extend(tokenizer) or with_reserved(tokenizer, self.config)

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return with_languages_of(self.corpora.train, tokenizer, may_add_tags=True)

    def adapt_pretrained(self, pretrained: Bundle, may_extend: bool) -> Bundle:
        config, train = self.config, self.corpora.train
        if pretrained.tokenizer is None:
            if train:
                origin = config.training.init_from
                raise InputError(f"training.init_from needs a model with a tokenizer, which {origin} is not")
            return pretrained
        old = with_only_its_prefix(pretrained.tokenizer, config.data.source_prefix)
        if not (train and may_extend and (extended := self._extend(old))):
            return pretrained._replace(tokenizer=with_languages_of(train, old, may_add_tags=False))
        self._extension["training.first_new_ids"] = (old.source_side.vocab_size, old.vocab_size)
        # Tags are added only on request: otherwise a misspelled code would become a language.
        tokenizer = with_languages_of(train, extended, may_add_tags=bool(config.tokenizer.extend))
        return with_embeddings_for(tokenizer, pretrained, even_sample(train), config.seed)

    def require_model_class(self, pretrained: Model, expected: type, description: str) -> None:
        if not isinstance(pretrained, expected):
            raise InputError(
                f"task {self.config.task} needs {description}, and training.init_from "
                f"({self.config.training.init_from}) is a {type(pretrained).__name__}; set task to one that suits it"
            )

    def check_model(self, model: Model, variables: dict) -> None:
        require_cached_decoding(model, variables)

    def _extend(self, old: Tokenizer) -> Tokenizer | None:
        if new := extended_if_needed(old, self.config, self.corpora, self.decoder_only):
            self._extension["tokenizer.extend"] = True
            sizes = [side.vocab_size for side in (old.source_side, new.source_side, old, new)]
            log.info("Tokenizer: extended from %d to %d source ids, and from %d to %d target ids", *sizes)
        return new

    # Training.

    def loss(
        self,
        model: Model,
        variables: dict,
        batch: Any,
        key: jax.Array | None,
        label_smoothing: float = 0.0,
        balance_weight: float = 0.0,
    ) -> Any:
        return next_token_loss(model, variables, batch, key, label_smoothing, balance_weight)

    def batches(self, tokenizer: Tokenizer | None, step: int) -> PackedBatches:
        # A run that resumes keeps its pairs, whichever release chose them.
        corpora = self.training_corpora(tokenizer, limit_dropped=step == 0)
        return PackedBatches(self._batcher(corpora, tokenizer), is_global=True)

    def training_corpora(self, tokenizer: Tokenizer | None, limit_dropped: bool = False) -> list[Trainable]:
        """The ids to train on. With `limit_dropped`, defaults that would drop much of a corpus are refused."""
        if not (self.corpora.train and tokenizer):
            keys = "data.train" if self.decoder_only else "data.train.source and data.train.target, or data.train.path"
            raise InputError(f"the config needs {keys}; or from Python, pass batches")
        return [self._encode(corpus, tokenizer_for(corpus, tokenizer), limit_dropped) for corpus in self.corpora.train]

    def _batcher(self, corpora: Sequence[Trainable], tokenizer: Any) -> Batcher:
        return Batcher(
            [corpus.kept for corpus in corpora],
            self.config.training.batch_tokens,
            [tokenizer_for(corpus, tokenizer).start_id for corpus in self.corpora.train],
            self.config.seed,
            self._sampling_weights(corpora),
            self.config.model.d_model,
            self.config.training.length_multiple or LENGTH_MULTIPLE,
            self.decoder_only,
        )

    def _sampling_weights(self, corpora: Sequence[Trainable]) -> list[float] | None:
        """A corpus that is used both ways shares its weight between the two directions."""
        data = self.config.data
        if temperature := data.sampling_temperature:
            largest = max(len(corpus.kept) for corpus in corpora)
            return [(len(corpus.kept) / largest) ** (1 / temperature) for corpus in corpora]
        if not any(files.weight for files in data.corpora):
            return None
        ways = [(files.weight or 1.0, 1 + files.both_ways) for files in data.corpora]
        return [weight / count for weight, count in ways for _ in range(count)]

    def _encode(self, corpus: Corpus, tokenizer: Tokenizer, limit_dropped: bool) -> Trainable:
        data, losses = self.config.data, losses_in(corpus, self.corpora, tokenizer, self.decoder_only)
        cache_dir = Path(data.cache_dir).expanduser() if data.cache_dir else self.config.folder / "cache"
        with progress_bar(f"Tokenizing {Path(corpus.name).name}", corpus.size) as update:
            encoded = encode_cached(corpus, tokenizer, cache_dir, update, self.decoder_only)
        max_length = min(data.max_length, self.config.model.max_len, self.config.training.batch_tokens)
        keeps_lossy = data.drop_lossy is False
        trainable = self.select_for_training(encoded, tokenizer, max_length, () if keeps_lossy else losses.places)
        if limit_dropped:
            self._require_few_dropped(corpus, trainable, losses, max_length)
        if not len(trainable.kept):
            raise InputError(
                f"{corpus.name} has no {'text' if self.decoder_only else 'pair'} to train on: {trainable}; "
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

    def metric_modes(self) -> dict[str, Mode]:
        if not self.corpora.valid:
            return {}
        names = average_sets({name: dict.fromkeys(self.metrics, 0.0) for name in self.corpora.valid})
        return {name: METRIC_MODES[name.rpartition("_")[2]] for name in names}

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
            batcher = Batcher([encoded], batch_tokens, start_id, decoder_only=self.decoder_only, shape=fitted)
            for plan in batcher.plan():
                yield batcher.global_batch(plan.pairs, plan.shape)
                if plan.after.epoch:
                    return

        return {name: list(one_pass(encoded, tokenizers[name].start_id)) for name, encoded in sets.items()}

    def _encode_validation_set(self, corpus: Corpus, tokenizer: Tokenizer) -> EncodedCorpus:
        for finding in losses_in(corpus, self.corpora, tokenizer, self.decoder_only).findings:
            log.warning("%s; validation keeps them, as the tokenizer reads them", finding)
        encoded = self.select_for_validation(EncodedCorpus.from_text(corpus, tokenizer, self.decoder_only))
        if not len(encoded):
            raise InputError(f"{corpus.name} has no text to validate on")
        return encoded

    def report(self, tokenizer: Tokenizer | None) -> Iterator[Finding]:
        corpora = self.training_corpora(tokenizer)
        assert tokenizer
        return report_on_corpora(self.config, self.corpora, corpora, self._batcher(corpora, tokenizer), tokenizer)
