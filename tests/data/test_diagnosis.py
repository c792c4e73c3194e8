import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer_jax.data.corpus import Corpus
from transformer_jax.data.diagnosis import Alignment, count_overlap, tokenizer_fit


def corpus(sources, targets):
    return Corpus.of("a", lambda: zip(sources, targets, strict=False))


def natural_sides(seed, count=1500):
    random = np.random.RandomState(seed)
    lengths = random.lognormal(4, 0.4, count)
    return ["s" * int(n) for n in lengths], ["t" * int(n) for n in lengths * random.lognormal(0.1, 0.13, count)]


@given(st.integers(0, 999), st.booleans())
def test_aligned_pairs_show_no_shift_in_any_order(seed, by_length):
    pairs = list(zip(*natural_sides(seed), strict=True))
    result = Alignment.of(corpus(*zip(*(sorted(pairs) if by_length else pairs), strict=True)))
    expected = np.corrcoef(np.log([[len(text) + 5 for text in pair] for pair in pairs]).T)[0, 1]
    assert (result.shift, len(result.uneven), result.copies) == (None, 0, 0) and result.correlation == pytest.approx(
        expected
    )


@given(st.integers(0, 999), st.integers(10, 1350), st.integers(1, 5), st.booleans())
def test_lost_lines_are_found_near_their_place(seed, index, count, in_source):
    sources, targets = natural_sides(seed)
    del (sources if in_source else targets)[index : index + count]
    result, shift = Alignment.of(corpus(sources, targets)).shift
    assert shift == (count if in_source else -count) and abs(result - index) <= 12


def test_overlap_ignores_case_and_spacing_and_counts_every_pair():
    valid = corpus(["A  dog.", "a dog.", "A cat.", ""], "wxyz")
    assert count_overlap(valid, [corpus(["A man.", ""], "ab"), corpus(["A DOG."], "c")]) == 2


def test_tokenizer_fit_counts_tokens_per_word_and_byte_fallbacks(tokenizer):
    tokens = len(tokenizer.encode("The dog 狗")) - 1
    assert tokenizer_fit(["The dog 狗"], tokenizer, target=False) == (tokens / 3, 3 / tokens)
