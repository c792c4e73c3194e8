"""The word error rate (WER), from `jiwer`."""

from collections.abc import Callable, Sequence
from typing import Any

import regex

from transformer_jax.data.audio import speech_library
from transformer_jax.errors import InputError
from transformer_jax.inference.speech.transcript import UNSPACED

_PUNCTUATION = regex.compile(r"(?!(?<=\w)'\w)\p{P}")


def word_error_rates(outputs: Sequence[str], references: Sequence[str], language: str | None) -> dict[str, Any]:
    """`wer` after Whisper's text normalization, and `cased_wer` with only the punctuation removed, in percent.

    In a script without spaces, each character counts as a word, as in Whisper's paper.
    """
    if language == "en":
        name, normalize = "English", speech_library("whisper_normalizer.english").EnglishTextNormalizer()
    else:  # The library's normalizer for other languages would split words at their combining vowels.
        name, normalize = "basic", speech_library("whisper_normalizer.basic").BasicTextNormalizer(preserve_marks=True)

    def rate(prepare: Callable[[str], str]) -> float:
        sides = ([UNSPACED.sub(r" \g<0> ", prepare(text)) for text in side] for side in (references, outputs))
        counts = speech_library("jiwer").process_words(*sides)
        if not (words := counts.hits + counts.substitutions + counts.deletions):
            raise InputError("the references have no words, so there is no word error rate")
        return 100 * (counts.substitutions + counts.deletions + counts.insertions) / words

    return {
        "wer": rate(normalize),
        "wer_signature": f"after Whisper's {name} text normalization",
        "cased_wer": rate(lambda text: _PUNCTUATION.sub(" ", text.replace("\u2019", "'"))),
    }
