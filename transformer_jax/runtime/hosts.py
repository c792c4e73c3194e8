"""Starting and stopping several processes together, through JAX's distributed runtime."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

from transformer_jax.errors import InputError


def join_cluster(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """With no arguments, JAX finds them out from Slurm, Open MPI, Kubernetes or a TPU VM."""
    if coordinator is None and num_processes is None and process_id is None:
        try:
            return jax.distributed.initialize()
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


def require_agreement(fingerprint: str, what: str) -> None:
    if jax.process_count() > 1:
        everyone = multihost_utils.process_allgather(jax.numpy.array(list(bytes.fromhex(fingerprint))))
        if (everyone != everyone[0]).any():
            raise InputError(f"the processes differ in their {what}")


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], int | None]]:
    """Yields `stop_signal(step)`: the SIGTERM or SIGINT that has come, at the same step in all processes.

    It must be called at every step. A second Ctrl-C interrupts at once.
    """
    received: list[int] = []
    several = jax.process_count() > 1

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if several:
            os.kill(os.getpid(), signal.SIGTERM)  # JAX's runtime catches this one and tells every process.

    def stop_signal(step: int) -> int | None:
        if several:
            return signal.SIGTERM if multihost_utils.reached_preemption_sync_point(step) else None
        return received[0] if received else None

    numbers = [signal.SIGINT] if several else [signal.SIGINT, signal.SIGTERM]
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if on_main_thread}
    try:
        yield stop_signal
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
