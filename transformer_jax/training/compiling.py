"""Compiling a run's step for each shape of its batches, and checking that it fits in memory."""

import platform
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from transformer_jax.errors import InputError
from transformer_jax.model.transformer import Transformer
from transformer_jax.training.feed import Feed
from transformer_jax.training.step import TrainState

MEMORY_HINT = "lower training.micro_batch_tokens or training.batch_tokens, set training.remat=true, or raise mesh.fsdp"

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def compile_step(step: Any, model: Transformer, like: TrainState, feed: Feed) -> Callable:
    """`step` of `make_train_step`, ready for every batch of `feed` and for states such as `like`."""
    programs = {}
    for batch in map(feed.abstract_batch, feed.batcher.shapes):
        program = programs[batch.tgt.shape] = step.lower(like, batch).compile(compiler_options(model))
        check_memory(bytes_needed(program))
    return lambda state, batch: programs[batch.tgt.shape](state, batch)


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


def bytes_needed(compiled: Any) -> int:
    """What a compiled function takes on each device, its arguments included."""
    sizes = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + outputs + sizes.temp_size_in_bytes


def check_memory(needed: int) -> None:
    """Refuses a step that cannot fit. On a CPU, the system would kill the process without a word."""
    device = jax.local_devices()[0]
    available = (device.memory_stats() or {}).get("bytes_limit")
    if device.platform == "cpu":
        limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
        limits += [
            int(text) for path in _CONTAINER_LIMITS if path.exists() and (text := path.read_text()).strip().isdigit()
        ]
        available = min(limit for limit in limits if limit > 0) / jax.local_device_count()
    if available and needed > available:
        raise InputError(
            f"a step needs {needed / 1e9:.1f} GB of memory on each device, which has {available / 1e9:.1f}; "
            + MEMORY_HINT
        )
