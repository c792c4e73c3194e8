import collections
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.data.batching.denoising_rows import DenoisingBatches, DenoisingRows
from transformer_jax.data.batching.span_corruption import UL2, Counts, noise_mask
from transformer_jax.data.batching.stateless_random import random_bits, shuffled
from transformer_jax.data.tokenizers.sentinels import sentinel_ids, with_sentinels

FIRST = 1000  # The corpora count up from this id, which is past the tokenizer's, so each id tells its position.
denoisers = st.builds(tj.Denoiser, st.floats(0.01, 0.9), st.floats(1, 40) | st.just(math.inf))


@pytest.fixture(scope="module")
def t5_tokenizer(tokenizer):
    return with_sentinels(tokenizer, 130)


def t5_lengths(inputs_length, noise_density, mean_span_length):
    """The rule of `random_spans_helper` in T5's preprocessors: the text's length, the source's and the target's."""

    def lengths(tokens):
        noise = round(tokens * noise_density)
        spans = round(noise / mean_span_length)
        return tokens, tokens - noise + spans + 1, noise + spans + 1

    return max(lengths(n) for n in range(10 * inputs_length) if lengths(n)[1] <= inputs_length)


def restored_texts(batch, tokenizer):
    """Puts each span of a target back in the place of its sentinel."""
    sentinels = sentinel_ids(tokenizer, 130)
    for source, labels, is_real in zip(batch.src.tolist(), batch.labels, batch.tgt_segments, strict=True):
        target, spans = labels[is_real == 1].tolist(), {}
        assert source.pop() == target.pop() == tokenizer.eos_id
        for token in target:
            if token in sentinels:
                span = spans[token] = []
            else:
                span.append(token)
        assert list(spans) == [token for token in source if token in sentinels] == sentinels[: len(spans)]
        assert spans and all(spans.values())
        yield [token for entry in source for token in spans.get(entry, [entry])]


def test_the_default_has_the_lengths_of_the_t5_paper():
    counts = Counts.for_source(512, tj.Denoiser())
    assert (counts.text_length, counts.target_length, counts.spans) == (568, 114, 28)


@given(st.integers(64, 1024), st.floats(0.1, 0.5), st.floats(2, 8))
def test_lengths_follow_t5s_rule(length, density, span):
    counts = Counts.for_source(length, tj.Denoiser(density, span))
    assert (counts.text_length, length, counts.target_length) == t5_lengths(length, density, span)


@given(st.lists(denoisers, min_size=1, max_size=3), st.integers(3, 60), st.integers(0, 2**32 - 1))
def test_an_epoch_restores_to_consecutive_text_with_no_token_twice(t5_tokenizer, mixture, length, seed):
    size = 2000
    rows = DenoisingRows([FIRST + np.arange(size)], mixture, t5_tokenizer, length, seed)
    batch = rows.build(np.arange(rows.epoch_length))
    texts = list(restored_texts(batch, t5_tokenizer))
    assert all((np.diff(text) % size == 1).all() for text in texts)
    tokens = np.concatenate(texts)
    assert len(set(tokens)) == len(tokens) > size - sum(Counts.for_source(length, d).text_length for d in mixture)
    assert batch.src.shape[1] == length and batch.src_segments is None
    shifted = [[t5_tokenizer.start_id, *labels[:-1]] for labels in batch.labels]
    np.testing.assert_array_equal(batch.tgt, shifted * batch.tgt_segments)


def test_every_division_into_spans_is_equally_likely():
    masks = noise_mask(Counts(kept=5, masked=4, spans=3), random_bits(0, np.arange(18_000)))
    counts = np.array(list(collections.Counter(map(bytes, masks)).values()))
    assert len(counts) == math.comb(4, 2) * math.comb(3, 2)
    assert ((counts - 1000) ** 2 / 1000).sum() < 40.8  # The 99.9th percentile of chi-squared with 17 degrees.


def test_ul2_has_each_mode_in_its_share_with_its_noise(t5_tokenizer):
    rows = DenoisingRows([FIRST + np.arange(12_000)], UL2, t5_tokenizer, 512, seed=0)
    batch, densities = rows.build(np.arange(rows.epoch_length)), collections.defaultdict(list)
    for text, labels in zip(restored_texts(batch, t5_tokenizer), batch.labels, strict=True):
        mode = t5_tokenizer.decode([token for token in text if token < FIRST])
        densities[mode].append(round((labels >= FIRST).sum() / (np.array(text) >= FIRST).sum(), 2))
    assert {mode: sorted(values) for mode, values in densities.items()} == {
        "[NLU]": [0.15] * 4, "[S2S]": [0.25] * 2, "[NLG]": [0.15] * 2 + [0.5] * 6,
    }  # fmt: skip


def test_a_row_depends_on_the_seed_and_its_number_alone(t5_tokenizer):
    def sources(seed, numbers):
        corpora = [FIRST + np.arange(900), 5 * FIRST + np.arange(700)]
        return DenoisingRows(corpora, UL2[:3], t5_tokenizer, 40, seed).build(np.array(numbers)).src

    together = sources(1, range(100))
    np.testing.assert_array_equal(sources(1, [71, -1, 3]), [together[71], np.zeros(40), together[3]])
    assert len({*map(bytes, together), *map(bytes, sources(2, range(100)))}) == 200  # Later epochs differ too.


def test_corpora_are_drawn_by_weight_and_never_share_a_row(t5_tokenizer):
    corpora = [FIRST + np.arange(400), 5 * FIRST + np.arange(3600)]
    rows = DenoisingRows(corpora, [tj.Denoiser()], t5_tokenizer, 20, seed=0, weights=[3, 1])
    is_first = np.array(list(restored_texts(rows.build(np.arange(rows.epoch_length)), t5_tokenizer))) < 5 * FIRST
    assert (is_first == is_first[:, :1]).all() and is_first.mean() == pytest.approx(0.75, abs=0.01)
    assert 0.5 < is_first[:40].mean() < 1


@given(st.integers(1, 3000), st.integers(0, 2**32))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(shuffled(np.arange(size), size, random_bits(seed))) == list(range(size))


def test_a_batch_deep_in_a_trillion_tokens_takes_little_memory(t5_tokenizer):
    tracemalloc.start()
    rows = DenoisingRows([np.broadcast_to(np.uint16(FIRST), 10**12)], [tj.Denoiser()], t5_tokenizer, 512, seed=0)
    batches = DenoisingBatches(rows, 8)
    batches.set_state({"row": 3 * rows.epoch_length - 4})
    batch, (_, peak) = next(batches).take(np.arange(8)), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert batch.tgt_segments.shape == (8, 114) and batch.tgt_segments.all() and batches.epoch == 3 and peak < 10**6


def test_a_typed_sentinel_is_one_token_and_other_text_keeps_its_ids(tokenizer, t5_tokenizer, pairs):
    first, tenth = (sentinel_ids(t5_tokenizer, 11)[number] for number in (0, 10))
    [the, dog], text = tokenizer.encode_plain(["The", "dog"]), "<extra_id_0> The <extra_id_10> dog"
    assert t5_tokenizer.encode_plain([text]) == [[first, *the, tenth, *dog]]
    assert t5_tokenizer.decode(t5_tokenizer.encode(text)) == text
    assert t5_tokenizer.encode(pairs[0][1]) == tokenizer.encode(pairs[0][1])
    assert with_sentinels(t5_tokenizer, 28) is t5_tokenizer
    assert with_sentinels(tokenizer, 28).vocab_size == tokenizer.vocab_size + 100
