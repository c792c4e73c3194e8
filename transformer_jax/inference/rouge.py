"""ROUGE (Lin, 2004), by Google's `rouge-score`."""

import statistics
from collections.abc import Sequence

from transformer_jax.errors import InputError
from transformer_jax.inference.text.words import words_of

NAMES = ("rouge1", "rouge2", "rougeL")


class Rouge:
    def __init__(self) -> None:
        try:
            from rouge_score import rouge_scorer, tokenizers
        except ImportError as error:
            raise InputError('ROUGE needs rouge-score: pip install "transformer-jax[rouge]"') from error
        self._english = tokenizers.DefaultTokenizer(use_stemmer=True)
        self._scorer = rouge_scorer.RougeScorer(list(NAMES), tokenizer=self)

    def __call__(self, outputs: Sequence[str], *references: Sequence[str]) -> dict[str, float]:
        """Mean F1 in percent, each output against the reference that suits it best."""
        scores = [self._scorer.score_multi(own, output) for output, *own in zip(outputs, *references, strict=True)]
        return {name: 100 * statistics.mean(score[name].fmeasure for score in scores) for name in NAMES}

    def tokenize(self, text: str) -> list[str]:
        """The library's own would drop every letter outside ASCII."""
        words = (word for word in words_of(text.lower()) if any(map(str.isalnum, word)))
        return [token for word in words for token in (self._english.tokenize(word) if word.isascii() else [word])]
