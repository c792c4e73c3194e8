"""The 16-bit form of each operation, against its plain form in float32."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests import formulas
from tests.commands import assert_trees_close
from tests.models import VARIANTS, random_ids, random_model, random_variables, random_vectors
from transformer_jax.ops.activations import ACTIVATIONS
from transformer_jax.ops.dropout import Dropout
from transformer_jax.ops.matmul import project
from transformer_jax.ops.norm import LayerNorm, RMSNorm

X = (random_vectors(6, 50, 32) + 3).astype(jnp.bfloat16)
COTANGENT = random_vectors(6, 50, 32, seed=1).astype(jnp.bfloat16)
HALF = {"dtype": jnp.bfloat16}


def with_gradients(function, variables, dtype):
    output, pull_back = jax.vjp(function, variables, X.astype(dtype))
    return output, *pull_back(COTANGENT.astype(dtype))


@pytest.mark.parametrize(("ours", "flax_norm"), [(LayerNorm(), nn.LayerNorm(1e-5)), (RMSNorm(), nn.RMSNorm(1e-5))])
def test_norms_round_only_their_results(ours, flax_norm):
    variables = random_variables(ours, X)
    output, weights, x = jax.jit(lambda: with_gradients(ours.apply, variables, jnp.bfloat16))()
    expected = jax.jit(lambda: with_gradients(flax_norm.apply, variables, jnp.float32))()
    assert output.dtype == x.dtype == jnp.bfloat16
    assert_trees_close(weights, expected[1], atol=1e-4)
    for actual, exact in (output, expected[0]), (x, expected[2]):
        np.testing.assert_allclose(np.float32(actual), exact, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("name", [*ACTIVATIONS, "dropout"])
def test_dropout_and_activations_round_only_their_results_and_keep_no_float32_array(name):
    def function(_, x):
        if name == "dropout":
            return Dropout(0.1).apply({}, x, train=True, rngs={"dropout": jax.random.key(0)})
        return ACTIVATIONS[name](x)

    actual, exact = (
        jax.jit(with_gradients, static_argnums=(0, 2))(function, {}, d) for d in (jnp.bfloat16, jnp.float32)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(np.float32(a), b, rtol=2**-8, atol=1e-6), actual, exact)
    kept = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(function, {}, x)[1], X))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in kept) <= 3 * X.size + 8


@pytest.mark.parametrize(("inputs", "weights", "result"), list(itertools.product(["bfloat16", "float32"], repeat=3)))
def test_every_cotangent_has_its_primals_dtype(inputs, weights, result):
    primals = X.astype(inputs), np.ones((32, 8), weights), np.ones(8, weights)

    def cotangents(*primals):
        output, pull_back = jax.vjp(lambda *arrays: project(*arrays, jnp.bfloat16, result), *primals)
        return output, *pull_back(output)

    assert [array.dtype for array in jax.eval_shape(cotangents, *primals)] == [result, inputs, weights, weights]


def test_a_weights_gradient_is_summed_in_float32():
    ones = jnp.ones((1001, 1), jnp.bfloat16)  # bfloat16 has no 1001.
    gradients = jax.grad(lambda *weights: project(ones, *weights, jnp.bfloat16, jnp.bfloat16).sum(), (0, 1))
    assert [gradient.item() for gradient in gradients(jnp.ones((1, 1)), jnp.ones(1))] == [1001, 1001]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_in_bfloat16_follows_the_formula_and_returns_float32_logits(variant):
    model, variables = random_model(**VARIANTS[variant] | {"experts_per_token": 5})  # Rounding must not reroute.
    src, tgt = random_ids(2, 9), random_ids(2, 8, seed=1)
    logits, state = jax.jit(lambda: model.clone(**HALF).apply(variables, src, tgt, capture_intermediates=True))()
    expected = np.stack(
        [formulas.transformer(model.config, variables["params"], *row) for row in zip(src, tgt, strict=True)]
    )
    assert logits.dtype == jnp.float32 and np.linalg.norm(logits - expected) < 0.04 * np.linalg.norm(expected)
    outputs = jax.tree.leaves_with_path([state["intermediates"][stack] for stack in ("encoder", "decoder")])
    wide = [jax.tree_util.keystr(path) for path, array in outputs if array.dtype != jnp.bfloat16]
    assert len(outputs) > 20 and all("router" in name or "relative_bias" in name for name in wide)


def test_with_float32_activations_only_the_operands_of_matmuls_are_rounded():
    layer = tj.EncoderLayer(tj.TransformerConfig(d_model=32, d_ff=8), dtype=jnp.bfloat16, activation_dtype=jnp.float32)
    _, state = jax.eval_shape(lambda: layer.apply(random_variables(layer, X), X, capture_intermediates=True))
    assert {array.dtype.name for array in jax.tree.leaves(state)} == {"float32"}
