"""Which part of each array lies on which device. The model knows nothing of this.

A mesh has three axes. Batch rows are split over `data` and `fsdp` together. Weights are split over
`fsdp` while they are stored, and over `tensor` while they are used too.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer_jax.ops.mesh_axes import BATCH_AXES

Tree = TypeVar("Tree")
Rules = Sequence[tuple[str, tuple[str | None, ...]]]

# A user's matrices. Those of ours that have no rule are small, and stay whole. So do vectors, which a scan stacks.
_SMALL = r"bias|scale|lora_\w+|(router|pooler|patches|classifier)/kernel|(relative_bias|token_types)/embedding"
_ANY_OTHER = (rf"^(?!(.*/)?({_SMALL})$)", (None, "fsdp"))

# The first pattern that is found in a path names the mesh axes of the array's last dimensions.
# Attention and feed-forward blocks widen along `tensor` and narrow again, so each needs one all-reduce.
SHARDING_RULES: Rules = (
    (r"(attention|feed_forward|experts)/output/kernel$", ("tensor", "fsdp")),
    (r"(query|key|value|hidden|gate|output)/kernel$", ("fsdp", "tensor")),
    (r"(query|key|value|hidden|gate)/bias$", ("tensor",)),
    (r"(tokens|shared_embedding)/embedding$", ("tensor", "fsdp")),
    (r"positions/embedding$", (None, "fsdp")),
    _ANY_OTHER,
)


def shardings(tree: Any, mesh: Mesh, rules: Rules = SHARDING_RULES) -> Any:
    """A `NamedSharding` for each array of `tree`: variables, or anything that holds copies of their tree.

    An axis that the mesh lacks, or that does not divide its dimension, is replicated.
    """
    rules = sorted(rules, key=lambda rule: rule == _ANY_OTHER)  # Rules that a user appends to ours come before it.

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


def leaf_shardings(tree: Any, mesh: Mesh, rules: Rules | None) -> tuple[NamedSharding, ...]:
    """By `rules`; without them, where each array lies on the mesh, and by the default rules if it is not on it."""

    def own(array: Any) -> NamedSharding | None:
        sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
        return sharding if rules is None and isinstance(sharding, NamedSharding) and sharding.mesh == mesh else None

    found: list[Any] = [own(array) for array in jax.tree.leaves(tree)]
    if None not in found:  # As at every step but the first, where matching paths would hold the devices up.
        return tuple(found)
    by_rule = jax.tree.leaves(shardings(tree, mesh, SHARDING_RULES if rules is None else rules))
    return tuple(first or second for first, second in zip(found, by_rule, strict=True))


def in_use(stored: NamedSharding) -> NamedSharding:
    """A weight as a product uses it. Left split over the batch's axes, it could make XLA move activations instead."""

    def kept(entry: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        axes = (entry,) if isinstance(entry, str) else entry or ()
        gathered = {axis for axis in axes if axis in BATCH_AXES and stored.mesh.shape[axis] > 1}
        return (tuple(axis for axis in axes if axis not in gathered) or None) if gathered else entry

    return stored.update(spec=PartitionSpec(*map(kept, stored.spec)))


def constrained(tree: Tree, placement: Any) -> Tree:
    """Under `jit`, lays the arrays out so. With None, it does nothing."""
    return tree if placement is None else jax.lax.with_sharding_constraint(tree, placement)


def gathered(weights: Tree, mesh: Mesh | None) -> Tree:
    """All weights at once, for decoding, which would otherwise gather them again for every token."""
    return constrained(weights, mesh and jax.tree.map(in_use, shardings(weights, mesh)))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def replicate(tree: Tree, mesh: Mesh | None) -> Tree:
    return constrained(tree, mesh and replicated(mesh))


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
            array = jax.device_put(array, replicated(array.sharding.mesh))  # type: ignore[attr-defined]
        return jax.device_get(array)

    return jax.tree.map(fetch, tree)


def _divides(mesh: Mesh, axis: str | None, size: int) -> bool:
    return axis in mesh.shape and size % mesh.shape[axis] == 0
