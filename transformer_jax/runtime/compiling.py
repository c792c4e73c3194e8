"""What XLA's compiler is told beyond its defaults."""

import platform
from typing import Any

import jax
import jax.numpy as jnp

from transformer_jax.model.transformer import Transformer


def compiler_options(model: Transformer) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if jax.default_backend() != "cpu":
        return options
    if model.remat:
        # The default order recomputes every layer early, so rematerialisation would save nothing.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if model.dtype == jnp.float32 and platform.machine() == "x86_64":
        # Leaves products to Eigen, whose small ones are faster and run beside other work.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    return {name: value for name, value in options.items() if _is_accepted(name, value)}


def _is_accepted(name: str, value: str) -> bool:
    """XLA's options come and go between versions."""
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
