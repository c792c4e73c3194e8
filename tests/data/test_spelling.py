import functools
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests.tokenizer_kinds import KINDS, WITH_UNKNOWNS, learn, sentencepiece_model
from transformer_jax.data.tokenizers import spelling
from transformer_jax.data.tokenizers.spelling import check_spelling

KNOWN, UNKNOWN = "abfié2.", "ñŁ<{電\x01"
TEXTS = [" ".join(first + second for second in KNOWN) for first in KNOWN]
learned = functools.cache(lambda kind: learn(kind, TEXTS, 300))


@pytest.mark.parametrize("kind", KINDS)
@given(texts=st.lists(st.text(KNOWN + UNKNOWN + "  ", max_size=9), max_size=6), target=st.booleans())
def test_the_texts_with_characters_that_training_never_had_are_found(kind, texts, target):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformer_jax.data.readers.text._ITEMS_PER_CHUNK", 2)
        patch.setattr(spelling, "_MAX_CACHED_WORDS", 5)
        report = check_spelling(texts, learned(kind), target=target)
    unknown = set(UNKNOWN if kind in WITH_UNKNOWNS else "")
    assert report.lost.indices == [place for place, text in enumerate(texts) if unknown & set(text)]
    assert set(report.lost.counts) == unknown & set("".join(texts))
    assert not report.controls and not report.absent


@pytest.mark.parametrize("kind", ["unigram", "bpe", "marian"])
def test_another_form_of_the_same_letters_is_no_loss_but_a_flattened_power_is(kind):
    report = check_spelling(
        [unicodedata.normalize("NFD", "bé"), "ﬁ…", "a\u00a0b\tａ", "2²", "a\u200bb"], learned(kind), target=False
    )
    assert report.lost.indices == [3, 4] and str(report.lost) == "'²', '\\u200b'"


def test_a_word_too_long_for_wordpiece_is_lost():
    assert check_spelling(["ab" * 50, "ab" * 51], learned("wordpiece"), target=False).lost.indices == [1]


@pytest.mark.parametrize("kind", ["bytes", "unigram", "bpe", "wordpiece"])
def test_control_tokens_are_found_and_other_special_tokens_are_kept_on_request(kind):
    tokenizer = learned(kind)
    report = check_spelling(
        ["a <mask>", "a <s>2</s> b", "<unk>" * (tokenizer.unknown_id is not None)], tokenizer, target=False
    )
    assert not report.lost and report.controls.indices[0] == 1 and {"<s>", "</s>"} <= report.controls.counts.keys()
    ids = [tokenizer.start_id, *tokenizer.encode("a <mask>"), tokenizer.pad_id]
    assert tokenizer.decode(ids).strip() == "a" and tokenizer.decode(ids, keep_special_tokens=True) == "a <mask>"


def test_only_a_sentencepiece_model_from_elsewhere_can_lose_text():
    assert learned("ours").target.is_lossless
    foreign = tj.Tokenizer(sentencepiece_model(TEXTS, 300))
    assert str(check_spelling(["ab", "añ"], foreign, target=True).lost) == "'ñ'"


def test_a_source_prefix_is_checked():
    with pytest.warns(UserWarning, match="cannot spell '<' in the source prefix"):
        learned("unigram").with_source_prefix("<2fi")
    with pytest.warns(UserWarning, match="'</s>' in the source prefix is read as a control token"):
        learned("unigram").with_source_prefix("a </s>")
