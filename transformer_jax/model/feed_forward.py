"""The position-wise feed-forward network (section 3.3 of the paper)."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.model.config import Activation
from transformer_jax.ops.linear import Linear

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
    "silu": nn.silu,
}


class FeedForward(nn.Module):
    """`max(0, x W₁ + b₁) W₂ + b₂`.

    Attributes:
        d_model: Width of the output.
        d_ff: Width between the two linear layers.
        dtype: What the factors of matrix products are rounded to.
        activation, gated, use_bias: As in `TransformerConfig`.
    """

    d_model: int
    d_ff: int
    dtype: DTypeLike = jnp.float32
    activation: Activation = "relu"
    gated: bool = False
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        linear = functools.partial(Linear, dtype=self.dtype, use_bias=self.use_bias)
        activate = _ACTIVATIONS[self.activation]
        hidden = linear(self.d_ff, name="hidden")(x)
        hidden = activate(linear(self.d_ff, name="gate")(x)) * hidden if self.gated else activate(hidden)
        return linear(self.d_model, name="output")(hidden)
