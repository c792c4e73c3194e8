"""Running on several hosts: joining the cluster, agreeing on values, and stopping together.

Process 0 is the leader, which alone writes the run folder. The functions that exchange values are collectives: every
process must call them, in the same order. With a single process they communicate nothing.
"""

import contextlib
import json
import os
import re
import signal
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer_jax.errors import InputError


def join_cluster(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """If all three arguments are None, JAX detects them from Slurm, Open MPI, Kubernetes or a TPU VM."""
    # JAX's preemption service stops at one exact step, which a run may already have passed. `StopRequests` replaces it.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator is None and num_processes is None and process_id is None:
        gpus = _local_device_ids()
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
        # By default JAX listens on every interface, which processes on one machine do not need.
        coordinator_bind_address=coordinator if host == "localhost" or host.startswith("127.") else None,
    )


def _local_device_ids() -> list[int] | None:
    """The GPUs of this Slurm or Open MPI task. An empty list means all of them, and None lets JAX choose.

    JAX chooses the one GPU whose index is the task's rank on its node. That wastes GPUs if a task has several, and
    fails if the launcher shows each task only its share.
    """
    if "JAX_LOCAL_DEVICE_IDS" in os.environ or not (rank_and_tasks := _local_rank_and_tasks()):
        return None
    rank, tasks = rank_and_tasks
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not visible_ids:
        return [] if tasks == 1 else None
    visible = len(visible_ids.split(","))
    if visible in (1, _slurm_gpus_per_task()):  # The launcher has already divided the GPUs.
        return list(range(visible))
    if visible % tasks:
        raise InputError(
            f"the {visible} visible GPUs cannot be divided evenly among this node's {tasks} tasks; "
            "start one task for each node or for each GPU, or set JAX_LOCAL_DEVICE_IDS for each task"
        )
    per_task = visible // tasks
    return list(range(rank * per_task, (rank + 1) * per_task))


def _local_rank_and_tasks() -> tuple[int, int] | None:
    """Open MPI takes precedence, as in JAX: inside a Slurm job, its processes inherit another task's variables."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]), int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in os.environ:
        return None
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])  # Such as "4(x2),3".
    tasks_per_node = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
    return int(os.environ["SLURM_LOCALID"]), tasks_per_node[int(os.environ["SLURM_NODEID"])]


def _slurm_gpus_per_task() -> int | None:
    """The count may follow a GPU type, as in "a100:2" and "cpu=8,gres/gpu:a100=2"."""
    resources = f"{os.environ.get('SLURM_TRES_PER_TASK', '')},gpu:{os.environ.get('SLURM_GPUS_PER_TASK', '')}"
    match = re.search(r"gpu(?::[^,]+)?[:=](\d+)(?:,|$)", resources)
    return int(match[1]) if match else None


# Agreeing on values.


def is_leader() -> bool:
    return jax.process_index() == 0


def broadcast_flag(flag: bool) -> bool:
    """The leader's flag, in every process. The other processes may not see the leader's files."""
    return bool(multihost_utils.broadcast_one_to_all(flag)) if jax.process_count() > 1 else flag


def global_max(value: int) -> int:
    """The maximum over all processes. The values must fit in 32 bits."""
    return int(multihost_utils.process_allgather(np.int32(value)).max()) if jax.process_count() > 1 else int(value)


def global_min(value: int) -> int:
    return -global_max(-value)


def barrier() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("transformer_jax")


def all_gather(value: Any) -> list:
    """Every process's JSON-serializable value, in process order."""
    if jax.process_count() == 1:
        return [value]
    encoded = json.dumps(value).encode()
    padded = np.frombuffer(encoded.ljust(global_max(len(encoded))), np.uint8)
    return [json.loads(text.tobytes()) for text in multihost_utils.process_allgather(padded)]


def require_agreement(fingerprint: str, what: str) -> None:
    if len(set(all_gather(fingerprint))) > 1:
        raise InputError(f"the processes differ in their {what}")


def any_error(message: str | None) -> str | None:
    """Returns an error message in every process if any process passes one, so that all can fail together."""
    return (message or "it failed on another host") if global_max(message is not None) else None


def run_on_leader(action: Callable[[], Any]) -> Any:
    """Runs `action` on the leader alone. Every process gets its JSON-serializable result, or raises if it fails."""
    result, failure = None, None
    try:
        result = action() if is_leader() else None
    except Exception as error:  # Cloud storage clients raise many exception types.
        failure = error
    result, message, is_input_error = all_gather([result, failure and str(failure), isinstance(failure, InputError)])[0]
    if message is not None:
        raise failure or (InputError if is_input_error else OSError)(message)
    return result


def delayed_global_max(mesh: Mesh) -> Callable[[int], int]:
    """A non-blocking `global_max`: each call returns the maximum of the values passed to the previous call.

    With a single process there is no delay.
    """
    if jax.process_count() == 1:
        return lambda value: value
    one_per_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    maximum = jax.jit(jax.numpy.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
    pending: jax.Array | int = 0

    def exchange(value: int) -> int:
        nonlocal pending
        values = jax.make_array_from_callback((mesh.size,), one_per_device, lambda _: np.array([value], np.int32))
        previous, pending = pending, maximum(values)
        return int(previous)

    return exchange


class StopRequests(contextlib.ExitStack):
    """Defers SIGTERM and Ctrl-C, so that all processes can save a checkpoint and stop at the same step.

    Signals are deferred from `listen` until the `with` block ends. A second Ctrl-C interrupts at once.
    """

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self._received: list[int] = []
        self._global_max = delayed_global_max(mesh)

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.callback(signal.signal, number, signal.signal(number, self._handle))

    def signal(self) -> int | None:
        """The signal that any process has received, if there is one. Every process must call this at every step."""
        return self._global_max(self._received[0] if self._received else 0) or None

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(number)
