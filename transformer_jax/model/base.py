"""The base class of every model."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops.execution import Backend, Execution, Module


class Model(Module):
    """A module that can be trained, saved and loaded. Subclasses define `__call__` and `example_inputs`.

    `config` says what the model computes, and is saved with it. The other attributes say how it runs. They are not
    saved, and every module of this library inside the model inherits them.

    Attributes:
        config: The architecture.
        dtype: The compute dtype of matmuls. Weights, norm statistics, softmaxes and logits are always float32.
        activation_dtype: The dtype of the activations between operations. If unset it is `dtype`, except that a
            float16 model with relative positions keeps float32 activations, because T5's activations
            exceed the range of float16.
        attention_backend: "plain", or a fused kernel: "cudnn", "splash", "blocks" or "xla". "auto" selects cuDNN for
            16-bit attention on an Ampere or later GPU, and splash for long bfloat16 sequences on a TPU. With relative
            positions it is "plain".
        remat: Recompute each layer in the backward pass, which trades time for memory.
        scan_layers: Run the layers in a `scan`, so that compile time does not grow with depth. `init` then stacks
            the layers' weights along a leading axis. `apply` accepts stacked and per-layer weights, and checkpoints
            store each layer separately.
    """

    config: TransformerConfig
    _: dataclasses.KW_ONLY
    dtype: DTypeLike = jnp.float32
    attention_backend: Backend = "auto"
    remat: bool = False
    scan_layers: bool = False

    @property
    def execution(self) -> Execution:
        """The attributes above that say how the model runs, as one frozen value with no dtype left unset."""
        is_like_t5 = self.config.positions == "relative"
        default = jnp.float32 if is_like_t5 and jnp.dtype(self.dtype) == jnp.float16 else self.dtype
        activation_dtype = default if self.activation_dtype is None else self.activation_dtype
        # cuDNN would round the relative bias to 16 bits.
        backend: Backend = "plain" if is_like_t5 and self.attention_backend == "auto" else self.attention_backend
        return Execution(self.dtype, activation_dtype, backend, self.remat, self.scan_layers)

    @nn.nowrap
    def example_inputs(self) -> tuple:
        """The smallest inputs with which `init` creates every weight."""
        raise NotImplementedError(f"{type(self).__name__} needs an example_inputs method")
