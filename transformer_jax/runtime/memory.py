"""What a compiled step takes on a device, and what to tell the user when it does not fit."""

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


def bytes_needed(compiled: Any) -> int:
    """What a compiled function takes on each device, its arguments included."""
    sizes = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + outputs + sizes.temp_size_in_bytes


def bytes_on_a_device(tree: Any) -> int:
    """Of arrays, or their shapes, that have shardings."""
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def bytes_available() -> float | None:
    """On the smallest device of any host, so that all decide alike. With several hosts, all must call it."""
    pages = hosts.smallest(math.ceil((_bytes_on_own_device() or 0) / 2**16))
    return pages * 2**16 or None


def free_bytes(device: Any) -> float | None:
    """What JAX's allocator has left on an accelerator."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None


def is_exhaustion(error: BaseException) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def _bytes_on_own_device() -> float | None:
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    texts = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    limits += [int(text) for text in texts if text.isdigit()]
    return min(limit for limit in limits if limit > 0) / jax.local_device_count()


def check_memory(needed: int, what: str = "a step", hint: str = _MEMORY_HINT) -> None:
    """Refuses what cannot fit. On a CPU, the system would kill the process without a word."""
    available = bytes_available()
    if available and needed > available:
        raise InputError(
            f"{what} needs {needed / 1e9:.1f} GB of memory on each device, which has {available / 1e9:.1f}; {hint}"
        )


@contextlib.contextmanager
def explained_failures() -> Iterator[None]:
    """Turns the runtime's errors for want of memory, and for failed collectives, into messages that name the fix."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if is_exhaustion(error):
            raise InputError(f"the device ran out of memory; {_MEMORY_HINT}") from error
        is_nccl = "NCCL" in str(error)
        if not (is_nccl or "Gloo" in str(error)):
            raise
        # A dead process is one cause of many: NCCL also fails for want of shared memory, or on a wrong driver.
        hints = ["if another process has died, start all again to resume"] * (jax.process_count() > 1)
        hints += ["NCCL_DEBUG=WARN makes NCCL print the cause"] * is_nccl
        raise ConnectionError("; ".join([f"communication between devices failed ({error})", *hints])) from error
