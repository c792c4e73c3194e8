"""Arranging the devices in a mesh, so that the axes that talk most get the fastest links."""

import contextlib
import math

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from transformer_jax.errors import InputError
from transformer_jax.ops.mesh_axes import BATCH_AXES, TENSOR_AXIS
from transformer_jax.runtime.axis_types import auto_mesh


def make_mesh(data: int | None = None, fsdp: int = 1, tensor: int = 1) -> Mesh:
    """A mesh over all devices of all hosts. Unset, `data` takes the devices that the other axes leave.

    Over several GPU hosts or TPU slices, `data` spans them first and `fsdp` next; `tensor` stays inside one.
    """
    return mesh_over(jax.devices()[: jax.device_count()], data, fsdp, tensor)


def mesh_over(devices: list, data: int | None = None, fsdp: int = 1, tensor: int = 1) -> Mesh:
    if min(1 if data is None else data, fsdp, tensor) < 1:
        raise InputError("mesh.data, mesh.fsdp and mesh.tensor must each be at least 1")
    data = data or max(1, len(devices) // (fsdp * tensor))
    if data * fsdp * tensor != len(devices):
        raise InputError(
            f"mesh.data x mesh.fsdp x mesh.tensor is {data} x {fsdp} x {tensor} = {data * fsdp * tensor}, "
            f"but it must equal the number of devices, {len(devices)}"
        )
    # XLA gives each GPU host a slice of its own.
    slice_of = [getattr(device, "slice_index", 0) for device in devices]
    sizes, slices = {slice_of.count(index) for index in slice_of}, len(set(slice_of))
    if len(sizes) > 1:
        raise InputError(f"every host or slice must have as many devices, but they have {sorted(sizes)}")
    if min(sizes) % tensor:
        raise InputError(f"mesh.tensor ({tensor}) must divide the {min(sizes)} devices of one host or slice")
    if slices == 1:
        grid = mesh_utils.create_device_mesh((data, fsdp, tensor), devices, allow_split_physical_axes=True)
    else:
        across = (math.gcd(data, slices), slices // math.gcd(data, slices), 1)
        inside = (data // across[0], fsdp // across[1], tensor)
        grid = mesh_utils.create_hybrid_device_mesh(inside, across, devices, allow_split_physical_axes=True)
    return Mesh(grid, (*BATCH_AXES, TENSOR_AXIS), axis_types=(AxisType.Auto,) * 3)


def traced_on(mesh: Mesh | None) -> contextlib.AbstractContextManager:
    """Inside, attention kernels and the loss see the mesh, and split their work over it."""
    if mesh is None:
        return contextlib.nullcontext()
    context = jax.sharding.get_abstract_mesh()
    if context.manual_axes:
        raise InputError("inside shard_map the work is already split over the devices, so pass no mesh")
    if not context.empty and context.size != mesh.size:
        raise InputError(
            f"the mesh has {mesh.size} device(s), but jax.set_mesh has set one of {context.size}; use one mesh for both"
        )
    return jax.sharding.use_abstract_mesh(auto_mesh(mesh).abstract_mesh)
