import jax
import numpy as np
import pytest

from tests.models import random_vectors
from transformer_jax.ops.cpu_decoding import transpose_kernels, untransposed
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
