"""Options that differ from layer to layer, and each layer's hidden states, on every path through a stack."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests.models import SIZES, random_ids, random_model, random_variables, random_vectors
from transformer_jax.model import attention

OPTIONS = {
    "positions": "relative", "share_relative_bias": False, "pre_norm": True, "sandwich_norm": True,
    "attention_softcap": 2.0, "logit_softcap": 3.0, "sliding_window": 2, "window_pattern": "SF",
    "num_encoder_layers": 2,
}  # fmt: skip
IDS = random_ids(2, 8)


@pytest.mark.parametrize("execution", [{"scan_layers": True}, {"remat": True}])
def test_scanned_and_rematerialized_layers_give_the_same_hidden_states(execution):
    model, variables = random_model(**OPTIONS)

    def states(model):
        return jax.jit(lambda: model.apply(variables, IDS, method="encode", return_hidden_states=True))()

    (output, expected), (_, actual) = states(model), states(model.clone(**execution))
    assert len(expected) == 3 and np.array_equal(output, expected[-1])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_packed_rows_have_the_windows_of_separate_rows():
    model, variables = random_model(**OPTIONS)
    packed, segments = IDS.reshape(1, 16), np.repeat([[1, 2]], 8, axis=1)
    logits = jax.jit(model.apply)(variables, packed, packed, src_segments=segments, tgt_segments=segments)
    np.testing.assert_allclose(logits.reshape(2, 8, -1), jax.jit(model.apply)(variables, IDS, IDS), atol=1e-5)


def test_no_kernel_gets_scores_that_need_soft_capping(monkeypatch):
    calls, x = [], random_vectors(1, 4, 16)
    monkeypatch.setattr(attention, "fused_attention", lambda _, queries, *rest: calls.append(rest) or queries)
    for softcap, expected_calls in (2.0, 0), (None, 1):
        module = tj.MultiHeadAttention(16, 2, softcap=softcap, backend="xla")
        jax.eval_shape(module.apply, random_variables(module, x), x)
        assert len(calls) == expected_calls


def test_a_relative_bias_reaches_a_kernel_once_for_all_rows(monkeypatch):
    shapes = []

    def kernel(backend, queries, keys, values, mask, bias, scale):
        shapes.append(jnp.shape(jnp.asarray(bias)))
        return queries

    monkeypatch.setattr(attention, "fused_attention", kernel)
    model, variables = random_model(positions="relative")
    jax.eval_shape(lambda: model.clone(attention_backend="xla").apply(variables, IDS, method="encode"))
    assert shapes == [(1, 4, 8, 8)]


def test_a_16_bit_loss_has_the_soft_cap():
    model, variables = random_model(logit_softcap=1e-3, num_decoder_layers=1)
    batch = tj.Batch(src=IDS, src_segments=IDS * 0 + 1, tgt=IDS, tgt_segments=IDS * 0 + 1, labels=IDS)
    loss, _ = jax.jit(lambda: tj.next_token_loss(model.clone(dtype=jnp.bfloat16), variables, batch, None))()
    assert loss == pytest.approx(np.log(23), abs=2e-3)


def test_a_layer_without_a_relative_bias_is_refused():
    @tj.register("encoder_layer", "test_without_bias")
    class WithoutBias(nn.Module):
        config: tj.TransformerConfig

        def __call__(self, x, mask, *, bias):
            return x

    with pytest.raises(tj.InputError, match="WithoutBias has none"):
        random_model(positions="relative", share_relative_bias=False, encoder_layer="test_without_bias")


@pytest.mark.parametrize(
    "fields",
    [
        {"sandwich_norm": True},
        {"window_pattern": "SF"},
        {"window_pattern": "sliding", "sliding_window": 4},
        {"logit_softcap": 0.0},
        {"attention_scale": 0.5, "scale_attention": False},
    ],
)
def test_a_contradictory_option_is_refused_by_name(fields):
    with pytest.raises(tj.InputError, match=next(iter(fields))):
        tj.TransformerConfig(**SIZES | fields)
