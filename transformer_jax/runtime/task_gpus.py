"""Which of a node's GPUs belong to this task of a Slurm or Open MPI job.

By itself, JAX takes the one GPU whose number is the task's rank on its node. That leaves GPUs idle if a task has
several, and names a GPU that the task cannot see if the launcher shows each task only its share.
"""

import os
import re

from transformer_jax.errors import InputError


def local_device_ids() -> list[int] | None:
    """The argument of `jax.distributed.initialize`, where an empty list means all GPUs and None leaves it to JAX."""
    if "JAX_LOCAL_DEVICE_IDS" in os.environ or not (place := _rank_and_tasks_on_this_node()):
        return None
    rank, tasks = place
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not listed:
        return [] if tasks == 1 else None
    visible = len(listed.split(","))
    if visible in (1, _gpus_per_task()):  # The launcher has already divided them.
        return list(range(visible))
    if visible % tasks:
        raise InputError(
            f"the {visible} visible GPUs cannot be divided evenly among this node's {tasks} tasks; "
            "start one task for each node or for each GPU, or set JAX_LOCAL_DEVICE_IDS for each task"
        )
    share = visible // tasks
    return list(range(rank * share, (rank + 1) * share))


def _rank_and_tasks_on_this_node() -> tuple[int, int] | None:
    """Open MPI comes first, as in JAX: inside a Slurm job, its processes inherit the variables of another task."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]), int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in os.environ:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])  # Such as "4(x2),3".
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return int(os.environ["SLURM_LOCALID"]), tasks[int(os.environ["SLURM_NODEID"])]


def _gpus_per_task() -> int | None:
    """Slurm's `--gpus-per-task`. The count may follow a type, as in "a100:2" and "cpu=8,gres/gpu:a100=2"."""
    given = f"{os.environ.get('SLURM_TRES_PER_TASK', '')},gpu:{os.environ.get('SLURM_GPUS_PER_TASK', '')}"
    found = re.search(r"gpu(?::[^,]+)?[:=](\d+)(?:,|$)", given)
    return int(found[1]) if found else None
