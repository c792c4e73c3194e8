"""From source sentences to their targets, scored by BLEU."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from transformer_jax.checkpoints.description import Bundle
from transformer_jax.config import defaults
from transformer_jax.config.schema import RunConfig
from transformer_jax.data.batching.encoded import EncodedCorpus, Trainable
from transformer_jax.data.readers.corpus import Pair
from transformer_jax.data.selection import even_sample
from transformer_jax.data.tokenizers.base import BaseTokenizer
from transformer_jax.inference.evaluation import choose_bleu_tokenizer, evaluate
from transformer_jax.inference.text.steps import steps_for_pairs
from transformer_jax.inference.translator import SteadyTranslator
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.progress import log
from transformer_jax.registry import register
from transformer_jax.tasks.task import Report, with_means
from transformer_jax.tasks.text import TASK_KEYS, TextTask

_SAMPLES = 3
_PAIRS_FOR_TEXT_STEPS = 2000


@register("task", "translation")
class TranslationTask(TextTask):
    reads, decoder_only = TASK_KEYS, False

    def __init__(self, config: RunConfig) -> None:
        has_text = config.data.train or config.data.synthetic or config.data.valid
        super().__init__(defaults.completed(config, {"validation.metric": "bleu"}) if has_text else config)
        self._choose_text_steps()
        self._valid = {name: list(corpus) for name, corpus in self.text_corpora.valid.items()}
        self._tokenize = {
            name: choose_bleu_tokenizer([pair[1] for pair in pairs], config.validation.tokenize)
            for name, pairs in self._valid.items()
        }

    def _choose_text_steps(self) -> None:
        """Those that the training pairs agree with, unless the config names them or the run has stored its own."""
        train, decoding = self.text_corpora.train, self.config.decoding.model_dump(exclude_unset=True)  # type: ignore[attr-defined]
        if train and "text_steps" not in decoding:
            pairs = even_sample(train, _PAIRS_FOR_TEXT_STEPS)
            steps = () if decoding.get("summarizes") else steps_for_pairs(pairs, train[0].direction[0])
            self.config = defaults.completed(self.config, {"decoding.text_steps": steps})
            log.info("decoding.text_steps: %s", ", ".join(steps) or "none, so the model will take each text whole")

    def model(self, config: TransformerConfig) -> Transformer:
        return Transformer(config)

    def model_to_fine_tune(self, pretrained: Any, config: TransformerConfig) -> Any:
        self._require_kind(pretrained, Transformer, "an encoder-decoder model with a tokenizer")
        return pretrained.clone(config=config)

    def trainable(
        self, encoded: EncodedCorpus, tokenizer: BaseTokenizer, max_length: int, lossy: Collection[int]
    ) -> Trainable:
        return encoded.trainable(max_length, tokenizer, self.config.data.max_length_ratio, lossy)

    def to_validate(self, encoded: EncodedCorpus, bundle: Bundle) -> EncodedCorpus:
        """Every pair, however long or empty."""
        limit = bundle.decoding.source_limit(bundle.model.config.max_len)
        if too_long := (encoded.lengths > limit).sum():
            log.info("Validation cuts %d of %d pairs to the model's limit of %d tokens", too_long, len(encoded), limit)
        return encoded.cut(limit)

    def score_names(self, bundle: Bundle) -> Iterable[str]:
        return self.names_of("bleu", "chrf")

    def validation_report(self, bundle: Bundle, losses: dict[str, float], slow: bool) -> Report:
        if not (slow and self._valid):
            return Report(losses, lacks_slow_scores=bool(self._valid))
        found = {name: self.translate(bundle, name, pairs) for name, pairs in self._valid.items()}
        samples = [sample for _, own in found.values() for sample in own[: max(1, _SAMPLES // len(found))]]
        return Report(losses | with_means({name: scores for name, (scores, _) in found.items()}), samples)

    def translate(
        self, bundle: Bundle, name: str, pairs: Sequence[Pair]
    ) -> tuple[dict[str, Any], list[tuple[str, str, str]]]:
        """Pairs of the validation set `name`, with the decoding defaults that `evaluate` takes, for the same scores."""
        assert bundle.tokenizer
        sources, references = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        source_lang, target_lang = self.text_corpora.valid[name].direction
        translator = SteadyTranslator(bundle.model, bundle.variables, bundle.tokenizer, bundle.decoding)
        with warnings.catch_warnings(action="ignore"):  # A young model often hits the cap; it is counted below.
            translations = translator.search(
                sources,
                raw=True,
                source_lang=source_lang,
                target_lang=target_lang,
                batch_size=self.config.validation.batch_size,
            )
            outputs = [translation.text for translation in translations]
            scores = evaluate(outputs, references, tokenize=self._tokenize[name])
        hit_cap = sum(translation.hit_cap for translation in translations)
        return scores | {"hit_cap": hit_cap}, list(zip(sources, outputs, references, strict=True))
