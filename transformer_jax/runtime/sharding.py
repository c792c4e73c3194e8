"""Which part of each array lies on which device. The model knows nothing of this.

A mesh has three axes. Batch rows are split over `data` and `fsdp` together. Weights are split over
`fsdp` while they are stored, and over `tensor` while they are used too.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from transformer_jax.errors import InputError

Tree = TypeVar("Tree")
Rules = Sequence[tuple[str, tuple[str | None, ...]]]

BATCH_AXES = ("data", "fsdp")

# The first pattern that is found in a path names the mesh axes of the array's last dimensions.
# Attention and feed-forward blocks widen along `tensor` and narrow again, so each needs one all-reduce.
SHARDING_RULES: Rules = (
    (r"(attention|feed_forward|experts)/output/kernel$", ("tensor", "fsdp")),
    (r"(query|key|value|hidden|gate|output)/kernel$", ("fsdp", "tensor")),
    (r"(query|key|value|hidden|gate)/bias$", ("tensor",)),
    (r"(tokens|shared_embedding)/embedding$", ("tensor", "fsdp")),
    (r"positions/embedding$", (None, "fsdp")),
)


def make_mesh(data: int | None = None, fsdp: int = 1, tensor: int = 1) -> Mesh:
    """A mesh over all devices of all hosts. Unset, `data` takes the devices that the other axes leave."""
    devices = jax.device_count()
    if min(1 if data is None else data, fsdp, tensor) < 1:
        raise InputError("mesh.data, mesh.fsdp and mesh.tensor must each be at least 1")
    shape = (data or max(1, devices // (fsdp * tensor)), fsdp, tensor)
    if math.prod(shape) != devices:
        raise InputError(
            f"mesh.data x mesh.fsdp x mesh.tensor is {' x '.join(map(str, shape))} = {math.prod(shape)}, "
            f"but it must equal the number of devices, {devices}"
        )
    return jax.make_mesh(shape, (*BATCH_AXES, "tensor"), axis_types=(AxisType.Auto,) * 3)


def shardings(tree: Any, mesh: Mesh, rules: Rules = SHARDING_RULES) -> Any:
    """A `NamedSharding` for each array of `tree`: variables, or anything that holds copies of their tree.

    An axis that the mesh lacks, or that does not divide its dimension, is replicated.
    """

    def by_rule(path: tuple, leaf: Any) -> NamedSharding:
        name, shape = jax.tree_util.keystr(path, simple=True, separator="/"), getattr(leaf, "shape", ())
        axes = next((axes for pattern, axes in rules if re.search(pattern, name) and len(axes) <= len(shape)), ())
        axes = (None,) * (len(shape) - len(axes)) + tuple(axes)
        fitting = (axis if _divides(mesh, axis, size) else None for axis, size in zip(axes, shape, strict=True))
        return NamedSharding(mesh, PartitionSpec(*fitting))

    return jax.tree.map_with_path(by_rule, tree)


def batch_devices(mesh: Mesh) -> int:
    """Over how many devices a batch's rows are split."""
    return math.prod(mesh.shape.get(axis, 1) for axis in BATCH_AXES)


def batch_sharding(mesh: Mesh, row_axis: int = 0) -> NamedSharding:
    axes = tuple(axis for axis in BATCH_AXES if axis in mesh.shape)
    return NamedSharding(mesh, PartitionSpec(*[None] * row_axis, axes))


def mesh_of(tree: Any) -> Mesh | None:
    """The mesh that the arrays lie on, if they lie on more than one device."""
    sharding = getattr(jax.tree.leaves(tree)[0], "sharding", None)
    several = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh) and sharding.mesh.size > 1
    return sharding.mesh if several else None  # type: ignore[union-attr]


def constrained(tree: Tree, mesh: Mesh | None, rules: Rules = SHARDING_RULES) -> Tree:
    """Under `jit`, lays the arrays out by `rules`. Without a mesh, it does nothing."""
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, shardings(tree, mesh, rules))


def gathered(weights: Tree, mesh: Mesh | None) -> Tree:
    """The weights as products use them. Left split over `fsdp`, they could make XLA move activations instead."""
    rules = [(pattern, tuple(None if axis == "fsdp" else axis for axis in axes)) for pattern, axes in SHARDING_RULES]
    return constrained(weights, mesh, rules)


def replicate(tree: Tree, mesh: Mesh | None) -> Tree:
    return constrained(tree, mesh, ())


def split_rows(tree: Tree, mesh: Mesh | None) -> Tree:
    """Under `jit`, splits each array's first axis like a batch's, where it divides."""
    if mesh is None:
        return tree

    def split(array: jax.Array) -> jax.Array:
        if len(array) % batch_devices(mesh):
            return replicate(array, mesh)
        return jax.lax.with_sharding_constraint(array, batch_sharding(mesh))

    return jax.tree.map(split, tree)


def to_host(tree: Tree) -> Tree:
    """Whole NumPy copies, one array at a time. With several hosts, all must call it."""

    def fetch(array: Any) -> Any:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            array = jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))  # type: ignore[attr-defined]
        return jax.device_get(array)

    return jax.tree.map(fetch, tree)


def _divides(mesh: Mesh, axis: str | None, size: int) -> bool:
    return axis in mesh.shape and size % mesh.shape[axis] == 0
