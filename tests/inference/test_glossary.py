import functools
import itertools
import re
import unicodedata
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests.inference.test_translator import SOURCES, biased
from tests.tokenizer_kinds import KINDS, learn
from transformer_jax.inference.glossary import Glossary
from transformer_jax.inference.text.words import begins_a_word, words_of

CHINESE = [
    "".join(parts) + "。" for parts in itertools.product(("老师", "狗"), ("买了", "看见"), ("电脑", "书", "USB"))
]
GERMAN = [" ".join(parts) for parts in itertools.product(("Er", "Hund"), ("kauft", "sieht"), ("Hund.", "(Kunst) uns"))]


@functools.cache
def terse(kind):
    """It adds to a prefix only what it must. All kinds get a vocabulary of one size, so that they compile once."""
    tokenizer = learn(kind, (CHINESE + GERMAN) * 5, 300)
    return biased(tokenizer, tokenizer.eos_id, size=600)


def translate(kind, prefixes, glossary):
    sources = ["Er kauft Hund."] * len(prefixes)
    return terse(kind).translate(sources, prefixes=prefixes, glossary=glossary, beam_size=2, batch_size=4)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "wordpiece"])
@pytest.mark.slow
def test_chinese_gets_a_term_with_no_space_and_only_once(kind):
    assert translate(kind, ["老师买了电脑。", "老师买了", "电脑"], {"Hund": "电脑"}) == [
        "老师买了电脑。",
        "老师买了电脑",
        "电脑",
    ]
    assert translate(kind, ["老师买了USB。", "老师买了"], {"Hund": "USB"}) == ["老师买了USB。", "老师买了USB"]
    assert translate(kind, ["狗看见电脑"], {"Hund": "电脑", "kauft": "书"}) == ["狗看见电脑书"]


@pytest.mark.parametrize("kind", KINDS)
def test_german_gets_a_term_as_a_separate_word_and_only_once(kind):
    assert translate(kind, ["Er kauft", "Hund sieht", "Er sieht Hunde"], {"kauft": "Hund"}) == [
        "Er kauft Hund", "Hund sieht", "Er sieht Hunde",
    ]  # fmt: skip
    assert translate(kind, ["Er sieht Kunst"], {"kauft": "uns"}) == ["Er sieht Kunst uns"]


def test_a_term_that_the_tokenizer_writes_another_way_is_named():
    with pytest.warns(UserWarning, match="writes the glossary's term '电脑' as '电 脑'"):
        assert translate("wordpiece", ["Er"], {"Hund": "电脑"}) == ["Er 电 脑"]


def test_outputs_that_have_their_terms_stay_and_every_hypothesis_has_them(translator):
    free = translator.search(SOURCES[:14], batch_size=7)
    word = free[0].text.split()[1]
    result = translator.n_best(SOURCES[:14], 4, glossary={".": word}, batch_size=7)
    assert 0 < sum(word in one.text for one in free) < 14
    for unconstrained, hypotheses in zip(free, result, strict=True):
        assert all(word in one.text for one in hypotheses) and (
            word not in unconstrained.text or hypotheses[0].ids == unconstrained.ids
        )
        assert [one.score for one in hypotheses] == sorted((one.score for one in hypotheses), reverse=True)
        assert len({tuple(one.ids) for one in hypotheses}) == len(hypotheses)


@pytest.mark.parametrize(
    ("term", "has_it", "lacks_it"),
    [
        ("पान", "यह पान।", "मुझे पानी दो"),
        ("கல", "ஒரு கல", "கல்வி"),
        ("كتب", "هو كتب.", "كتبَه"),
        ("می", "می و نی", "می\u200cخواهم"),
        ("cafe", "CAFE!", unicodedata.normalize("NFD", "café")),
        ("电脑", "买了电脑吗", "电视"),
        ("𠮷", "𠮷𩸽", "吉"),
        ("USB", "买了ＵＳＢ线", "USB3"),
        ("ペン", "赤いペンを", "ペンギン"),
        ("ปา", "เขาปาหิน", "ป่า"),
        ("ឆ្កែ", "ខ្ញុំមានឆ្កែមួយ", "ឆ្មា"),
        ("ခွေး", "ခွေးကြီး", "ကြောင်"),
        ("İstanbul", "istanbul'da", "istanbullu"),
        ("l'eau", "L’eau", "l'eaux"),
        ("printer", "a prin\u00adter\u200e.", "sprinter"),
        ("C++", "in c++.", "C+"),
    ],
)
def test_a_source_term_is_found_as_whole_words_in_any_script(tokenizer, term, has_it, lacks_it):
    glossary = Glossary({term: "X"}, tokenizer, tj.DecodingOptions())
    assert glossary.terms_for(has_it, 1) and not glossary.terms_for(lacks_it, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_the_exact_case_wins_and_else_the_fewest_capitals(tokenizer, order):
    glossary = Glossary(dict([("US", "USA"), ("us", "uns")][::order]), tokenizer, tj.DecodingOptions())
    result = [[term.text for term in glossary.terms_for(text, 1)] for text in ("the US", "Us too", "us, the US")]
    assert result == [["USA"], ["uns"], ["uns", "USA"]]


@given(st.text("ab1_ .-'"), st.text("ab1", min_size=1, max_size=2))
def test_words_of_ascii_are_those_of_the_standard_library(text, part):
    assert words_of(text) == tuple(re.findall(r"\w+|\S", text))
    assert begins_a_word(part, text) == bool(re.search(rf"\b{part}", text))


def test_entries_that_collide_are_named_and_good_ones_cause_no_warning(tokenizer):
    with pytest.raises(tj.InputError, match="both 'A' and 'B'"):
        Glossary({"a dog": "A", "a  dog": "B"}, tokenizer, tj.DecodingOptions())
    with warnings.catch_warnings(action="error"):
        translate("unigram", ["Er"], {"Hund": "uns", "hund": "Kunst"})
