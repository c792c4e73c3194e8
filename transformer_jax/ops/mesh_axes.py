"""Which mesh axes shard the batch, and which of them an operation can use while it is traced."""

import math
from collections.abc import Iterable

import jax
from jax.sharding import AbstractMesh, Mesh

BATCH_AXES = ("data", "fsdp")
TENSOR_AXIS = "tensor"


def batch_axes(mesh: Mesh | AbstractMesh) -> tuple[str, ...]:
    """Every axis but `tensor`, with `data` and `fsdp` first."""
    others = (axis for axis in mesh.axis_names if axis not in (*BATCH_AXES, TENSOR_AXIS))
    return *(axis for axis in BATCH_AXES if axis in mesh.axis_names), *others


def dividing_axes(mesh: Mesh | AbstractMesh, axes: Iterable[str], *sizes: int) -> tuple[str, ...]:
    """Takes each of `axes` in turn, if the mesh has it and the devices so far still divide each of `sizes`."""
    taken, devices = [], 1
    for axis in axes:
        if axis in mesh.shape and not any(size % (devices * mesh.shape[axis]) for size in sizes):
            taken.append(axis)
            devices *= mesh.shape[axis]
    return tuple(taken)


def axes_that_split(axes: tuple[str, ...], *sizes: int) -> tuple[str, ...]:
    """`dividing_axes` of the current mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    return dividing_axes(mesh, (axis for axis in axes if axis in mesh.auto_axes), *sizes)


def axes_that_split_rows(rows: int) -> tuple[str, ...]:
    return axes_that_split(batch_axes(jax.sharding.get_abstract_mesh()), rows)


def device_count(axes: tuple[str, ...]) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)
