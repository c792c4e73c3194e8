"""Which part of each array is on which device. The model knows nothing of this.

Batch rows are split over `data` and `fsdp` together. Weights are split over `fsdp` while they are stored, and over
`tensor` while they are used too. An axis with any other name acts as `tensor` if weights are split over it, and else
as `data`.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer_jax.errors import InputError
from transformer_jax.ops.mesh_axes import BATCH_AXES, batch_axes, dividing_axes
from transformer_jax.runtime.axis_types import auto_mesh, axes_of, mesh_for_arrays

Tree = TypeVar("Tree")
Rules = Sequence[tuple[str, tuple[str | tuple[str, ...] | None, ...]]]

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

    A rule is a pattern for paths, and an entry for each of an array's last dimensions: None, an axis, or a tuple of
    axes. An axis that does not divide its dimension is left out. `SHARDING_RULES` suit any mesh; other rules may name
    only axes that it has. Explicit axes become Auto, which `model.apply` needs, except under `jax.set_mesh(mesh)`.
    """
    mesh = mesh_for_arrays(mesh)
    check_rules(rules, mesh)
    rules = sorted(rules, key=lambda rule: rule == _ANY_OTHER)  # Rules that a user appends to ours come before it.

    def by_rule(path: tuple, leaf: Any) -> NamedSharding:
        name, shape = jax.tree_util.keystr(path, simple=True, separator="/"), getattr(leaf, "shape", ())
        axes = next((axes for pattern, axes in rules if re.search(pattern, name) and len(axes) <= len(shape)), ())
        axes = (None,) * (len(shape) - len(axes)) + tuple(axes)
        fitting = (dividing_axes(mesh, axes_of(entry), size) or None for entry, size in zip(axes, shape, strict=True))
        return NamedSharding(mesh, PartitionSpec(*fitting))

    return jax.tree.map_with_path(by_rule, tree)


def check_rules(rules: Rules, mesh: Mesh) -> None:
    for rule in rules:
        if rule in SHARDING_RULES:
            continue
        if len(rule) != 2 or not isinstance(rule[1], tuple | list | PartitionSpec):
            raise InputError(f"a sharding rule must be like ('kernel$', (None, 'fsdp')), not {rule!r}")
        named = [axis for entry in rule[1] for axis in axes_of(entry)]
        for axis in named:
            if axis not in mesh.axis_names:
                raise InputError(f"the sharding rule {rule!r} names {axis!r}; the mesh's axes are {mesh.axis_names}")
            if named.count(axis) > 1:
                raise InputError(f"the sharding rule {rule!r} names {axis!r} twice; an axis can split one dimension")


def batch_devices(mesh: Mesh) -> int:
    """Over how many devices a batch's rows are split."""
    return math.prod(mesh.shape[axis] for axis in batch_axes(mesh))


def batch_sharding(mesh: Mesh, row_axis: int = 0) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[None] * row_axis, batch_axes(mesh)))


def mesh_of(tree: Any) -> Mesh | None:
    """The mesh that the arrays lie on, if they lie on more than one device."""
    sharding = getattr(jax.tree.leaves(tree)[0], "sharding", None)
    several = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh) and sharding.mesh.size > 1
    return sharding.mesh if several else None  # type: ignore[union-attr]


def mesh_in_use(tree: Any) -> Any:
    """The Auto version of the mesh that the arrays are on, or else of `jax.set_mesh`'s. None inside `shard_map`."""
    context, first = jax.sharding.get_abstract_mesh(), next(map(_visible_sharding, jax.tree.leaves(tree)), None)
    if first is not None and not first.mesh.empty:
        return auto_mesh(first.mesh)
    # With a tracer on Auto axes, it is unknown which of them split the weights. The caller's shardings then decide.
    is_traced = any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(tree)[:1])
    return None if context.empty or context.manual_axes or is_traced else auto_mesh(context)


def _visible_sharding(array: Any) -> NamedSharding | None:
    """Under `jit`, only a sharding over Explicit axes can be seen."""
    if isinstance(array, jax.core.Tracer):
        sharding = jax.typeof(array).sharding
        return sharding if sharding.mesh.explicit_axes and not sharding.mesh.manual_axes else None
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def leaf_shardings(tree: Any, mesh: Mesh, rules: Rules | None) -> tuple[NamedSharding, ...]:
    """`mesh` has Auto axes. Without `rules`, an array on it keeps its sharding, and the others get the default."""

    def kept(array: Any) -> NamedSharding | None:
        sharding = _visible_sharding(array) if rules is None else None
        if sharding is None or sharding.mesh == mesh:
            return sharding
        return sharding.update(mesh=mesh) if sharding.mesh.shape_tuple == mesh.shape_tuple else None

    found: list[Any] = [kept(array) for array in jax.tree.leaves(tree)]
    if None not in found:  # As at every step but the first, where matching paths would hold the devices up.
        return tuple(found)
    by_rule = jax.tree.leaves(shardings(tree, mesh, SHARDING_RULES if rules is None else rules))
    return tuple(first or second for first, second in zip(found, by_rule, strict=True))


def in_use(stored: NamedSharding) -> NamedSharding:
    """A weight as a matmul uses it. Left split over `data` or `fsdp`, it could make XLA move activations instead."""

    def kept(entry: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        axes = axes_of(entry)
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


def split_rows(tree: Tree, mesh: Mesh | None, weights: Any = None) -> Tree:
    """Under `jit`, splits each array's first axis like a batch's, as far as it divides.

    `weights` are the shardings of the weights. An axis that still splits one while it is used cannot split rows too.
    """
    if mesh is None:
        return tree
    taken = {axis for stored in jax.tree.leaves(weights) for entry in in_use(stored).spec for axis in axes_of(entry)}
    axes = [axis for axis in batch_axes(mesh) if axis in BATCH_AXES or axis not in taken]

    def split(array: jax.Array) -> jax.Array:
        spec = PartitionSpec(*(dividing_axes(mesh, axes, rows) or None for rows in np.shape(array)[:1]))
        return constrained(array, NamedSharding(mesh, spec))

    return jax.tree.map(split, tree)


def to_host(tree: Tree) -> Tree:
    """Whole NumPy copies, one array at a time. With several hosts, all must call it."""

    def fetch(array: Any) -> Any:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            array = jax.device_put(array, replicated(array.sharding.mesh))  # type: ignore[attr-defined]
        return jax.device_get(array)

    return jax.tree.map(fetch, tree)
