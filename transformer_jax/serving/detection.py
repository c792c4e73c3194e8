"""Language detection. A few words are weak evidence, so the languages that the server expects get a high prior."""

import functools
import re
from collections.abc import Collection, Sequence

import langcodes
from py3langid import langid

from transformer_jax.serving.protocol import Detection

# The prior odds of all expected languages together against any other one. With English expected, 4 of 9,009 English
# fragments of one to five words pass for German, and 2,964 of 3,003 German sentences are recognized (newstest2014).
_EXPECTED_ODDS = 300
_USUAL_ODDS = 10  # Among several expected languages, the odds for a list's main language, or else English.
_NO_LANGUAGE = "zxx"
# The detector often takes a standard language for one of these.
_STANDARD_OF = {"yue": "zh", "wuu": "zh", "arz": "ar", "ary": "ar", "pcm": "en", "nn": "no"}
_MAX_DISTANCE = 5  # In `langcodes.tag_distance`. Bokmål is 1 from Norwegian, and Danish 12.
_NOT_WORDS = re.compile(
    r"<(script|style)\b[^<>]*>.*?(</\1|\Z)|<[^<>]*>|https?://\S+|&#?\w+;", re.DOTALL | re.IGNORECASE
)


class Detector:
    def __init__(self) -> None:
        self._identifier = _identifier()

    def __call__(self, texts: Sequence[str], expected: Collection[str], served: Collection[str]) -> list[Detection]:
        """Detects each text's language, and uses the spelling of its code in `expected` or `served`."""
        usual = "en"
        if len(texts) > 1 and len(expected) > 1:
            usual = self._detect("\n".join(texts), expected, served, usual).language
        return [self._detect(text, expected, served, usual) for text in texts]

    def _detect(self, text: str, expected: Collection[str], served: Collection[str], usual: str) -> Detection:
        labels = {code: _label(code) for code in (*expected, *served)}
        ranked = dict(self._identifier.rank(_NOT_WORDS.sub(" ", text)))
        del ranked[_NO_LANGUAGE]
        for variety in _STANDARD_OF.keys() - labels.values():
            ranked[_STANDARD_OF[variety]] += ranked.pop(variety)
        scores = {code: ranked[label] for code, label in labels.items() if label}
        others = {label: ranked[label] for label in ranked.keys() - labels.values()}
        if len(unknown := [code for code in expected if not labels[code]]) == 1:  # Unknown to the detector.
            scores[unknown[0]] = max(others.values(), default=0)
        for code in scores.keys() & set(expected):
            scores[code] *= _EXPECTED_ODDS / len(expected) * (_USUAL_ODDS if code == usual and len(expected) > 1 else 1)
        # The detector does not tell the two Chinese scripts apart.
        if len(chinese := [code for code in scores if labels[code] == "zh"]) > 1:
            traditional, simplified = (len(text.encode(charset, "ignore")) for charset in ("big5", "gb2312"))
            for code in chinese:
                scores[code] *= traditional == simplified or code.endswith("Hant") == (traditional > simplified)
        scores |= others
        best = max(scores, key=scores.__getitem__)
        return Detection(language=best, confidence=round(100 * scores[best] / (sum(scores.values()) or 1), 1))


@functools.cache
def _identifier() -> langid.LanguageIdentifier:
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)


@functools.lru_cache(maxsize=1024)
def _label(code: str) -> str | None:
    """The detector's label for a language, or None if it does not know the language."""
    language = re.split("[_-]", code)[0].lower()
    if not re.fullmatch("[a-z]{2,3}", language):
        return None
    return langcodes.closest_supported_match(language, _identifier().labels, _MAX_DISTANCE)
