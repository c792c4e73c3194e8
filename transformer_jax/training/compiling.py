"""Compiling a run's step for each shape of its batches, and checking that it fits in memory."""

import contextlib
import dataclasses
import platform
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from transformer_jax.data.batches import Batch
from transformer_jax.errors import InputError
from transformer_jax.model.transformer import Transformer
from transformer_jax.training.feed import Feed
from transformer_jax.training.step import TrainState

_MEMORY_HINT = "lower training.micro_batch_tokens or training.batch_tokens, set training.remat=true, or raise mesh.fsdp"

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    """A program for each shape of the batches."""

    programs: dict[tuple[int, ...], Any]

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, jax.Array]]:
        return self.programs[batch.tgt.shape](state, batch)

    @property
    def bytes_needed(self) -> int:
        return max(map(bytes_needed, self.programs.values()))


def compile_step(step: Any, model: Transformer, like: TrainState, feed: Feed) -> CompiledStep:
    """`step` of `make_train_step`, ready for every batch of `feed` and for states such as `like`."""
    programs = {}
    for batch in map(feed.abstract_batch, feed.batcher.shapes):
        program = programs[batch.tgt.shape] = step.lower(like, batch).compile(compiler_options(model))
        check_memory(bytes_needed(program))
    return CompiledStep(programs)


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


def bytes_available() -> float | None:
    """On each device."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    texts = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    limits += [int(text) for text in texts if text.isdigit()]
    return min(limit for limit in limits if limit > 0) / jax.local_device_count()


def check_memory(needed: int) -> None:
    """Refuses a step that cannot fit. On a CPU, the system would kill the process without a word."""
    available = bytes_available()
    if available and needed > available:
        raise InputError(
            f"a step needs {needed / 1e9:.1f} GB of memory on each device, which has {available / 1e9:.1f}; "
            + _MEMORY_HINT
        )


@contextlib.contextmanager
def explained_failures() -> Iterator[None]:
    """Turns the runtime's errors for want of memory, or of another process, into messages that name the mend."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise InputError(
                f"the device ran out of memory; {_MEMORY_HINT}; if it was validating, lower validation.batch_size"
            ) from error
        if any(library in str(error) for library in ("Gloo", "NCCL")):
            raise ConnectionError(f"lost contact with another process; start all again to resume ({error})") from error
        raise
