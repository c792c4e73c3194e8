"""Starting and stopping several processes together, through JAX's distributed runtime."""

import contextlib
import json
import signal
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer_jax.errors import InputError
from transformer_jax.runtime.task_gpus import local_device_ids


def join_cluster(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """With no arguments, JAX finds them out from Slurm, Open MPI, Kubernetes or a TPU VM."""
    # That service stops at one exact step, which a run may have passed already. `StopRequests` takes its place.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator is None and num_processes is None and process_id is None:
        gpus = local_device_ids()
        try:
            return jax.distributed.initialize(local_device_ids=gpus)
        except ValueError as error:
            raise InputError("found no cluster; pass --coordinator, --num-processes and --process-id") from error
    if coordinator is None or num_processes is None or process_id is None:
        raise InputError("--coordinator, --num-processes and --process-id go together")
    if not 0 <= process_id < num_processes:
        raise InputError(f"--process-id must be from 0 to {num_processes - 1}, not {process_id}")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdigit()):
        raise InputError(f"--coordinator must be HOST:PORT, not {coordinator!r}")
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        # JAX would listen on every interface, which processes on one machine do not need.
        coordinator_bind_address=coordinator if host == "localhost" or host.startswith("127.") else None,
    )


def is_leader() -> bool:
    """Whether this is the one process that writes the run folder."""
    return jax.process_index() == 0


def leader_says(answer: bool) -> bool:
    """Process 0's answer, in every process: the others may not see its files."""
    return bool(multihost_utils.broadcast_one_to_all(answer)) if jax.process_count() > 1 else answer


def largest(value: int) -> int:
    """Of all processes' values, which must fit 32 bits."""
    return int(multihost_utils.process_allgather(np.int32(value)).max()) if jax.process_count() > 1 else int(value)


def smallest(value: int) -> int:
    return -largest(-value)


def from_each(value: Any) -> list:
    """Every process's JSON value, in their order."""
    if jax.process_count() == 1:
        return [value]
    own = json.dumps(value).encode()
    padded = np.frombuffer(own.ljust(largest(len(own))), np.uint8)
    return [json.loads(text.tobytes()) for text in multihost_utils.process_allgather(padded)]


def any_reason(reason: str | None) -> str | None:
    """If one process has a reason not to do something, all get one."""
    return (reason or "it failed on another host") if largest(reason is not None) else None


def on_the_leader(action: Callable[[], Any]) -> Any:
    """Process 0 runs it. Every process waits, gets its JSON result, and fails if it fails."""
    result, failure = None, None
    try:
        result = action() if is_leader() else None
    except Exception as error:  # A bucket's client raises types of its own.
        failure = error
    result, reason, is_refusal = from_each([result, failure and str(failure), isinstance(failure, InputError)])[0]
    if reason is not None:
        raise failure or (InputError if is_refusal else OSError)(reason)
    return result


def require_agreement(fingerprint: str, what: str) -> None:
    if jax.process_count() > 1:
        everyone = multihost_utils.process_allgather(jax.numpy.array(list(bytes.fromhex(fingerprint))))
        if (everyone != everyone[0]).any():
            raise InputError(f"the processes differ in their {what}")


class StopRequests(contextlib.ExitStack):
    """From `listen` to the end of its `with`, SIGTERM and Ctrl-C are only noted. A second Ctrl-C interrupts at once."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self._received: list[int] = []
        self._agreed = delayed_maximum(mesh)

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.callback(signal.signal, number, signal.signal(number, self._note))

    def signal(self) -> int | None:
        """The one that has come, at the same call in all processes. It must be called at every step."""
        return self._agreed(self._received[0] if self._received else 0) or None

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(number)


def delayed_maximum(mesh: Mesh) -> Callable[[int], int]:
    """Each call gives the largest number that any process gave to the call before, so it never holds the devices up.

    One process alone gets its own number back at once.
    """
    if jax.process_count() == 1:
        return lambda number: number
    one_each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    maximum = jax.jit(jax.numpy.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
    coming: jax.Array | int = 0

    def agreed(number: int) -> int:
        nonlocal coming
        numbers = jax.make_array_from_callback((mesh.size,), one_each, lambda _: np.array([number], np.int32))
        last, coming = coming, maximum(numbers)
        return int(last)

    return agreed
