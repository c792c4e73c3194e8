import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests.commands import assert_trees_close
from tests.models import random_variables, random_vectors


@pytest.mark.parametrize("backend", ["xla", pytest.param("cudnn", marks=pytest.mark.gpu)])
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
