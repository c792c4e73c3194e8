import pytest

import transformer_jax as tj
from transformer_jax.data.tokenizers.languages import Languages

NLLB = ("eng_Latn", "deu_Latn", "arb_Arab", "ary_Arab", "zho_Hans", "zho_Hant", "yue_Hant", "por_Latn", "nob_Latn",
        "ace_Arab", "ace_Latn", "dan_Latn", "pes_Arab")  # fmt: skip
MBART = ("en_XX", "de_DE", "zh_CN", "pt_XX", "tl_XX")
MARIAN = ("pt", "pt_BR", "fr", "cmn_Hans", "cmn_Hant", "legal")


@pytest.mark.parametrize(
    ("known", "meanings"),
    [
        (NLLB, "de deu_Latn, DEU-latn deu_Latn, de-AT deu_Latn, ger deu_Latn, ar arb_Arab, zh-TW zho_Hant"),
        (NLLB, "zh_CN zho_Hans, zh-Hant zho_Hant, nb nob_Latn, fa pes_Arab, pt-BR por_Latn"),
        (MBART, "de de_DE, deu_Latn de_DE, en-GB en_XX, zh zh_CN, zho_Hans zh_CN, fil tl_XX"),
        (MARIAN, "pt pt, por pt, pt-br pt_BR, fra fr, zh-CN cmn_Hans, Legal legal"),
    ],
)
def test_a_language_code_matches_the_models_code(known, meanings):
    expected = dict(pair.split() for pair in meanings.split(", "))
    assert {code: Languages(targets=known).find("target", code) for code in expected} == expected


@pytest.mark.parametrize(
    ("known", "code", "words"),
    [
        (NLLB, "zh", "fits zho_Hans and zho_Hant"),
        (NLLB, "ace", "fits ace_Arab and ace_Latn"),
        (NLLB, "deu_Latin", "nearest are deu_Latn"),
        (NLLB, "de-Cyrl", "nearest are deu_Latn"),
        (MBART, "zh-TW", "no target language 'zh-TW'; it has en_XX, de_DE, zh_CN"),
        (MBART, "", "no target language ''"),
        (MBART, None, "set target_lang .* en_XX, de_DE"),
        (MBART, 3, "target_lang is 3, not text"),
    ],
)
def test_an_unmatched_code_is_refused_with_suggestions(known, code, words):
    with pytest.raises(tj.InputError, match=words):
        Languages(targets=known).find("target", code)


def test_a_model_without_languages_takes_any_and_says_so(tokenizer):
    with pytest.warns(UserWarning, match="target_lang cannot choose"):
        assert tokenizer.with_languages(None, "de").fingerprint == tokenizer.fingerprint
