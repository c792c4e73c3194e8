"""BLEU and chrF, from sacreBLEU. References are scored as they are."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, get_args
from urllib.error import URLError

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from transformer_jax.config.schema import BleuTokenizer
from transformer_jax.errors import InputError

_NEED_SPACES = ("13a", "intl", "none")
_EXTRAS = {"ja-mecab": "ja", "ko-mecab": "ko"}
_RESAMPLES = 1000
_HAN = re.compile("[\u3400-\u9fff]")
_KANA = re.compile("[\u3040-\u30ff]")


def choose_bleu_tokenizer(references: Sequence[str], asked: str | None = None) -> str:
    """`asked`, else "zh" for Chinese and "13a" for the rest. Warns if words will not be split."""
    if asked is not None:
        _require_tokenizer(asked)
    text = "".join(references)
    han = len(_HAN.findall(text))
    chosen = asked or ("zh" if han > len(text) / 3 and len(_KANA.findall(text)) < han / 10 else "13a")
    unspaced = text.count(" ") < len(text) / 50 and not text.isascii()
    if unspaced and chosen in _NEED_SPACES:
        mend = "choose zh, ja-mecab, flores200 or char"
        warnings.warn(
            f"the references have few spaces, so BLEU's {chosen} tokenizer means little; {mend}", stacklevel=2
        )
    return chosen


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
    """Each text's mean chrF with every one of them as the reference: its expected gain in MBR selection."""
    against = {reference: CHRF(references=[[reference]]) for reference in texts}
    scores = {
        (text, other): metric.corpus_score([text], None).score for text in against for other, metric in against.items()
    }
    return [sum(scores[text, other] for other in texts) / len(texts) for text in texts]


def _require_tokenizer(name: str) -> None:
    """Before the translating, which is slow."""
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
