"""The mesh's axes, as an operation sees them while it is traced."""

import math

import jax

BATCH_AXES = ("data", "fsdp")
TENSOR_AXIS = "tensor"


def axes_that_split(axes: tuple[str, ...], *sizes: int) -> tuple[str, ...]:
    """Those of `axes` that the current mesh has, if together they divide each of `sizes`; else none."""
    mesh = jax.sharding.get_abstract_mesh()
    present = tuple(axis for axis in axes if axis in mesh.auto_axes)
    return () if any(size % device_count(present) for size in sizes) else present


def device_count(axes: tuple[str, ...]) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)
