"""The linear layer."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.ops.products import project


class Linear(nn.Module):
    """`x W + b`, with float32 weights. The factors are rounded to `dtype`, and the result to `activation_dtype`."""

    features: int
    dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    activation_dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*batch d_in"]) -> Float[Array, "*batch features"]:
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else None
        return project(x, kernel, bias, self.dtype, self.activation_dtype)
