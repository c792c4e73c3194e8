import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import transformer_jax as tj
from tests.commands import assert_trees_equal, write_pairs
from transformer_jax.data.batching import batches
from transformer_jax.data.batching.batches import Batcher
from transformer_jax.data.batching.buckets import choose_buckets
from transformer_jax.data.batching.encoded import EncodedCorpus, Sentences, encode_cached
from transformer_jax.data.corpus import Corpus


def numbered_corpus(lengths, first=10):
    """Every token of pair `i` is `first + i`."""
    return EncodedCorpus(
        *(Sentences.from_lists([[first + i] * pair[side] for i, pair in enumerate(lengths)]) for side in (0, 1))
    )


def first_epoch(batcher):
    for rows, shape, after in batcher.plan():
        yield batcher.build(rows, shape)
        if after.epoch:
            return


def unpack(batch):
    for row in range(len(batch.src)):
        for segment in range(1, batch.tgt_segments[row].max() + 1):
            src, tgt = batch.src_segments[row] == segment, batch.tgt_segments[row] == segment
            yield batch.src[row, src].tolist(), batch.tgt[row, tgt].tolist(), batch.labels[row, tgt].tolist()


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=80), st.integers(40, 400))
def test_an_epoch_has_every_pair_once_and_whole_in_batches_of_one_shape(lengths, batch_tokens):
    epoch = list(first_epoch(Batcher([numbered_corpus(lengths)], batch_tokens, start_id=2)))
    expected = [([10 + i] * s, [2] + [10 + i] * (t - 1), [10 + i] * t) for i, (s, t) in enumerate(lengths)]
    assert sorted(pair for batch in epoch for pair in unpack(batch)) == expected
    assert len({(batch.src.shape, batch.tgt.shape) for batch in epoch}) == 1 and epoch[0].tgt.size <= batch_tokens


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 90)), max_size=9), st.integers(90, 200), st.integers(0, 9))
def test_long_pairs_get_full_batches_of_their_own_shape_and_none_is_lost(long, batch_tokens, seed):
    lengths = [(3, 80), *long, *np.random.RandomState(seed).randint(4, 12, (2000, 2)).tolist()]
    batcher = Batcher([numbered_corpus(lengths)], batch_tokens, 2, seed, d_model=64)
    epoch = list(first_epoch(batcher))
    expected = [([10 + i] * s, [2] + [10 + i] * (t - 1), [10 + i] * t) for i, (s, t) in enumerate(lengths)]
    assert sorted(pair for batch in epoch for pair in unpack(batch)) == expected
    assert len({batch.tgt.shape for batch in epoch}) > 1 and max(batch.tgt.size for batch in epoch) <= batch_tokens
    assert all(batch.tgt_segments[:, 0].all() for batch in epoch if batch.tgt.shape[1] >= 80)


@pytest.mark.parametrize("d_model", [None, 128])
@pytest.mark.parametrize(("mean", "spread"), [(16, 0.35), (28, 0.6)])
def test_sentences_of_natural_lengths_fill_nine_tenths_of_the_positions(mean, spread, d_model):
    random = np.random.RandomState(0)
    sources = random.lognormal(np.log(mean), spread, 8000)
    lengths = np.stack([sources, sources * random.lognormal(0.05, 0.15, 8000)], axis=1).clip(2, 200).astype(int)
    epoch = list(first_epoch(Batcher([numbered_corpus(lengths)], 2304, start_id=2, d_model=d_model)))
    assert np.mean([np.mean(batch.tgt_segments > 0) for batch in epoch]) > 0.9


def test_the_plan_is_seeded_reshuffled_and_resumable_from_any_position(monkeypatch):
    monkeypatch.setattr(batches, "_WINDOW_PAIRS", 20)
    monkeypatch.setattr(batches, "_WINDOW_BATCHES", 1)

    def plan(seed, start=None):
        return list(itertools.islice(Batcher([numbered_corpus([(5, 6)] * 70)], 50, 2, seed).plan(start), 30))

    whole = plan(0)
    assert {after.window for *_, after in whole} == {0, 1, 2} and whole[-1].after.epoch >= 2
    for index, (*_, after) in enumerate(whole[:-1]):
        assert_trees_equal(plan(0, after)[: 29 - index], whole[index + 1 :])
    second_epoch = next(index for index, (*_, after) in enumerate(whole) if after.epoch) + 1
    assert whole[0][0].tolist() not in (plan(1)[0][0].tolist(), whole[second_epoch][0].tolist())


def test_weights_are_shares_of_the_pairs_and_no_pair_is_starved():
    corpora = [numbered_corpus([(3, 4)] * 90, first=100), numbered_corpus([(4, 3)] * 10, first=500)]
    batcher = Batcher(corpora, 64, 2, weights=[1, 3])
    plan = itertools.takewhile(lambda planned: planned.after <= (4, 0, 0), batcher.plan())
    drawn = np.array([src[0] for rows, shape, _ in plan for src, _, _ in unpack(batcher.build(rows, shape))])
    assert (drawn >= 500).mean() == 0.75 and len(set(drawn)) == 100


def test_make_batches_drops_a_pair_whole_if_a_side_is_empty_or_long(tokenizer):
    sources, targets = (
        ["A dog.", " ", "A cat.", "dog " * 40, "A man."],
        ["Ein Hund.", "Leer.", "", "Hund", "Ein Mann."],
    )
    batch = next(tj.make_batches(sources, targets, tokenizer, batch_tokens=64, max_length=20))
    actual = sorted((tokenizer.decode(src), tokenizer.decode(labels)) for src, _, labels in unpack(batch))
    assert actual == [("A dog.", "Ein Hund."), ("A man.", "Ein Mann.")]
    with pytest.raises(tj.InputError, match="5 sources but 4 targets"):
        tj.make_batches(sources, targets[:4], tokenizer)


def test_the_cache_follows_text_and_tokenizer_and_an_interrupted_build_is_not_used(tmp_path, pairs, tokenizer):
    corpus, cache, builds = Corpus.open(*write_pairs(tmp_path / "a", pairs)), tmp_path / "cache", []

    def interrupt(done):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encode_cached(corpus, tokenizer, cache, interrupt)
    encoded = encode_cached(corpus, tokenizer, cache, builds.append)
    assert encoded.target.ids.tolist() == [token for _, target in pairs for token in tokenizer.encode_target(target)]
    encode_cached(Corpus.open(*write_pairs(tmp_path / "renamed", pairs)), tokenizer, cache, builds.append)
    assert builds == [300]
    encode_cached(Corpus.open(*write_pairs(tmp_path / "a", pairs[::-1])), tokenizer, cache, builds.append)
    encode_cached(corpus, tokenizer.with_source_prefix("x"), cache, builds.append)
    assert builds == [300] * 3


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 300)), min_size=1), st.sampled_from([8, 128]))
def test_row_lengths_are_the_devices_multiples_and_hold_every_pair(lengths, multiple):
    sources, targets = np.array(lengths).T
    [shape] = choose_buckets(sources, targets, 25_000, multiple, max_buckets=1)
    assert shape.source_length >= sources.max() and shape.target_length >= targets.max()
    assert shape.source_length % multiple == 0 and shape.rows * shape.target_length <= 25_000
    assert shape.target_length % multiple == 0
