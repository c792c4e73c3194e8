"""Translation: from source sentences to their targets, scored by BLEU."""

import dataclasses
import functools
import statistics
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from transformer_jax.config.ignored import TRANSLATION_KEYS
from transformer_jax.config.resolve import corpus_defaults, set_keys
from transformer_jax.config.schema import Mode
from transformer_jax.data.batching.encoded import EncodedCorpus, Trainable
from transformer_jax.data.corpus import even_sample
from transformer_jax.data.readers.text import Pair
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.inference.evaluation import choose_bleu_tokenizer, evaluate
from transformer_jax.inference.sentence_search import Translation, default_max_length
from transformer_jax.inference.text.step_choice import steps_for_pairs
from transformer_jax.inference.translator import StaticShapeTranslator
from transformer_jax.model.base import Model
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.progress import log
from transformer_jax.registry import register
from transformer_jax.tasks.packed_text import PackedTextTask
from transformer_jax.tasks.run_tokenizer import tokenizer_for
from transformer_jax.tasks.task import average_sets

_SAMPLES = 3
_LENGTH_KEYS = {"data.max_length", "decoding.max_source_tokens", "decoding.min_length", "decoding.max_length"}
_PAIRS_FOR_TEXT_STEPS, _PAIRS_FOR_TIMING = 2000, 128
_MAX_OUTLIERS = 0.01  # Up to this fraction, targets that are outside the decoding limits are taken for noise.


