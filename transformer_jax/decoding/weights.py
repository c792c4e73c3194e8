"""A model and its weights in the form that decodes fastest."""

import threading
from typing import Any

import jax
import jax.numpy as jnp

from transformer_jax.ops.scanned_weights import unstack_layers
from transformer_jax.ops.transposed_kernels import transpose_kernels
from transformer_jax.runtime import sharding
from transformer_jax.runtime.precision import rounded_weights

_LOCK = threading.Lock()


class DecodingWeights:
    """Each layer's cache is written in place, which a scan could not do, so `model` is unrolled."""

    def __init__(self, model: Any, variables: dict) -> None:
        self.model = model.clone(attention_backend="plain", remat=False, scan_layers=False)
        self._variables = {"params": unstack_layers(rounded_weights(self.model, variables["params"]))}
        is_on_one_cpu = jax.default_backend() == "cpu" and not sharding.mesh_of(self._variables)
        self._needs_transposing = is_on_one_cpu and model.dtype == jnp.float32

    @property
    def variables(self) -> dict:
        """Kernels are transposed at the first use. By then a loader has let go of them, so they never exist twice."""
        with _LOCK:
            if self._needs_transposing:
                transpose_kernels(self._variables)
                self._needs_transposing = False
        return self._variables
