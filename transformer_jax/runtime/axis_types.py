"""Meshes with Explicit or Manual axes, and `jax.set_mesh`.

The model leaves its activations' shardings to XLA, which needs Auto axes. So we compute on the Auto version of any
mesh: the same devices and names. An array moves between the two versions without a copy.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from transformer_jax.errors import InputError

Tree = TypeVar("Tree")
AnyMesh = TypeVar("AnyMesh", bound=Mesh | AbstractMesh)


def auto_mesh(mesh: AnyMesh) -> AnyMesh:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise InputError(f"mesh must be a jax.sharding.Mesh, as make_mesh returns, not {mesh!r:.80}")
    if set(mesh.axis_types) <= {AxisType.Auto}:
        return mesh
    return cast(AnyMesh, mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names)))


def mesh_for_arrays(mesh: AnyMesh) -> AnyMesh:
    """The Auto version, on which `model.apply` works; but under `jax.set_mesh(mesh)`, JAX takes only that mesh."""
    auto = auto_mesh(mesh)
    return mesh if mesh.explicit_axes and mesh.abstract_mesh == jax.sharding.get_abstract_mesh() else auto


def on_auto_mesh(tree: Tree) -> Tree:
    """Outside `jit`, moves the arrays that are on Explicit axes. The others stay as they are."""

    def move(array: Any) -> Any:
        sharding = array.sharding if isinstance(array, jax.Array) and _is_explicit(array) else None
        if not isinstance(sharding, NamedSharding):
            return array
        return jax.device_put(array, sharding.update(mesh=auto_mesh(sharding.mesh)))

    return jax.tree.map(move, tree)


def with_devices(shapes: Tree) -> Tree:
    """`jax.eval_shape` gives shardings on a mesh without devices. They get those of `jax.set_mesh`, or are dropped."""

    def place(shape: Any) -> Any:
        sharding = shape.sharding if isinstance(shape, jax.ShapeDtypeStruct) else None
        if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)):
            return shape
        mesh = context_mesh()
        placed = mesh and NamedSharding(mesh, sharding.spec)
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=placed, weak_type=shape.weak_type)

    return jax.tree.map(place, shapes)


def context_mesh() -> Mesh | None:
    """Outside `jit`, the mesh that `jax.set_mesh` has set."""
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


@contextlib.contextmanager
def no_context_mesh() -> Iterator[None]:
    """Suspends the caller's `jax.set_mesh`, for code that places its own arrays. It also serves as a decorator."""
    with contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None):
        yield


def as_auto(tree: Tree) -> Tree:
    """Under `jit` and `traced_on`, takes the Explicit axes out of the arrays' types. No data moves."""
    return jax.tree.map(lambda x: jax.sharding.reshard(x, PartitionSpec()) if _is_explicit(x) else x, tree)


def explicit_mesh_of(tree: Any, mesh: AnyMesh) -> AbstractMesh | None:
    """The version of `mesh` with Explicit axes that `jax.set_mesh` has set, or that one of the arrays is on."""
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)))
    return next((one for one in meshes if one.explicit_axes and one.shape_tuple == mesh.shape_tuple), None)


def as_explicit(tree: Tree, placement: Any, mesh: AbstractMesh) -> Tree:
    """The inverse of `as_auto`, outside `traced_on`. A type names only the Explicit axes of a sharding."""

    def typed(sharding: NamedSharding) -> NamedSharding:
        entries = ([axis for axis in axes_of(entry) if axis in mesh.explicit_axes] for entry in sharding.spec)
        return NamedSharding(mesh, PartitionSpec(*(tuple(axes) or None for axes in entries)))

    return jax.sharding.reshard(tree, jax.tree.map(typed, placement))


def axes_of(entry: Any) -> tuple[str, ...]:
    """An entry of a `PartitionSpec` is None, an axis or several."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _is_explicit(array: Any) -> bool:
    return bool(jax.typeof(array).sharding.mesh.explicit_axes)
