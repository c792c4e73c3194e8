import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests.commands import assert_trees_close
from tests.models import random_model
from transformer_jax.ops import attention_kernels, block_attention

IDS = st.lists(st.integers(0, 3), min_size=12, max_size=12)


@pytest.mark.parametrize("how", [{}, {"remat": True, "activation_dtype": jnp.bfloat16}], ids=["float32", "bfloat16"])
def test_a_model_with_relative_positions_has_the_plain_gradients_and_no_square(monkeypatch, how):
    monkeypatch.setattr(block_attention, "_LARGEST_BLOCK", 5)
    monkeypatch.setattr(attention_kernels, "MOST_PLAIN_SCORES", 0)
    model, variables = random_model(positions="relative", num_encoder_layers=1, num_decoder_layers=1)
    src, tgt = (np.random.RandomState(length).randint(4, 20, (2, length)) for length in (13, 11))
    segments = {"src_segments": np.array([[1] * 9 + [2] * 4, [1] * 7 + [0] * 6])}
    segments["tgt_segments"] = np.array([[1] * 3 + [2] * 7 + [0], [1] * 11])

    def gradient(backend):
        variant = model.clone(attention_backend=backend, **how)
        logits = lambda variables: variant.apply(variables, src, tgt, **segments)  # noqa: E731
        return jax.jit(jax.grad(lambda variables: tj.cross_entropy(logits(variables), tgt, segments["tgt_segments"])))

    expected = gradient("plain")(variables)
    assert_trees_close(gradient("blocks")(variables), expected, atol=0.03 if how else 1e-5)
    assert np.any(expected["params"]["encoder"]["relative_bias"]["embedding"])
    squares = [re.search(r"1[1-5],1[1-5]\]", str(gradient(b).trace(variables).jaxpr)) for b in ("plain", "blocks")]
    assert squares[0] and not squares[1]


def test_attention_without_a_mask_has_the_plain_output_and_gradients(monkeypatch):
    monkeypatch.setattr(block_attention, "_QUERIES_AT_ONCE", 5)
    monkeypatch.setattr(attention_kernels, "MOST_PLAIN_SCORES", 0)
    x, memory = (np.random.RandomState(length).randn(2, length, 8).astype(np.float32) for length in (13, 7))
    variables = tj.MultiHeadAttention(8, 2).init(jax.random.key(0), x)

    def results(backend):
        apply = lambda variables: tj.MultiHeadAttention(8, 2, backend=backend).apply(variables, x, memory)  # noqa: E731
        return jax.jit(lambda v: (apply(v), jax.grad(lambda v: jnp.sin(apply(v)).sum())(v)))(variables)

    assert_trees_close(results("blocks"), results("plain"))


@given(IDS, IDS, st.booleans())
def test_every_block_with_an_allowed_score_is_visited_and_with_packed_rows_no_other(queries, keys, causal):
    for order in (list, sorted):
        ids = [np.array(order(side))[None, None, :, None] for side in (queries, keys)]
        layout, inputs = block_attention._Layout(causal, False, 3, 4), block_attention._Inputs(*[None] * 4, *ids)
        corners, count = block_attention._visible_blocks(layout, inputs)
        allowed = (ids[0][0, 0] == ids[1][0, 0].T) & (ids[0][0, 0] != 0) & (np.tri(12, dtype=bool) | (not causal))
        needed = {(0, query // 3 * 3, key // 4 * 4) for query, key in np.argwhere(allowed)}
        assert needed <= set(map(tuple, corners[:count].tolist()))
    halves = np.repeat([1, 2], 6)[None, None, :, None]
    inputs = block_attention._Inputs(*[None] * 4, halves, halves)
    assert block_attention._visible_blocks(block_attention._Layout(causal, False, 3, 3), inputs)[1] == 8 - 2 * causal
