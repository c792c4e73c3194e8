"""Compiling a train step for each shape of its batches, with what XLA is told beyond its defaults."""

import contextlib
import platform
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache

from transformer_jax.progress import log
from transformer_jax.runtime import memory

_MANY_SHAPES = 16


class CompiledStep:
    """A step of `make_train_step`, for states such as `like`. A new shape of batch is compiled when it first comes."""

    def __init__(self, step: Any, model: Any, like: Any) -> None:
        self.like, self._step, self._options = like, step, compiler_options(model)
        self._programs: dict[tuple, Any] = {}

    def __call__(self, state: Any, batch: Any) -> tuple[Any, dict[str, jax.Array]]:
        return self.program_for(batch)(state, batch)

    def compile(self, batch: Any) -> Any:
        """`batch` may hold only shapes and shardings."""
        return self._step.lower(self.like, batch).compile(self._options)

    def program_for(self, batch: Any) -> Any:
        if _shapes(batch) not in self._programs:
            self.keep(batch, self.compile(batch))
        return self._programs[_shapes(batch)]

    def keep(self, batch: Any, program: Any) -> None:
        memory.check_memory(memory.bytes_needed(program))
        self._programs[_shapes(batch)] = program
        if len(self._programs) == _MANY_SHAPES:
            log.warning("the batches have had %d shapes, and each is compiled; pad them to a few", _MANY_SHAPES)

    @property
    def bytes_needed(self) -> int:
        return max(map(memory.bytes_needed, self._programs.values()), default=0)


def _shapes(batch: Any) -> tuple:
    arrays, structure = jax.tree.flatten(batch)
    return structure, *((array.shape, array.dtype) for array in arrays)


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


def compiler_options(model: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if jax.default_backend() != "cpu":
        return options
    if getattr(model, "remat", False):
        # The default order recomputes every layer early, so rematerialisation would save nothing.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if getattr(model, "dtype", jnp.float32) == jnp.float32 and platform.machine() == "x86_64":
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
