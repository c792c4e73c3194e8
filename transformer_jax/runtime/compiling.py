"""Compiler settings for training: XLA's options, and when JAX's compilation cache is safe."""

import contextlib
import functools
import platform
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache

from transformer_jax.model.base import Model
from transformer_jax.runtime.precision import dtypes_of


@contextlib.contextmanager
def no_cache_across_gpu_processes() -> Iterator[None]:
    """Turns JAX's persistent compilation cache off, in every thread, if several processes use GPUs.

    XLA divides a program's autotuning among the processes, and each waits for the others' results. One that finds
    the program in its cache never sends any, and only process 0 writes the cache. Autotuning apart is no way out:
    processes that choose different kernels can order their collectives differently, which hangs too.
    """
    if jax.process_count() == 1 or jax.default_backend() != "gpu":
        yield
        return

    def enable(value: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", value)
        compilation_cache.reset_cache()  # JAX reads the setting only at its first compilation.

    before = jax.config.values["jax_enable_compilation_cache"]
    enable(False)
    try:
        yield
    finally:
        enable(before)


def compiler_options(model: Model, *, in_threads: bool = False) -> dict[str, Any]:
    """`in_threads` is for a program that runs in several threads at once, each on its own micro-batch."""
    options: dict[str, Any] = {}
    if jax.default_backend() != "cpu":
        return options
    if in_threads or getattr(model, "remat", False):
        # The default order spends memory to keep cores busy. It would recompute every rematerialized layer early.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if not in_threads and dtypes_of(model)[0] == jnp.float32 and platform.machine() == "x86_64":
        # Leaves matmuls to Eigen, whose small matmuls run beside other work. In threads, the default is faster.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    return {name: value for name, value in options.items() if _is_accepted(name, value)}


def compile_copies(lowered: jax.stages.Lowered, options: dict[str, Any], count: int) -> list[jax.stages.Compiled]:
    """A separate executable for each of `count` threads.

    Threads that share one make XLA allocate lasting state whenever two of them meet in the same matmul. That state
    lands next to the step's buffers and keeps malloc from reusing them, so the heap grows for hundreds of steps.
    """
    # JAX returns the same executable for the same options. This one has no effect, and the persistent cache ignores it.
    return [lowered.compile(options | {"xla_dump_max_hlo_modules": str(index)}) for index in range(count)]


@functools.cache
def _is_accepted(name: str, value: str) -> bool:
    """XLA's options come and go between versions."""
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
