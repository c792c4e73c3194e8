"""From source sentences to their targets, scored by BLEU."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config import defaults
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.encoded import EncodedCorpus, Trainable
from transformer_jax.data.readers.corpus import Pair
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.inference.evaluation import choose_bleu_tokenizer, evaluate
from transformer_jax.inference.translator import SteadyTranslator
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.registry import register
from transformer_jax.tasks.packed_feed import PackedFeed
from transformer_jax.tasks.spelling import check_spelling
from transformer_jax.tasks.task import Report
from transformer_jax.tasks.text import TASK_KEYS, TextTask


@register("task", "translation")
class Translation(TextTask):
    reads, decoder_only = TASK_KEYS, False

    def __init__(self, config: RunConfig) -> None:
        has_text = config.data.train or config.data.synthetic or config.data.valid
        super().__init__(defaults.completed(config, {"validation.metric": "bleu"}) if has_text else config)
        self._valid = list(self.corpora.valid or ())
        if self._valid:
            self._tokenize = choose_bleu_tokenizer([pair[1] for pair in self._valid], config.validation.tokenize)

    def model(self, config: TransformerConfig) -> Transformer:
        return Transformer(config)

    def fine_tuned(self, pretrained: Any, config: TransformerConfig) -> Any:
        self._require_kind(pretrained, Transformer, "an encoder-decoder model with a tokenizer")
        return pretrained.clone(config=config)

    def feed(self, bundle: Bundle, mesh: Mesh, step: int, cache_dir: Path) -> PackedFeed:
        check_spelling(self.corpora.train, self.corpora, bundle.tokenizer, self.decoder_only)
        return super().feed(bundle, mesh, step, cache_dir)

    def trainable(self, encoded: EncodedCorpus, tokenizer: BaseTokenizer, max_length: int) -> Trainable:
        return encoded.trainable(max_length, tokenizer, self.config.data.max_length_ratio)

    def to_validate(self, encoded: EncodedCorpus, bundle: Bundle) -> EncodedCorpus:
        """Every pair, however long or empty."""
        check_spelling([self.corpora.valid], self.corpora, bundle.tokenizer, self.decoder_only)
        return encoded.cut(min(bundle.decoding.max_source_tokens, bundle.model.config.max_len))

    def score_names(self, bundle: Bundle) -> Iterable[str]:
        return ("bleu", "chrf") if self._valid else ()

    def report(self, bundle: Bundle, losses: dict[str, float], slow: bool) -> Report:
        if not (slow and self._valid):
            return Report(losses, lacks_slow_scores=bool(self._valid))
        scores, samples = self.translate(bundle, self._valid)
        return Report(losses | {f"valid_{name}": value for name, value in scores.items()}, samples)

    def translate(self, bundle: Bundle, pairs: Sequence[Pair]) -> tuple[dict[str, Any], list[tuple[str, str, str]]]:
        """With the decoding defaults that `evaluate` takes, so the scores are the same."""
        assert bundle.tokenizer
        sources, references = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        translator = SteadyTranslator(bundle.model, bundle.variables, bundle.tokenizer, bundle.decoding)
        with warnings.catch_warnings(action="ignore"):  # A young model often hits the cap; it is counted below.
            translations = translator.search(sources, batch_size=self.config.validation.batch_size)
            outputs = [translation.text for translation in translations]
            scores = evaluate(outputs, references, tokenize=self._tokenize)
        hit_cap = sum(translation.hit_cap for translation in translations)
        return scores | {"hit_cap": hit_cap}, list(zip(sources, outputs, references, strict=True))[:3]
