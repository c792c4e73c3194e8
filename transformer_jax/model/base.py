"""The base class of every model."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops.execution import Backend, Execution, Module


class Model(Module):
    """A module that can be trained, saved and loaded. Subclasses define `__call__` and `example_inputs`.

    `config` says what the model computes, and is saved with it. The other attributes say how it runs. They are not
    saved, and every module of this library inside the model inherits them, another `Model` too. Unset in the outermost
    model, they are float32, "auto" and off. `execution` has the values that are in effect.

    Attributes:
        config: The architecture.
        dtype: The compute dtype of matmuls. Weights, norm statistics, softmaxes and logits are always float32.
        activation_dtype: The dtype of the activations between operations. If unset it is `dtype`, except that a
            float16 model with relative positions keeps float32 activations, because T5's activations
            exceed the range of float16.
        attention_backend: "plain", or a fused kernel: "cudnn", "splash", "blocks" or "xla". "auto" selects cuDNN for
            16-bit attention on an Ampere or later GPU, and splash for long bfloat16 sequences on a TPU.
        remat: Recompute each layer in the backward pass, which trades time for memory.
        scan_layers: Run the layers in a `scan`, so that compile time does not grow with depth. `init` then stacks
            the layers' weights along a leading axis. `apply` accepts stacked and per-layer weights, and checkpoints
            store each layer separately.
    """

    config: TransformerConfig
    _: dataclasses.KW_ONLY
    attention_backend: Backend | None = None
    remat: bool | None = None
    scan_layers: bool | None = None

    @property
    def execution(self) -> Execution:
        """The execution settings that are in effect, as one frozen value with none left unset."""
        settings, is_like_t5 = super().execution, self.config.positions == "relative"
        dtype, backend = jnp.float32 if settings.dtype is None else settings.dtype, settings.attention_backend
        activation_dtype = dtype if settings.activation_dtype is None else settings.activation_dtype
        if is_like_t5 and jnp.dtype(dtype) == jnp.float16 and self.activation_dtype is None:
            activation_dtype = jnp.float32
        if self.scope is not None and self.is_initializing():  # A kernel adds no weight, and may need another device.
            backend = "plain"
        return dataclasses.replace(settings, dtype=dtype, activation_dtype=activation_dtype, attention_backend=backend)

    @nn.nowrap
    def example_inputs(self) -> tuple:
        """The smallest inputs with which `init` creates every weight."""
        raise NotImplementedError(f"{type(self).__name__} needs an example_inputs method")
