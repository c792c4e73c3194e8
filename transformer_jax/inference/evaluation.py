"""BLEU and chrF from sacreBLEU, and ROUGE from Google's `rouge-score`. References are scored as they are."""

import re
import statistics
import warnings
from collections.abc import Sequence
from typing import Any, get_args
from urllib.error import URLError

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from transformer_jax.config.schema import BleuTokenizer
from transformer_jax.errors import InputError
from transformer_jax.inference.text.words import words_of

_NEED_SPACES = ("13a", "intl", "none")
_EXTRAS = {"ja-mecab": "ja", "ko-mecab": "ko"}
_RESAMPLES = 1000
ROUGE_NAMES = ("rouge1", "rouge2", "rougeL")
_HAN = re.compile("[\u3400-\u9fff]")
# Thai, Lao, Tibetan, Myanmar, Khmer and kana have no spaces between words, and Hangul has none before particles.
_OTHER_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\uac00-\ud7a3]")


def choose_bleu_tokenizer(references: Sequence[str], asked: str | None = None) -> str:
    """`asked`, else the one that suits the references' script. Warns if `asked` will not split their words."""
    suitable = _suitable_tokenizer(references)
    if asked is None:
        return suitable
    _require_tokenizer(asked)
    if asked in _NEED_SPACES and suitable not in _NEED_SPACES:
        message = f"BLEU's {asked} tokenizer does not split these references into words; unset, it is {suitable}"
        warnings.warn(message, stacklevel=2)
    return asked


def _suitable_tokenizer(references: Sequence[str]) -> str:
    """Never needs an extra or a download, so that the same text gets the same score on every machine."""
    text, words = "".join(references), sum(len(reference.split()) for reference in references)
    han, others = len(_HAN.findall(text)), len(_OTHER_UNSPACED.findall(text))
    if han + others > words:
        return "zh" if others < han / 10 else "char"
    # With hardly any spaces there are no four words in a row, and even an exact output would score 0.
    return "char" if text.count(" ") < len(text) / 50 else "13a"


def evaluate(
    outputs: Sequence[str],
    *references: Sequence[str],
    tokenize: str | None = None,
    lowercase: bool = False,
    confidence: bool = False,
) -> dict[str, Any]:
    """`bleu` and `chrf` with their signatures, and on request the half-widths of 95% bootstrap intervals.

    Each of `references` has one text for every output.
    """
    report: dict[str, Any] = {}
    for name, metric in _metrics(references, tokenize, lowercase).items():
        result = metric.corpus_score(outputs, None, n_bootstrap=_RESAMPLES if confidence else 1)
        report |= {name: result.score, f"{name}_signature": str(metric.get_signature())}
        if confidence:
            report[f"{name}_interval"] = float(result._ci)
    return report


def paired_p_values(
    outputs: Sequence[str],
    rival_outputs: Sequence[str],
    *references: Sequence[str],
    tokenize: str | None = None,
    lowercase: bool = False,
) -> dict[str, float]:
    """By approximate randomisation, how likely differences this large would be between equal systems."""
    metrics = _metrics(references, tokenize, lowercase)
    if list(outputs) == list(rival_outputs):  # sacreBLEU counts only larger differences, and would give almost 0.
        return {f"{name}_p_value": 1.0 for name in metrics}
    _, results = PairedTest([("first", outputs), ("second", rival_outputs)], metrics, None, test_type="ar")()
    columns: list[Any] = [column for name, column in results.items() if name != "System"]
    return {f"{name}_p_value": float(column[1].p_value) for name, column in zip(metrics, columns, strict=True)}


def mean_chrf_against_all(texts: Sequence[str]) -> list[float]:
    """Each text's mean chrF against all the texts as references: its expected utility in MBR decoding."""
    against = {reference: CHRF(references=[[reference]]) for reference in texts}
    scores = {
        (text, other): metric.corpus_score([text], None).score for text in against for other, metric in against.items()
    }
    return [sum(scores[text, other] for other in texts) / len(texts) for text in texts]


def _require_tokenizer(name: str) -> None:
    """Fails early, before the slow translation."""
    if name not in get_args(BleuTokenizer):
        raise InputError(f"the BLEU tokenizer must be one of {', '.join(get_args(BleuTokenizer))}, not {name!r}")
    try:
        BLEU(tokenize=name)
    except RuntimeError as error:
        if name not in _EXTRAS:
            raise
        raise InputError(f'the BLEU tokenizer {name} needs `pip install "sacrebleu[{_EXTRAS[name]}]"`') from error
    except URLError as error:
        raise OSError(f"sacreBLEU cannot download the model of its {name} tokenizer: {error.reason}") from error


def _metrics(references: Sequence[Sequence[str]], tokenize: str | None, lowercase: bool) -> dict[str, Any]:
    tokenize = choose_bleu_tokenizer(references[0], tokenize)
    return {
        "bleu": BLEU(lowercase=lowercase, tokenize=tokenize, force=True, references=references),
        "chrf": CHRF(lowercase=lowercase, references=references),
    }


class Rouge:
    def __init__(self) -> None:
        try:
            from rouge_score import rouge_scorer, tokenizers
        except ImportError as error:
            raise InputError('ROUGE needs rouge-score: pip install "transformer-jax[rouge]"') from error
        self._english = tokenizers.DefaultTokenizer(use_stemmer=True)
        self._scorer = rouge_scorer.RougeScorer(list(ROUGE_NAMES), tokenizer=self)

    def __call__(self, outputs: Sequence[str], *references: Sequence[str]) -> dict[str, float]:
        """Mean F1 in percent, each output against the reference that suits it best."""
        scores = [self._scorer.score_multi(texts, output) for output, *texts in zip(outputs, *references, strict=True)]
        return {name: 100 * statistics.mean(score[name].fmeasure for score in scores) for name in ROUGE_NAMES}

    def tokenize(self, text: str) -> list[str]:
        """The library's tokenizer would drop every letter outside ASCII."""
        words = (word for word in words_of(text.lower()) if any(map(str.isalnum, word)))
        return [token for word in words for token in (self._english.tokenize(word) if word.isascii() else [word])]
