"""The position-wise feed-forward network (section 3.3 of the paper)."""

import dataclasses
from typing import Any, Self

import flax.linen as nn
from jaxtyping import Array, Float

from transformer_jax.model.config import Activation, TransformerConfig
from transformer_jax.model.initializers import kernel_init
from transformer_jax.ops.activations import ACTIVATIONS
from transformer_jax.ops.execution import Module
from transformer_jax.ops.matmul import XAVIER, Linear
from transformer_jax.registry import register


class FeedForward(Module):
    """`max(0, x W₁ + b₁) W₂ + b₂`.

    Attributes:
        d_model: Width of the output.
        d_ff: Width between the two linear layers.
        activation, gated, use_bias: As in `TransformerConfig`.
        kernel_init: Draws the initial kernels.
        dtype, activation_dtype: As in `Model`. If unset, they are inherited, or else follow the input.
    """

    d_model: int
    d_ff: int
    _: dataclasses.KW_ONLY
    activation: Activation = "relu"
    gated: bool = False
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = XAVIER

    @classmethod
    def from_config(cls, config: TransformerConfig, **fields: Any) -> Self:
        """Builds the module from `config`; `fields` override it."""
        configured = {name: getattr(config, name) for name in ("d_model", "d_ff", "activation", "gated", "use_bias")}
        configured["kernel_init"] = kernel_init(config)
        return cls(**configured | fields)

    def setup(self) -> None:
        self.hidden = Linear(self.d_ff, self.use_bias, self.kernel_init)
        self.gate = Linear(self.d_ff, self.use_bias, self.kernel_init)
        self.output = Linear(self.d_model, self.use_bias, self.kernel_init)

    def __call__(
        self, x: Float[Array, "*batch d_model"], is_real: Array | None = None, *, train: bool = False
    ) -> Float[Array, "*batch d_model"]:
        """Layers pass `is_real` (false on padding) and `train` to every feed-forward block; this one ignores them."""
        activate = ACTIVATIONS[self.activation]
        return self.output(activate(self.gate(x)) * self.hidden(x) if self.gated else activate(self.hidden(x)))


register("feed_forward", "position_wise")(FeedForward.from_config)
