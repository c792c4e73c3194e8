"""The base class of every model."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops.attention_kernels import Backend


class Model(nn.Module):
    """A module that can be trained, saved and loaded."""

    config: TransformerConfig
    dtype: DTypeLike = jnp.float32
    attention_backend: Backend = "plain"
    remat: bool = False
    activation_dtype: DTypeLike = jnp.float32
    scan_layers: bool = False

    @nn.nowrap
    def example_inputs(self) -> tuple:
        """The smallest inputs with which `init` creates every weight."""
        raise NotImplementedError(f"{type(self).__name__} needs an example_inputs method")
