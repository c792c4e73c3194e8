"""Device meshes: building one, and working with the user's, whose axes may be Auto, Explicit or Manual.

The model leaves the sharding of its activations to XLA, which needs Auto axes. All computation therefore happens on
the Auto version of a mesh, which has the same devices and axis names. Arrays move between the versions without a copy.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from transformer_jax.errors import InputError
from transformer_jax.ops.mesh_axes import BATCH_AXES, TENSOR_AXIS

Tree = TypeVar("Tree")
AnyMesh = TypeVar("AnyMesh", bound=Mesh | AbstractMesh)


def make_mesh(*, data: int | None = None, fsdp: int = 1, tensor: int = 1) -> Mesh:
    """Returns a mesh with the axes `data`, `fsdp` and `tensor` over all devices of all hosts.

    By default, `data` takes all the devices that the other two axes leave. With several GPU hosts or TPU slices,
    `tensor` stays within one of them, because it needs the fastest links; `data` crosses them first, and then `fsdp`.
    """
    return mesh_from_devices(jax.devices()[: jax.device_count()], data, fsdp, tensor)


def mesh_from_devices(devices: Sequence[jax.Device], data: int | None = None, fsdp: int = 1, tensor: int = 1) -> Mesh:
    if min(1 if data is None else data, fsdp, tensor) < 1:
        raise InputError("mesh.data, mesh.fsdp and mesh.tensor must each be at least 1")
    data = data or max(1, len(devices) // (fsdp * tensor))
    if data * fsdp * tensor != len(devices):
        raise InputError(
            f"mesh.data x mesh.fsdp x mesh.tensor is {data} x {fsdp} x {tensor} = {data * fsdp * tensor}, "
            f"but it must equal the number of devices, {len(devices)}"
        )
    # XLA treats each GPU host as one slice.
    slice_indices = [getattr(device, "slice_index", 0) for device in devices]
    slice_sizes, num_slices = {slice_indices.count(index) for index in slice_indices}, len(set(slice_indices))
    if len(slice_sizes) > 1:
        raise InputError(f"every host or slice must have as many devices, but they have {sorted(slice_sizes)}")
    if min(slice_sizes) % tensor:
        raise InputError(f"mesh.tensor ({tensor}) must divide the {min(slice_sizes)} devices of one host or slice")
    if num_slices == 1:
        grid = mesh_utils.create_device_mesh((data, fsdp, tensor), devices, allow_split_physical_axes=True)
    else:
        across = (math.gcd(data, num_slices), num_slices // math.gcd(data, num_slices), 1)
        within = (data // across[0], fsdp // across[1], tensor)
        grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    return Mesh(grid, (*BATCH_AXES, TENSOR_AXIS), axis_types=(AxisType.Auto,) * 3)


def axes_of(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`, which is None, an axis name or a tuple of names."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


# The context mesh, which `jax.set_mesh` sets.


def context_mesh() -> Mesh | None:
    """The mesh of `jax.set_mesh`, if there is one. Call this outside `jit`."""
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


@contextlib.contextmanager
def no_context_mesh() -> Iterator[None]:
    """Suspends the caller's `jax.set_mesh`, for code that shards its arrays itself. Also works as a decorator."""
    with contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None):
        yield


def use_auto_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager:
    """A context for tracing, in which the attention kernels and the loss see `mesh` and shard their work over it."""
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


def with_concrete_mesh(shapes: Tree) -> Tree:
    """Moves the abstract shardings that `jax.eval_shape` returns to the context mesh, or drops them if none is set."""

    def concretize(shape: Any) -> Any:
        sharding = shape.sharding if isinstance(shape, jax.ShapeDtypeStruct) else None
        if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)):
            return shape
        mesh = context_mesh()
        concrete = mesh and NamedSharding(mesh, sharding.spec)
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=concrete, weak_type=shape.weak_type)

    return jax.tree.map(concretize, shapes)


# Converting between Explicit and Auto axes.


def auto_mesh(mesh: AnyMesh) -> AnyMesh:
    """`mesh` with all its axes made Auto."""
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise InputError(f"mesh must be a jax.sharding.Mesh, as make_mesh returns, not {mesh!r:.80}")
    if set(mesh.axis_types) <= {AxisType.Auto}:
        return mesh
    return cast(AnyMesh, mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names)))


def mesh_for_arrays(mesh: AnyMesh) -> AnyMesh:
    """The Auto version of `mesh`, except under `jax.set_mesh(mesh)`, where JAX accepts no other version."""
    auto = auto_mesh(mesh)
    return mesh if mesh.explicit_axes and mesh.abstract_mesh == jax.sharding.get_abstract_mesh() else auto


def on_auto_mesh(tree: Tree) -> Tree:
    """Moves every array that is on Explicit axes to the Auto version of its mesh. Call this outside `jit`."""

    def move(array: Any) -> Any:
        sharding = array.sharding if isinstance(array, jax.Array) and _is_explicit(array) else None
        if not isinstance(sharding, NamedSharding):
            return array
        return jax.device_put(array, sharding.update(mesh=auto_mesh(sharding.mesh)))

    return jax.tree.map(move, tree)


def as_auto(tree: Tree) -> Tree:
    """Removes the Explicit axes from the arrays' types, without moving data. Call this inside `use_auto_mesh`."""
    return jax.tree.map(lambda x: jax.sharding.reshard(x, PartitionSpec()) if _is_explicit(x) else x, tree)


def as_explicit(tree: Tree, shardings: Any, mesh: AbstractMesh) -> Tree:
    """The inverse of `as_auto`. Call this outside `use_auto_mesh`."""

    def explicit_part(sharding: NamedSharding) -> NamedSharding:
        entries = ([axis for axis in axes_of(entry) if axis in mesh.explicit_axes] for entry in sharding.spec)
        return NamedSharding(mesh, PartitionSpec(*(tuple(axes) or None for axes in entries)))

    return jax.sharding.reshard(tree, jax.tree.map(explicit_part, shardings))


def explicit_mesh_of(tree: Any, mesh: Mesh | AbstractMesh) -> AbstractMesh | None:
    """The Explicit version of `mesh`, if that is the context mesh or the mesh of an array in `tree`."""
    candidates = (jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)))
    return next((other for other in candidates if other.explicit_axes and other.shape_tuple == mesh.shape_tuple), None)


def _is_explicit(array: Any) -> bool:
    return bool(jax.typeof(array).sharding.mesh.explicit_axes)
