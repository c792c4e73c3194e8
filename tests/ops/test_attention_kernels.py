from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests import formulas
from tests.commands import assert_trees_close
from tests.models import random_model, random_variables, random_vectors
from transformer_jax.ops import attention_kernels, block_attention
from transformer_jax.ops.attention_kernels import fused_attention
from transformer_jax.ops.masks import Mask
from transformer_jax.runtime.mesh import use_auto_mesh
from transformer_jax.runtime.sharding import replicated


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(block_attention, "_LARGEST_BLOCK", 3)
    monkeypatch.setattr(attention_kernels, "MOST_PLAIN_SCORES", 0)


@pytest.mark.parametrize("backend", ["xla", "blocks", pytest.param("cudnn", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("queries", "keys", "with_bias", "kv_heads"), [(5, 7, True, None), (8, 3, False, 2), (1, 6, False, None)]
)
def test_fused_attention_has_the_outputs_and_gradients_of_plain(backend, queries, keys, with_bias, kv_heads):
    dtype, tolerance = (jnp.bfloat16, 0.04) if backend == "cudnn" else (jnp.float32, 1e-5)
    x, memory = random_vectors(3, queries, 32), random_vectors(3, keys, 32, seed=1)
    mask = np.arange(keys) < np.array([keys, 2, 0])[:, None, None, None]
    bias = random_vectors(1, 4, queries, keys) if with_bias else None
    plain = tj.MultiHeadAttention(32, 4, dtype=dtype, num_kv_heads=kv_heads)
    variables = jax.tree.map(lambda weight: weight / 2, random_variables(plain, x, memory))

    def output_and_gradients(module):
        def loss(variables, x, memory, bias):
            output = module.apply(variables, x, memory, mask=mask, bias=bias)
            return jnp.sin(output).sum(), output

        return jax.jit(jax.grad(loss, (0, 1, 2, 3), has_aux=True))(variables, x, memory, bias)

    expected = output_and_gradients(plain)
    scale = max(abs(leaf).max() for leaf in jax.tree.leaves(expected))
    assert_trees_close(output_and_gradients(plain.clone(backend=backend)), expected, atol=tolerance * float(scale))


@pytest.mark.parametrize(
    ("backend", "devices"), [("xla", 1), ("xla", 4), pytest.param("cudnn", 1, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("length", [6, 7])
def test_full_rows_share_one_bias_whose_gradient_is_the_sum_over_them(backend, devices, length, use_devices):
    use_devices(devices)
    dtype, tolerance = (jnp.bfloat16, 0.1) if backend == "cudnn" else (jnp.float32, 1e-4)
    q, k, v, cotangent = (random_vectors(4, 2, length, 8, seed=seed).astype(dtype) for seed in range(4))
    bias, mesh = random_vectors(1, 2, length, length), tj.make_mesh(tensor=2) if devices > 1 else None

    def bias_gradient(bias):
        _, vjp = jax.vjp(lambda bias: fused_attention(backend, q, k, v, Mask(causal=True), bias, 0.3), bias)
        return vjp(cotangent)[0]

    with use_auto_mesh(mesh), mock.patch("jax.nn.dot_product_attention", wraps=jax.nn.dot_product_attention) as kernel:
        actual = jax.jit(bias_gradient, out_shardings=mesh and replicated(mesh))(bias)
    assert len(kernel.call_args.args[3]) == 1
    q, k, v, cotangent = (x.astype(float) for x in (q, k, v, cotangent))
    weights = formulas.softmax(np.where(np.tri(length), 0.3 * q @ k.mT + bias, -1e9))
    d_weights = cotangent @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(axis=-1, keepdims=True))
    np.testing.assert_allclose(actual, d_scores.sum(axis=0, keepdims=True), atol=tolerance)


KERNELS = pytest.mark.parametrize("backend", ["xla", "splash", "blocks", pytest.param("cudnn", marks=pytest.mark.gpu)])
# A packed row, and one whose second target has no source.
TARGET, SOURCE = np.array([[1, 1, 2, 2, 2, 3, 0], [1, 1, 1, 2, 2, 0, 0]]), np.array([[1, 2, 2, 3, 3], [1, 1, 0, 0, 0]])
LATER = np.arange(7) > np.arange(7)[:, None]
STRUCTURES = {
    "nothing": (Mask(), np.ones((2, 7, 5), bool)),
    "causal": (Mask(causal=True), np.stack([~LATER] * 2)),
    "padding": (Mask(None, SOURCE), np.repeat(SOURCE[:, None] > 0, 7, axis=1)),
    "packed": (Mask(TARGET, SOURCE), (TARGET[..., None] == SOURCE[:, None]) & (SOURCE[:, None] > 0)),
    "packed and causal": (
        Mask(TARGET, TARGET, causal=True),
        (TARGET[..., None] == TARGET[:, None]) & (TARGET[:, None] > 0) & ~LATER,
    ),
}


def check_against_the_formula(backend, structure, mesh=None):
    mask, allowed = STRUCTURES[structure]
    dtype, tolerance = (jnp.bfloat16, 0.05) if backend == "cudnn" else (jnp.float32, 1e-4)
    shapes = (2, 4, 7, 8), *[(2, 2, allowed.shape[-1], 8)] * 2
    inputs = [random_vectors(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]
    direction = [random_vectors(*shape, seed=seed + 5) for seed, shape in enumerate(shapes)]

    def formula(step=0.0):
        q, k, v = (x.astype(float) + step * d for x, d in zip(inputs, direction, strict=True))
        scores = np.where(allowed[:, None], 0.3 * q @ np.repeat(k, 2, axis=1).swapaxes(2, 3), -1e9)
        return (formulas.softmax(scores) * allowed[:, None]) @ np.repeat(v, 2, axis=1)

    def loss(*inputs):
        output = fused_attention(backend, *inputs, mask, None, 0.3).astype(jnp.float32)
        return jnp.sin(output).sum(), output

    with use_auto_mesh(mesh):
        gradients, output = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True), out_shardings=mesh and replicated(mesh))(
            *inputs
        )
    np.testing.assert_allclose(output, formula(), atol=tolerance)
    slope = (np.sin(formula(1e-6)).sum() - np.sin(formula(-1e-6)).sum()) / 2e-6
    actual = sum(np.vdot(np.float32(gradient), d) for gradient, d in zip(gradients, direction, strict=True))
    assert actual == pytest.approx(slope, abs=10 * tolerance)


@KERNELS
@pytest.mark.parametrize("structure", STRUCTURES)
def test_each_kernel_follows_the_formula_for_each_structure(backend, structure):
    check_against_the_formula(backend, structure)


@pytest.mark.parametrize(("backend", "tensor"), [("xla", 2), ("xla", 4), ("splash", 2), ("blocks", 2)])
def test_a_kernel_is_split_over_rows_and_over_heads_where_they_divide(backend, tensor, use_devices):
    use_devices(2 * tensor)
    check_against_the_formula(backend, "packed", tj.make_mesh(tensor=tensor))


@pytest.mark.parametrize("structure", ["packed", "packed and causal"])
def test_splash_lowers_to_a_tpu_kernel_and_keeps_no_scores(structure):
    mask = jax.tree.map(lambda ids: np.resize(ids, (2, 1024)), STRUCTURES[structure][0])
    heads = jax.ShapeDtypeStruct((2, 4, 1024, 64), jnp.bfloat16)

    def loss(mask, *inputs):
        return fused_attention("splash", *inputs, mask, None, 0.125).sum()

    traced = jax.jit(jax.value_and_grad(loss, (1, 2, 3))).trace(mask, heads, heads, heads)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == 2 and "4x1024x1024" not in text


def test_a_call_that_the_kernel_cannot_serve_is_plain_and_an_unknown_kernel_is_refused():
    ids = np.ones((1, 4), int)
    model, variables = random_model(positions="relative")
    splash = jax.jit(model.clone(attention_backend="splash").apply)  # Only cross-attention has no bias.
    np.testing.assert_allclose(splash(variables, ids, ids), jax.jit(model.apply)(variables, ids, ids), atol=1e-4)
    with pytest.raises(tj.InputError, match=r"one of .* not 'flash'"):
        jax.eval_shape(model.clone(attention_backend="flash").apply, variables, ids, ids)
