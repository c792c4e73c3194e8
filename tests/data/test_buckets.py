import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.test_batches import first_epoch, numbered_corpus, unpack
from transformer_jax.data.batching.batches import Batcher
from transformer_jax.data.batching.buckets import MAX_BUCKETS, choose_buckets


def drawn(mean, spread, count, ratio=1.0, seed=0):
    random = np.random.RandomState(seed)
    targets = random.lognormal(np.log(mean), spread, count)
    return np.stack([ratio * targets * random.lognormal(0, 0.1, count), targets], axis=1).clip(1, 600).astype(int)


@settings(max_examples=10)
@given(st.integers(2, 100), st.floats(0, 1), st.sampled_from([0.1, 1, 16]), st.sampled_from([4, 8, 128]))
def test_buckets_are_few_nested_within_the_budget_and_hold_every_pair(mean, spread, ratio, multiple):
    sources, targets = drawn(mean, spread, 100, ratio).repeat(40, axis=0).T
    shapes = np.array(choose_buckets(sources, targets, 640, multiple, d_model=32))
    assert len(shapes) <= MAX_BUCKETS and (np.diff(shapes[:, 1:], axis=0) <= 0).all()
    assert shapes[0, 1] >= sources.max() and shapes[0, 2] >= targets.max() and not (shapes[:, 1:] % multiple).any()
    assert (shapes[:, 0] * shapes[:, 2] <= 640).all() and (shapes[:, 0] * shapes[:, 1] <= 1280)[shapes[:, 0] > 1].all()


@pytest.mark.parametrize("length", [64, 256, 1024])
def test_a_long_pair_is_alone_in_its_row(length):
    lengths = np.full(500, length)
    assert choose_buckets(lengths, lengths, 2048, d_model=128) == ((2048 // length, length, length),)


def test_mixed_lengths_get_updates_of_like_size_in_a_random_order_with_each_pair_once():
    lengths = drawn(60, 0.8, 3000)
    batcher = Batcher([numbered_corpus(lengths)], 2400, start_id=2, d_model=128)
    epoch = list(first_epoch(batcher))
    assert sorted((src[0] - 10, len(src), len(labels)) for batch in epoch for src, _, labels in unpack(batch)) == [
        (number, *pair) for number, pair in enumerate(lengths.tolist())
    ]
    widths, tokens = np.array([(batch.tgt.shape[1], np.count_nonzero(batch.tgt_segments)) for batch in epoch]).T
    assert len(set(widths)) == len(batcher.shapes) > 2
    assert all(tokens[widths == width].mean() > 0.85 * 2400 for width in widths)
    assert abs(np.corrcoef(widths, np.arange(len(epoch)))[0, 1]) < 0.3
