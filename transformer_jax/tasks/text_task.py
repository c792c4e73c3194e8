"""What the text tasks share: corpora, a learned tokenizer and the loss."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config.resolve import CORPUS_KEYS, CorpusStatistics, corpus_defaults, set_keys
from transformer_jax.config.schema import METRIC_MODES, Mode, RunConfig
from transformer_jax.data.corpus import even_sample
from transformer_jax.data.readers.text import encode_lines
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import InputError
from transformer_jax.inference.probes import require_cached_decoding
from transformer_jax.model.base import Model
from transformer_jax.progress import log
from transformer_jax.tasks.corpora import Corpora
from transformer_jax.tasks.new_embeddings import with_embeddings_for
from transformer_jax.tasks.next_token import next_token_loss
from transformer_jax.tasks.run_tokenizer import (
    extended_if_needed,
    new_tokenizer,
    with_languages_of,
    with_only_its_prefix,
    with_reserved,
)
from transformer_jax.tasks.task import Task, average_sets, separable_loss
from transformer_jax.tasks.teacher import Teacher

_CHARACTERS_SHOWN = 100


class TextTask(Task):
    """A task that learns from the corpora in `data`, by predicting the next token. A subclass makes the batches.

    Attributes:
        single_texts: Whether a corpus has single texts, and not pairs.
        metrics: The names of the task's validation metrics.
        initial_config: The config before any default from the data, which tells what the user has set.
        extension_settings: Values for the dotted keys that describe how the tokenizer was extended.
    """

    single_texts: ClassVar[bool]
    metrics: ClassVar[Sequence[str]]

    def __init__(self, config: RunConfig) -> None:
        if config.training.teacher and config.tokenizer.extend:
            raise InputError("tokenizer.extend cannot be combined with training.teacher, whose vocabulary is fixed")
        super().__init__(config)
        self.initial_config = config
        self.extension_settings: dict[str, Any] = {}

    @functools.cached_property
    def corpora(self) -> Corpora:
        """Read on first use. The first pairs are logged at once, so that swapped or wrong columns are noticed."""
        corpora = Corpora.open(self.config.data, self.single_texts)
        for corpus in (*corpora.train, *(corpora.valid.values() if self.config.data.valid else ())):
            log.info("%s starts with", corpus.name)
            for side, text in zip(["text"] if self.single_texts else ["source", "target"], corpus.first, strict=False):
                log.info("  %s: %r%s", side, text[:_CHARACTERS_SHOWN], "..." * (len(text) > _CHARACTERS_SHOWN))
        return corpora

    @functools.cached_property
    def statistics(self) -> CorpusStatistics:
        return CorpusStatistics.of(self.corpora.train, self.single_texts)

    def data_defaults(self, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        if not self.corpora.train or set_keys(self.initial_config).keys() >= set(CORPUS_KEYS):
            return self.extension_settings  # A run that resumes need not measure its corpus again.
        return corpus_defaults(self.initial_config, self.statistics) | self.extension_settings

    def fingerprints(self) -> dict[str, Any]:
        """Hashes of the text, so that the files may change their names, format or compression."""
        return self.corpora.fingerprints

    def files(self) -> dict[str, bytes]:
        endings, unit = (["txt"], "texts") if self.single_texts else (["source", "target"], "pairs")
        files: dict[str, bytes] = {}
        for name, corpus in self.corpora.held_out.items():
            paths = [f"split/{name}.{ending}" for ending in endings]
            files |= dict(zip(paths, map(encode_lines, zip(*corpus, strict=True)), strict=False))
            log.info("Held out %d %s as %s", corpus.size, unit, " and ".join(paths))
        return files

    # The tokenizer and the model.

    def tokenizer(self) -> Tokenizer | None:
        if (teacher := self.teacher_bundle) and not self.config.tokenizer.path:
            if teacher.tokenizer is None:
                raise InputError(f"training.teacher ({self.config.training.teacher}) was saved without a tokenizer")
            inherited = with_only_its_prefix(teacher.tokenizer, self.config.data.source_prefix)
            prefix = inherited.source_prefix if "data.source_prefix" in self.reads else ""
            # As under `training.init_from`, the targets decide whether punctuation has a space before it.
            return inherited.replace(source_prefix=prefix, clean_up_spaces=False)
        if not (self.corpora.train or self.config.tokenizer.path):
            return None
        tokenizer = new_tokenizer(self.config, self.corpora, self.single_texts)
        if not self.config.tokenizer.path:
            return tokenizer
        return self.extended(tokenizer) or with_reserved(tokenizer, self.config)

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return with_languages_of(self.corpora.train, tokenizer, may_add_tags=not self.config.training.teacher)

    def adapt_pretrained(self, pretrained: Bundle, may_extend: bool) -> Bundle:
        config, train = self.config, self.corpora.train
        if pretrained.tokenizer is None:
            if train:
                origin = config.training.init_from
                raise InputError(f"training.init_from needs a model with a tokenizer, which {origin} is not")
            return pretrained
        old = with_only_its_prefix(pretrained.tokenizer, config.data.source_prefix)
        if not (train and may_extend and (extended := self.extended(old))):
            return pretrained._replace(tokenizer=with_languages_of(train, old, may_add_tags=False))
        self.extension_settings["training.first_new_ids"] = (old.source_side.vocab_size, old.vocab_size)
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

    def extended(self, old: Tokenizer) -> Tokenizer | None:
        """`old` with the tokens that the corpora need, or None if it stays as it is."""
        if self.config.training.teacher:
            return None
        if new := extended_if_needed(old, self.config, self.corpora, self.single_texts):
            self.extension_settings["tokenizer.extend"] = True
            sizes = [side.vocab_size for side in (old.source_side, new.source_side, old, new)]
            log.info("Tokenizer: extended from %d to %d source ids, and from %d to %d target ids", *sizes)
        return new

    # The loss and the metrics.

    @separable_loss
    def loss(
        self,
        model: Model,
        variables: dict,
        batch: Any,
        key: jax.Array | None,
        label_smoothing: float = 0.0,
        balance_weight: float = 0.0,
        teacher: Teacher | None = None,
    ) -> Any:
        teacher = None if key is None else teacher  # Validation reports the cross-entropy alone.
        return next_token_loss(model, variables, batch, key, label_smoothing, balance_weight, teacher)

    def metric_modes(self) -> dict[str, Mode]:
        if not self.corpora.valid:
            return {}
        names = average_sets({name: dict.fromkeys(self.metrics, 0.0) for name in self.corpora.valid})
        return {name: METRIC_MODES[name.rpartition("_")[2]] for name in names}