@register("task", "translation")
class TranslationTask(PackedTextTask):
    """The task `translation`. Subclass it to keep its data and change its loss, its teacher or its scores."""

    reads, slow_scores = TRANSLATION_KEYS, True
    single_texts, metrics = False, ("loss", "bleu", "chrf")

    def model(self, config: TransformerConfig) -> Model:
        return Transformer(config)

    def fine_tuned_model(self, pretrained: Model, config: TransformerConfig) -> Model:
        self.require_model_class(pretrained, Transformer, "an encoder-decoder model with a tokenizer")
        return pretrained.clone(config=config)

    def select_for_training(
        self, encoded: EncodedCorpus, tokenizer: Tokenizer, max_length: int, lossy: Collection[int]
    ) -> Trainable:
        return encoded.trainable(max_length, tokenizer, self.config.data.max_length_ratio, lossy)

    def select_for_validation(self, encoded: EncodedCorpus) -> EncodedCorpus:
        """Every pair, however long or empty."""
        limit = self.config.decoding_options.source_limit(self.config.model.max_len)
        if too_long := (encoded.lengths > limit).sum():
            log.info("Validation cuts %d of %d pairs to the model's limit of %d tokens", too_long, len(encoded), limit)
        return encoded.truncate(limit)

    # Defaults.

    def data_defaults(self, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        defaults = dict(super().data_defaults(tokenizer))
        if (
            self.corpora.train or self.corpora.valid
        ) and "metric" not in self.initial_config.validation.model_fields_set:
            defaults["validation.metric"] = "bleu"
        if self.corpora.train and "text_steps" not in self.initial_config.decoding.model_fields_set:
            defaults["decoding.text_steps"] = self._text_steps
        return defaults | self._length_defaults(tokenizer) if self.corpora.train and tokenizer else defaults

    @functools.cached_property
    def _text_steps(self) -> tuple[str, ...]:
        """The steps of the text pipeline that the training pairs agree with."""
        train = self.corpora.train
        pairs = even_sample(train, _PAIRS_FOR_TEXT_STEPS)
        steps = () if self.config.decoding.summarizes else steps_for_pairs(pairs, train[0].direction[0])
        log.info("decoding.text_steps: %s", ", ".join(steps) or "none, so the model will take each text whole")
        return steps

    def _length_defaults(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Raises the length limits of training and decoding, if the tokenized pairs need that."""
        config, given, train = self.config, set_keys(self.initial_config), self.corpora.train
        if given.keys() >= _LENGTH_KEYS:  # As in a run that resumes.
            return {}
        tokenizers = [tokenizer_for(corpus, tokenizer) for corpus in train]
        samples = [EncodedCorpus.from_text(even_sample([c]), t) for c, t in zip(train, tokenizers, strict=True)]
        max_length, batch_tokens, defaults = config.data.max_length, config.training.batch_tokens, {}
        needed = max(sample.length_limit() for sample in samples)
        possible = min(needed, config.model.max_len, given.get("training.batch_tokens", needed))
        if "data.max_length" not in given and possible > max_length:
            defaults = corpus_defaults(self.initial_config, self.statistics, max_length := possible)
            batch_tokens = defaults.get("training.batch_tokens", batch_tokens)

        limit = min(max_length, config.model.max_len, batch_tokens)
        kept = [self.select_for_training(s, t, limit, ()).kept for s, t in zip(samples, tokenizers, strict=True)]
        for name, value in _decoding_limits(config.decoding_options, kept).items():
            if f"decoding.{name}" not in given:
                defaults[f"decoding.{name}"] = value
                log.info("decoding.%s is %d, to fit the training pairs", name, value)
        return defaults

    # Scores.

    def metric_modes(self) -> dict[str, Mode]:
        """Choosing the BLEU tokenizers here refuses a missing package before training."""
        return super().metric_modes() if self._bleu_tokenizers else {}

    @functools.cached_property
    def _validation_pairs(self) -> dict[str, list[Pair]]:
        return {name: list(corpus) for name, corpus in self.corpora.valid.items()}

    @functools.cached_property
    def _bleu_tokenizers(self) -> dict[str, str]:
        return {
            name: choose_bleu_tokenizer([target for _, target in pairs], self.config.validation.tokenize)
            for name, pairs in self._validation_pairs.items()
        }

    def scores(self, model: Model, variables: dict, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        """The scores that `evaluate` would give, and how many translations reached the length cap."""
        if not (sets := self._validation_pairs):
            return {}
        translations = iter(self._translate(model, variables, tokenizer, self.config.decoding_options, sets))
        scores, samples = {}, []
        for name, pairs in sets.items():
            sources, references = map(list, zip(*pairs, strict=True))
            results = [next(translations) for _ in pairs]
            outputs = [result.text for result in results]
            with warnings.catch_warnings(action="ignore"):
                scores[name] = evaluate(outputs, references, tokenize=self._bleu_tokenizers[name])
            scores[name]["hit_cap"] = sum(result.hit_cap for result in results)
            samples += list(zip(sources, outputs, references, strict=True))[: max(1, _SAMPLES // len(sets))]
        return average_sets(scores) | {"samples": samples}

    def scoring_sample(self, model: Model, variables: dict, tokenizer: Tokenizer | None) -> float:
        """An untrained model would stop at once or never, so its outputs are held to the references' mean length."""
        if not (tokenizer and (valid := self.corpora.valid)):
            return super().scoring_sample(model, variables, tokenizer)
        sets = {name: even_sample([corpus], max(1, _PAIRS_FOR_TIMING // len(valid))) for name, corpus in valid.items()}
        lengths = [
            len(tokenizer_for(valid[name], tokenizer).encode_target(target))
            for name in sets
            for _, target in sets[name]
        ]
        length = round(statistics.mean(lengths))
        options = dataclasses.replace(self.config.decoding_options, min_length=length, max_length=length)
        self._translate(model, variables, tokenizer, options, sets)
        return len(lengths) / sum(corpus.size for corpus in valid.values())

    def _translate(
        self, model: Any, variables: dict, tokenizer: Any, options: DecodingOptions, sets: Mapping[str, Sequence[Pair]]
    ) -> list[Translation]:
        """All sets in one call, so that they share the compiled programs."""
        directions = [self.corpora.valid[name].direction for name, pairs in sets.items() for _ in pairs]
        with warnings.catch_warnings(action="ignore"):  # Early in training, many translations reach the length cap.
            return StaticShapeTranslator(model, variables, tokenizer, options).search(
                [source for pairs in sets.values() for source, _ in pairs],
                raw=True,
                source_lang=[source for source, _ in directions],
                target_lang=[target for _, target in directions],
                batch_size=self.config.validation.batch_size,
            )


def _decoding_limits(options: DecodingOptions, corpora: Sequence[EncodedCorpus]) -> dict[str, int]:
    """The limits of `options` that must widen for the model to read and write text like `corpora`."""
    limits: dict[str, int] = {}
    for corpus in filter(len, corpora):
        sources, targets = corpus.source.lengths, corpus.target.lengths
        if sources.max() > options.max_source_tokens:
            limits["max_source_tokens"] = max(limits.get("max_source_tokens", 0), int(sources.max()))
        if np.mean(targets > (options.max_length or default_max_length(sources))) > _MAX_OUTLIERS:
            limits["max_length"] = max(limits.get("max_length", options.min_length), int(targets.max()))
        if np.mean(targets <= options.min_length) > _MAX_OUTLIERS:  # `min_length` does not count the end token.
            limits["min_length"] = min(limits.get("min_length", options.min_length), int(targets.min()) - 1)
    return limits
