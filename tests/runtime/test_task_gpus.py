"""The GPUs that each task of a cluster job takes. No cluster is joined."""

import os
from unittest import mock

import jax
import pytest

import transformer_jax as tj
from transformer_jax.runtime import hosts

EIGHT = "0,1,2,3,4,5,6,7"


def slurm(tasks, rank, visible=None, node=0, **others):
    place = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(rank), "SLURM_NODEID": str(node)}
    return place | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {}) | others


def gpus_taken(environment):
    with (
        mock.patch.object(os, "environ", environment),
        mock.patch.object(jax.config, "update"),
        mock.patch.object(jax.distributed, "initialize") as initialize,
    ):
        hosts.join_cluster(None, None, None)
    return initialize.call_args.kwargs["local_device_ids"]


JOBS = {
    "a task for each node": (slurm("1(x2)", 0, EIGHT, node=1), list(range(8))),
    "a task for each GPU": (slurm("8(x2)", 5, EIGHT), [5]),
    "two tasks share a node": (slurm("8(x2),2", 1, EIGHT, node=2), [4, 5, 6, 7]),
    "--gpus-per-task=1": (slurm("8", 5, "5", SLURM_GPUS_PER_TASK="1"), [0]),
    "--gpu-bind=single:1": (slurm("8", 5, "GPU-8932f937"), [0]),
    "--gpus-per-task=a100:2": (slurm("2", 1, "2,3", SLURM_GPUS_PER_TASK="a100:2"), [0, 1]),
    "--tres-per-task": (slurm("2", 1, "0,1", SLURM_TRES_PER_TASK="cpu=8,gres/gpu:h100=2"), [0, 1]),
    "--cpus-per-task": (slurm("2", 1, "0,1", SLURM_TRES_PER_TASK="cpu=2"), [1]),
    "--gpus-per-task=1 --gpu-bind=none": (slurm("4", 3, "0,1,2,3", SLURM_GPUS_PER_TASK="1"), [3]),
    "AMD": (slurm("1", 0, ROCR_VISIBLE_DEVICES="0,1"), [0, 1]),
    "unlisted GPUs and one task": (slurm("1(x4)", 0), []),
    "unlisted GPUs and several tasks": (slurm("8", 3), None),
    "the user's choice": (slurm("1", 0, EIGHT, JAX_LOCAL_DEVICE_IDS="2"), None),
    "mpirun inside a Slurm job": (
        slurm("1", 0, EIGHT, OMPI_COMM_WORLD_LOCAL_RANK="3", OMPI_COMM_WORLD_LOCAL_SIZE="4"),
        [6, 7],
    ),
    "another kind of cluster": ({"CUDA_VISIBLE_DEVICES": EIGHT}, None),
}


@pytest.mark.parametrize(("environment", "expected"), JOBS.values(), ids=JOBS)
def test_a_task_takes_its_share_of_the_gpus_that_it_sees(environment, expected):
    assert gpus_taken(environment) == expected


@pytest.mark.parametrize("tasks", ["3", "16"])
def test_gpus_that_do_not_divide_among_the_tasks_are_refused(tasks):
    with pytest.raises(tj.InputError, match=f"8 visible GPUs .* {tasks} tasks; start one task for each node"):
        gpus_taken(slurm(tasks, 0, EIGHT))
