"""The position-wise feed-forward network (section 3.3 of the paper)."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.model.config import Activation, TransformerConfig
from transformer_jax.ops.activations import ACTIVATIONS
from transformer_jax.ops.matmul import Linear
from transformer_jax.registry import register


class FeedForward(nn.Module):
    """`max(0, x W₁ + b₁) W₂ + b₂`.

    Attributes:
        d_model: Width of the output.
        d_ff: Width between the two linear layers.
        dtype, activation_dtype: As in `Transformer`.
        activation, gated, use_bias: As in `TransformerConfig`.
    """

    d_model: int
    d_ff: int
    dtype: DTypeLike = jnp.float32
    activation: Activation = "relu"
    gated: bool = False
    use_bias: bool = True
    activation_dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.hidden, self.gate, self.output = (
            Linear(width, self.dtype, self.use_bias, self.activation_dtype)
            for width in (self.d_ff, self.d_ff, self.d_model)
        )

    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        activate = ACTIVATIONS[self.activation]
        return self.output(activate(self.gate(x)) * self.hidden(x) if self.gated else activate(self.hidden(x)))


@register("feed_forward", "position_wise")
def position_wise(config: TransformerConfig, dtype: DTypeLike, activation_dtype: DTypeLike) -> FeedForward:
    options = (config.activation, config.gated, config.use_bias)
    return FeedForward(config.d_model, config.d_ff, dtype, *options, activation_dtype)
