import jax
import numpy as np
import pytest

from tests.models import random_vectors
from transformer_jax.ops.cpu_decoding import attend_to_used_entries, transpose_kernels, untransposed
from transformer_jax.ops.matmul import Linear


@pytest.mark.parametrize("rows", [1, 20, 40])
def test_a_transposed_kernel_gives_the_same_result_and_is_never_transposed_again(rows):
    x, kernel, bias = random_vectors(rows, 96), random_vectors(96, 50, seed=1), random_vectors(50)
    transpose_kernels(variables := jax.device_put({"params": {"kernel": kernel, "bias": bias}}))

    @jax.jit
    def apply(variables, x):
        with untransposed(variables) as usual:
            return Linear(50).apply(usual, x)

    np.testing.assert_allclose(apply(variables, x), x.astype(float) @ kernel + bias, atol=1e-4)
    assert "f32[96,50]" not in apply.lower(variables, x).compile().as_text()


@pytest.mark.parametrize("used", [[1, 5, 9, 16, 17, 2, 40, 3], [40, 40, 33, 21, 40, 40, 40, 1]], ids=["empty", "full"])
@pytest.mark.parametrize("bias_shape", [None, (8, 2, 1, 40), (1, 1, 3, 1)])
def test_attending_to_the_used_entries_is_the_formula(used, bias_shape):
    random = np.random.default_rng(0)
    queries, keys, values = (random.normal(size=(8, 2, length, 4)).astype(np.float32) for length in (3, 40, 40))
    entries, used = np.arange(40), np.reshape(used, (8, 1, 1, 1))
    allowed = (entries < used) & (random.random((8, 1, 3, 40)) < 0.5) | (entries == used - 1)
    bias = bias_shape and random.normal(size=bias_shape).astype(np.float32)

    def attend(queries, keys, values, allowed, bias):
        return jax.nn.softmax(queries @ keys.mT + (0 if bias is None else bias), where=allowed) @ values

    actual = jax.jit(attend_to_used_entries, static_argnums=0)(attend, queries, keys, values, allowed, bias)
    weights = np.exp(queries @ keys.mT + (0 if bias is None else bias)) * allowed
    np.testing.assert_allclose(actual, weights / weights.sum(axis=-1, keepdims=True) @ values, atol=1e-5)
