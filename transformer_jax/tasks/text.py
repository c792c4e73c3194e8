"""What translation and language modelling share: corpora, a learned tokenizer, packed rows and the loss."""

import abc
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
from jax.sharding import Mesh

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config import defaults
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.batches import Batcher
from transformer_jax.data.batching.encoded import EncodedCorpus, Trainable, encode_cached
from transformer_jax.data.batching.packing import LENGTH_MULTIPLE
from transformer_jax.data.readers.corpus import Corpus
from transformer_jax.data.readers.text import encode_lines
from transformer_jax.data.selection import even_sample
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.errors import InputError
from transformer_jax.inference.probes import require_cached_decoding
from transformer_jax.model.config import TransformerConfig
from transformer_jax.progress import log, progress_bar
from transformer_jax.tasks.corpora import Corpora
from transformer_jax.tasks.languages import tokenizer_for, with_languages_of, with_only_its_prefix
from transformer_jax.tasks.limits import decoding_for, length_limits, require_few_dropped
from transformer_jax.tasks.loss import next_token_loss
from transformer_jax.tasks.new_vectors import with_vectors_for
from transformer_jax.tasks.packed_feed import PackedFeed
from transformer_jax.tasks.spelling import losses_in
from transformer_jax.tasks.task import NamedSets, Task, with_means
from transformer_jax.tasks.vocabulary import extended_if_needed, new_tokenizer, with_reserved

# The keys that make batches of a text.
BATCH_KEYS = (
    "data.train", "data.split", "data.drop_duplicates", "data.max_length_ratio", "data.synthetic", "data.max_length",
    "data.cache_dir", "tokenizer", "training.batch_tokens", "training.micro_batch_tokens", "training.length_multiple",
    "data.sampling_temperature", "data.drop_lossy",
)  # fmt: skip
# Those, and the others that act only if a task reads them.
TASK_KEYS = (*BATCH_KEYS, "data.valid", "data.source_prefix", "validation.tokenize", "validation.batch_size")
_SHOWN_CHARACTERS = 100


