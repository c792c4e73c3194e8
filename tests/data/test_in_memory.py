import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests.commands import assert_trees_equal


def take(batches, count):
    return list(itertools.islice(batches, count))


def test_ids_give_the_batches_of_their_texts(pairs, tokenizer):
    sources, targets = zip(*pairs[:30], strict=True)
    ids = tokenizer.encode_all(sources), map(np.array, tokenizer.encode_all(targets, target=True))
    expected = take(tj.make_batches(sources, targets, tokenizer, batch_tokens=99), 9)
    assert_trees_equal(take(tj.make_batches(*ids, None, batch_tokens=99, start_id=tokenizer.start_id), 9), expected)


@given(st.integers(0, 20))
def test_a_step_and_a_state_both_lead_to_the_same_place(step):
    def batches(**options):
        rows = [list(range(1, 2 + number % 5)) for number in range(20)]
        return tj.make_batches(rows, rows, None, batch_tokens=16, start_id=0, **options)

    later, moved = batches(start_step=step), batches()
    moved.set_state(json.loads(json.dumps(later.get_state())))
    assert_trees_equal([take(later, 3), take(moved, 3)], [take(batches(), step + 3)[step:]] * 2)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(2, 12))
def test_an_epoch_of_a_language_model_has_each_token_once(lengths, max_length):
    texts = np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])
    batches, labels = tj.make_batches(None, texts, None, batch_tokens=32, max_length=max_length, start_id=0), []
    while not batches.get_state()["epoch"]:
        batch = next(batches)
        labels += batch.labels[batch.tgt_segments != 0].tolist()
        assert batch.src is None and ((batch.tgt == 0) | (batch.tgt == batch.labels - 1)).all()
    assert sorted(labels) == list(range(1, sum(lengths) + 1))


@pytest.mark.parametrize("row", [[-1], [0.5], [400], 7, "text"])
def test_what_is_no_row_of_ids_is_refused(tokenizer, row):
    with pytest.raises(tj.InputError, match=r"targets\[1\]"):
        tj.make_batches(["a", "b"], [[5], row], tokenizer)
