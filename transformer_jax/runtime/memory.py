"""Device memory: how much a compiled step needs, how much there is, and clear errors when it runs out."""

import contextlib
import math
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from transformer_jax.errors import InputError
from transformer_jax.runtime import hosts

_MEMORY_HINT = "lower training.micro_batch_tokens or training.batch_tokens, set training.remat=true, or raise mesh.fsdp"

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def bytes_needed(compiled: jax.stages.Compiled, at_once: int = 1) -> int:
    """The peak memory on each device of so many calls of a compiled function, including the arguments they share."""
    sizes: Any = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + at_once * (outputs + sizes.temp_size_in_bytes)


def bytes_per_device(tree: Any) -> int:
    """The size of one shard of every leaf. The leaves are arrays or `ShapeDtypeStruct`s with shardings."""
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def bytes_available() -> float | None:
    """The memory of the smallest device of any host, so that all hosts decide alike. All hosts must call this."""
    pages = hosts.global_min(math.ceil((_local_device_bytes() or 0) / 2**16))
    return pages * 2**16 or None


def free_bytes(device: jax.Device) -> float | None:
    """The memory that JAX's allocator has left on an accelerator. None on a CPU."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None


def is_out_of_memory(error: BaseException) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def _local_device_bytes() -> float | None:
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    texts = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    limits += [int(text) for text in texts if text.isdigit()]
    return min(limit for limit in limits if limit > 0) / jax.local_device_count()


def check_memory(needed: int, what: str = "a step", hint: str = _MEMORY_HINT) -> None:
    """Raises if `needed` bytes do not fit. On a CPU, the system would otherwise kill the process silently."""
    available = bytes_available()
    if available and needed > available:
        raise InputError(
            f"{what} needs {needed / 1e9:.1f} GB of memory on each device, which has {available / 1e9:.1f}; {hint}"
        )


@contextlib.contextmanager
def explain_runtime_errors() -> Iterator[None]:
    """Turns XLA's out-of-memory errors and failed collectives into messages that name the fix."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise InputError(f"the device ran out of memory; {_MEMORY_HINT}") from error
        is_nccl = "NCCL" in str(error)
        if not (is_nccl or "Gloo" in str(error)):
            raise
        # A dead process is only one cause: NCCL also fails on too little shared memory, or on a wrong driver.
        hints = ["if another process has died, start all again to resume"] * (jax.process_count() > 1)
        hints += ["NCCL_DEBUG=WARN makes NCCL print the cause"] * is_nccl
        raise ConnectionError("; ".join([f"communication between devices failed ({error})", *hints])) from error
