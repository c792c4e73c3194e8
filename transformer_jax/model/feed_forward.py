"""The position-wise feed-forward network (section 3.3 of the paper)."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.model.linear import Linear


class FeedForward(nn.Module):
    """`max(0, x W₁ + b₁) W₂ + b₂`.

    Attributes:
        d_model: Width of the output.
        d_ff: Width between the two linear layers.
        dtype: What the factors of matrix products are rounded to.
    """

    d_model: int
    d_ff: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        hidden = nn.relu(Linear(self.d_ff, self.dtype, name="hidden")(x))
        return Linear(self.d_model, self.dtype, name="output")(hidden)