class TextTask(Task, abc.ABC):
    """Its `config` has the defaults that follow the corpus."""

    decoder_only: ClassVar[bool]
    loss = staticmethod(next_token_loss)  # type: ignore[assignment]

    def __init__(self, config: RunConfig) -> None:
        self.text_corpora = Corpora.open(config.data, self.decoder_only)
        self._asked = config
        self._show_first_pairs(config)
        if self.text_corpora.train:
            config = defaults.for_corpora(config, self.text_corpora.train, self.decoder_only)
            config = defaults.with_row_lengths(config, jax.local_devices()[0])
        super().__init__(config)

    @abc.abstractmethod
    def trainable(
        self, encoded: EncodedCorpus, tokenizer: BaseTokenizer, max_length: int, lossy: Collection[int]
    ) -> Trainable: ...

    @abc.abstractmethod
    def to_validate(self, encoded: EncodedCorpus, bundle: Bundle) -> EncodedCorpus: ...

    def tokenizer(self) -> BaseTokenizer | None:
        if not (self.text_corpora.train or self.config.tokenizer.path):
            return None
        tokenizer = new_tokenizer(self.config, self.text_corpora, self.decoder_only)
        if not self.config.tokenizer.path:
            return tokenizer
        return self._extended(tokenizer) or with_reserved(tokenizer, self.config)

    def with_languages(self, tokenizer: BaseTokenizer | None) -> BaseTokenizer | None:
        return tokenizer and with_languages_of(self.text_corpora.train, tokenizer, may_add_tags=True)

    def adapt_pretrained(self, pretrained: Bundle, may_extend: bool) -> Bundle:
        old, train = pretrained.tokenizer, self.text_corpora.train
        old = old and with_only_its_prefix(old, self.config.data.source_prefix)
        may_add_tags = bool(self.config.tokenizer.extend)  # Unasked, a misspelt code would become a language.
        if not (old and train and may_extend and (grown := self._extended(old))):
            return pretrained._replace(tokenizer=old and with_languages_of(train, old, may_add_tags=False))
        self.config = defaults.changed(
            self.config, {"training.first_new_ids": (old.source_side.vocab_size, old.vocab_size)}
        )
        tokenizer = with_languages_of(train, grown, may_add_tags)
        return with_vectors_for(tokenizer, pretrained, even_sample(train), self.config.seed)

    def fit_lengths(self, bundle: Bundle) -> Bundle:
        train, asked = self.text_corpora.train, self._asked
        if self.decoder_only or not (train and bundle.tokenizer):  # A language model's long texts are split.
            return bundle
        tokenizers = [tokenizer_for(corpus, bundle.tokenizer) for corpus in train]
        samples = [EncodedCorpus.from_text(even_sample([one]), own) for one, own in zip(train, tokenizers, strict=True)]
        if "max_length" not in asked.data.model_fields_set:
            limit = min(max(sample.length_limit() for sample in samples), bundle.model.config.max_len)
            if "batch_tokens" in asked.training.model_fields_set:
                limit = min(limit, asked.training.batch_tokens)
            if limit > self.config.data.max_length:
                self.config = defaults.with_max_length(self.config, asked, limit, train, jax.local_devices()[0])
        limit = min(length_limits(self.config, bundle.model.config).values())
        kept = [self.trainable(sample, own, limit, ()).kept for sample, own in zip(samples, tokenizers, strict=True)]
        return bundle._replace(decoding=decoding_for(bundle.decoding, kept, asked.decoding.model_fields_set))  # type: ignore[attr-defined]

    def open_feed(self, bundle: Bundle, mesh: Mesh, step: int, cache_dir: Path) -> PackedFeed:
        training, model = self.config.training, bundle.model.config
        if not self.text_corpora.train:
            keys = "data.train" if self.decoder_only else "data.train.source and data.train.target, or data.train.path"
            raise InputError(f"the config needs {keys}; or from Python, pass batches")
        assert bundle.tokenizer
        tokenizers = [tokenizer_for(corpus, bundle.tokenizer) for corpus in self.text_corpora.train]
        corpora = [
            self._encode(corpus, tokenizer, model, cache_dir, is_new=step == 0)
            for corpus, tokenizer in zip(self.text_corpora.train, tokenizers, strict=True)
        ]
        batcher = Batcher(
            [corpus.kept for corpus in corpora],
            training.batch_tokens,
            [tokenizer.start_id for tokenizer in tokenizers],
            self.config.seed,
            self._weights(corpora),
            model.d_model,
            training.length_multiple or LENGTH_MULTIPLE,
            self.decoder_only,
        )
        return PackedFeed(batcher, mesh, training.micro_batch_tokens or training.batch_tokens, model, corpora)

    def validation_set(self, bundle: Bundle, mesh: Mesh, slots: int) -> Iterable | None:
        if not self.text_corpora.valid:
            return None
        if bundle.tokenizer is None:
            raise InputError("data.valid is text, so pass train the tokenizer of your batches")
        sets = NamedSets()
        for name, corpus in self.text_corpora.valid.items():
            tokenizer = tokenizer_for(corpus, bundle.tokenizer)
            for finding in losses_in(corpus, self.text_corpora, tokenizer, self.decoder_only).findings:
                log.warning("%s; validation keeps them, as the tokenizer reads them", finding)
            encoded = self.to_validate(EncodedCorpus.from_text(corpus, tokenizer, self.decoder_only), bundle)
            if not len(encoded):
                raise InputError(f"{corpus.name} has no text to validate on")
            batch_tokens = max(slots, int(encoded.target.lengths.max()))
            batcher = Batcher([encoded], batch_tokens, tokenizer.start_id, decoder_only=self.decoder_only)
            sets[name] = PackedFeed(batcher, mesh).one_epoch()
        return sets

    def names_of(self, *scores: str) -> list[str]:
        """As `with_means` gives them."""
        found = {name: dict.fromkeys(scores, 0.0) for name in self.text_corpora.valid}
        return [key.removeprefix("valid_") for key in with_means(found)] if found else []

    def require_usable(self, bundle: Bundle) -> None:
        require_cached_decoding(bundle.model, bundle.variables)

    def files(self) -> dict[str, bytes]:
        endings = ["txt"] if self.decoder_only else ["source", "target"]
        files: dict[str, bytes] = {}
        for name, corpus in self.text_corpora.held_out.items():
            names = [f"split/{name}.{ending}" for ending in endings]
            files |= dict(zip(names, map(encode_lines, zip(*corpus, strict=True)), strict=False))
            log.info(
                "Held out %d %s as %s", corpus.size, "texts" if self.decoder_only else "pairs", " and ".join(names)
            )
        return files

    def _show_first_pairs(self, config: RunConfig) -> None:
        """Before any slow work, so that swapped or wrong columns are seen at once."""
        given = self.text_corpora.valid.values() if config.data.valid else ()
        for corpus in (*self.text_corpora.train, *given):
            log.info("%s starts with", corpus.name)
            for side, text in zip(["text"] if self.decoder_only else ["source", "target"], corpus.first, strict=False):
                log.info("  %s: %r%s", side, text[:_SHOWN_CHARACTERS], "..." * (len(text) > _SHOWN_CHARACTERS))

    def _require_kind(self, pretrained: Any, kind: type, words: str) -> None:
        if not isinstance(pretrained, kind):
            raise InputError(
                f"task {self.config.task} needs {words}, and training.init_from ({self.config.training.init_from}) "
                f"is a {type(pretrained).__name__}; set task to one that suits it"
            )

    def _extended(self, old: BaseTokenizer) -> BaseTokenizer | None:
        """The config then says so, as the run's record must."""
        if new := extended_if_needed(old, self.config, self.text_corpora, self.decoder_only):
            self.config = defaults.changed(self.config, {"tokenizer.extend": True})
            sizes = [own.vocab_size for own in (old.source_side, new.source_side, old, new)]
            log.info("Tokenizer: extended from %d to %d source ids, and from %d to %d target ids", *sizes)
        return new

    def _weights(self, corpora: Sequence[Trainable]) -> list[float] | None:
        """A corpus that is used both ways shares its weight between the two."""
        data = self.config.data
        if temperature := data.sampling_temperature:
            largest = max(len(corpus.kept) for corpus in corpora)
            return [(len(corpus.kept) / largest) ** (1 / temperature) for corpus in corpora]
        if not any(files.weight for files in data.corpora):
            return None
        ways = [(files.weight or 1.0, 1 + files.both_ways) for files in data.corpora]
        return [weight / count for weight, count in ways for _ in range(count)]

    def _encode(
        self, corpus: Corpus, tokenizer: BaseTokenizer, model: TransformerConfig, cache_dir: Path, is_new: bool
    ) -> Trainable:
        losses = losses_in(corpus, self.text_corpora, tokenizer, self.decoder_only)
        with progress_bar(f"Tokenizing {Path(corpus.name).name}", corpus.size) as update:
            encoded = encode_cached(corpus, tokenizer, cache_dir, update, self.decoder_only)
        limit, keeps_lossy = min(length_limits(self.config, model).values()), self.config.data.drop_lossy is False
        trainable = self.trainable(encoded, tokenizer, limit, () if keeps_lossy else losses.places)
        if is_new:  # A run that resumes keeps its pairs, whichever release chose them.
            has_max_length = "max_length" in self._asked.data.model_fields_set
            require_few_dropped(corpus, trainable, losses, self.config, model, has_max_length)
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
