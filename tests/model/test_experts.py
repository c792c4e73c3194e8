import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests import formulas
from tests.models import random_variables, random_vectors

X = random_vectors(24, 16)
MODULE = tj.MixtureOfExperts(tj.FeedForward(16, 24), num_experts=4, experts_per_token=2)
VARIABLES = random_variables(MODULE, X)
CONFIG = tj.TransformerConfig(num_experts=4, experts_per_token=2)
apply = jax.jit(lambda x, is_real: MODULE.apply(VARIABLES, x, is_real, mutable="losses"))


@given(st.lists(st.integers(0, 23), min_size=24, max_size=24), st.integers(1, 24))
def test_no_token_is_dropped_however_uneven_the_load(picks, real):
    x, is_real = X[picks], np.arange(24) < real
    output, sown = apply(x, is_real)
    np.testing.assert_allclose(output[:real], formulas.feed_forward(CONFIG, VARIABLES["params"], x[:real]), atol=1e-5)
    assert not output[real:].any()

    probabilities = formulas.softmax(formulas.linear(VARIABLES["params"]["router"], x[:real]))
    shares = np.bincount(np.argsort(-probabilities)[:, :2].ravel(), minlength=4) / (2 * real)
    assert sown["losses"]["balance"][0] == pytest.approx(4 * shares @ probabilities.mean(axis=0), rel=1e-5)


def test_the_cost_follows_k_and_not_the_number_of_experts():
    def flops(experts, k):
        module, x = (tj.MixtureOfExperts(tj.FeedForward(256, 1024), experts, k), np.zeros((2048, 256), np.float32))
        return (
            jax.jit(module.apply).lower(jax.eval_shape(module.init, jax.random.key(0), x), x).cost_analysis()["flops"]
        )

    one_expert = 2048 * 4 * 256 * 1024
    assert flops(4, 1) < 1.6 * one_expert and flops(32, 1) < 1.6 * one_expert
    assert 2 * one_expert < flops(32, 2) < 3.2 * one_expert
