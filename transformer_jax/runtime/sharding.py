"""How weights and batches are sharded over a mesh. The model itself knows nothing about sharding.

- The batch dimension is sharded over `data` and `fsdp` together.
- Weights are stored sharded over `fsdp`, and are all-gathered just before a layer uses them.
- Weights stay sharded over `tensor` during the computation.
- An axis with any other name is treated like `tensor` if a weight is sharded over it, and like `data` otherwise.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.ops.layer_stack import SCANNED
from transformer_jax.ops.mesh_axes import BATCH_AXES, batch_axes, dividing_axes
from transformer_jax.runtime.mesh import auto_mesh, axes_of, mesh_for_arrays
from transformer_jax.runtime.precision import dtype_in_use

Tree = TypeVar("Tree")
Rules = Sequence[tuple[str, tuple[str | tuple[str, ...] | None, ...]]]

# Small weights are replicated. Vectors are listed too, because scanning stacks them into matrices.
_SMALL = r"bias|scale|lora_\w+|(router|pooler|patches|classifier)/kernel|(relative_bias|token_types)/embedding"

# The first pattern that matches a weight's path gives the mesh axes of its last dimensions. As in Megatron-LM, a
# block's first matmuls are column-parallel and its last is row-parallel, so each block needs one all-reduce.
SHARDING_RULES: Rules = (
    (r"(attention|feed_forward|experts)/output/kernel$", ("tensor", "fsdp")),
    (r"(query|key|value|hidden|gate|output)/kernel$", ("fsdp", "tensor")),
    (r"(query|key|value|hidden|gate)/bias$", ("tensor",)),
    (r"(tokens|shared_embedding)/embedding$", ("tensor", "fsdp")),
    (r"positions/embedding$", (None, "fsdp")),
    (rf"^(?!(.*/)?({_SMALL})$)", (None, "fsdp")),  # Every other matrix, such as those of a custom block.
)


def shardings(tree: Any, mesh: Mesh, rules: Rules = SHARDING_RULES) -> Any:
    """Returns a `NamedSharding` for each array of `tree`, which may be variables, a `TrainState` or their shapes.

    A rule is a regular expression for an array's path, and one entry for each of the array's last dimensions: None, a
    mesh axis, or a tuple of axes. The first rule that matches applies, so extend the defaults as
    `(*my_rules, *SHARDING_RULES)`. An axis that does not divide its dimension is skipped. `SHARDING_RULES` work on any
    mesh; your rules may name only axes that the mesh has. Explicit axes become Auto, which `model.apply` needs, except
    under `jax.set_mesh(mesh)`.
    """
    mesh = mesh_for_arrays(mesh)
    check_rules(rules, mesh)

    def by_rule(path: tuple, leaf: Any) -> NamedSharding:
        name, shape = jax.tree_util.keystr(path, simple=True, separator="/"), getattr(leaf, "shape", ())
        axes = next((axes for pattern, axes in rules if re.search(pattern, name) and len(axes) <= len(shape)), ())
        axes = (None,) * (len(shape) - len(axes)) + tuple(axes)
        spec = (dividing_axes(mesh, axes_of(entry), size) or None for entry, size in zip(axes, shape, strict=True))
        return NamedSharding(mesh, PartitionSpec(*spec))

    return jax.tree.map_with_path(by_rule, tree)


def check_rules(rules: Rules, mesh: Mesh) -> None:
    for index, rule in enumerate(rules):
        if rule in SHARDING_RULES:
            continue
        if len(rule) != 2 or not isinstance(rule[1], tuple | list | PartitionSpec):
            raise InputError(f"a sharding rule must be like ('kernel$', (None, 'fsdp')), not {rule!r}")
        try:
            re.compile(rule[0])
        except re.error as error:
            raise InputError(f"the sharding rule {rule!r} must start with a regular expression: {error}") from None
        axes = [axis for entry in rule[1] for axis in axes_of(entry)]
        for axis in axes:
            if axis not in mesh.axis_names:
                raise InputError(f"the sharding rule {rule!r} names {axis!r}; the mesh's axes are {mesh.axis_names}")
            if axes.count(axis) > 1:
                raise InputError(f"the sharding rule {rule!r} names {axis!r} twice; an axis can split one dimension")
        if SHARDING_RULES[-1] in rules[:index]:
            raise InputError(
                f"the sharding rule {rule!r} comes after SHARDING_RULES, whose last rule matches every matrix; "
                "put your rules first, as in (*my_rules, *SHARDING_RULES)"
            )


def require_rules_match(rules: Rules, *trees: Any) -> None:
    """A misspelled pattern would silently leave the weights replicated."""
    leaves = (leaf for tree in trees for leaf in jax.tree.leaves_with_path(tree))
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, leaf in leaves if np.ndim(leaf)]
    for rule in rules:
        if rule not in SHARDING_RULES and not any(re.search(rule[0], path) for path in paths):
            raise InputError(f"the sharding rule {rule!r} matches no array; paths look like {paths[0]}")


# Reading the shardings that arrays already have.


def mesh_of(tree: Any) -> Mesh | None:
    """The mesh that the arrays are on, if it has more than one device."""
    sharding = getattr(jax.tree.leaves(tree)[0], "sharding", None)
    mesh = sharding.mesh if isinstance(sharding, NamedSharding) else None
    return mesh if isinstance(mesh, Mesh) and mesh.size > 1 else None


def current_mesh(tree: Any) -> Any:
    """The Auto version of the arrays' mesh, or else of the context mesh. None inside `shard_map`."""
    context, first = jax.sharding.get_abstract_mesh(), next(map(_visible_sharding, jax.tree.leaves(tree)), None)
    if first is not None and not first.mesh.empty:
        return auto_mesh(first.mesh)
    # A tracer does not show which Auto axes shard it, so the shardings of the caller's `jit` must decide.
    is_traced = any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(tree)[:1])
    return None if context.empty or context.manual_axes or is_traced else auto_mesh(context)


def leaf_shardings(tree: Any, mesh: Mesh, rules: Rules | None) -> tuple[NamedSharding, ...]:
    """One sharding on the Auto `mesh` for each leaf. With `rules=None`, arrays already on the mesh keep theirs."""

    def existing_sharding(array: Any) -> NamedSharding | None:
        sharding = _visible_sharding(array) if rules is None else None
        if sharding is None or sharding.mesh == mesh:
            return sharding
        return sharding.update(mesh=mesh) if sharding.mesh.shape_tuple == mesh.shape_tuple else None

    existing: list[Any] = [existing_sharding(array) for array in jax.tree.leaves(tree)]
    if None not in existing:  # True at every step but the first. Matching the rules would keep the devices waiting.
        return tuple(existing)
    by_rule = jax.tree.leaves(shardings(tree, mesh, SHARDING_RULES if rules is None else rules))
    return tuple(kept or default for kept, default in zip(existing, by_rule, strict=True))


def _visible_sharding(array: Any) -> NamedSharding | None:
    """Under `jit`, only a sharding over Explicit axes is visible."""
    if isinstance(array, jax.core.Tracer):
        sharding = jax.typeof(array).sharding
        return sharding if sharding.mesh.explicit_axes and not sharding.mesh.manual_axes else None
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


# Batches and replicated arrays.


def num_batch_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in batch_axes(mesh))


def batch_sharding(mesh: Mesh, row_axis: int = 0) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[None] * row_axis, batch_axes(mesh)))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def constrain(tree: Tree, shardings: Any) -> Tree:
    """`with_sharding_constraint`, which does nothing if `shardings` is None."""
    return tree if shardings is None else jax.lax.with_sharding_constraint(tree, shardings)


def replicate(tree: Tree, mesh: Mesh | None) -> Tree:
    return constrain(tree, mesh and replicated(mesh))


def shard_batch(tree: Tree, mesh: Mesh | None, weight_shardings: Any = None) -> Tree:
    """Under `jit`, shards each array's first dimension over the batch axes that divide it.

    Axes that `weight_shardings` use for tensor parallelism are skipped.
    """
    if mesh is None:
        return tree
    specs = (gathered_sharding(sharding).spec for sharding in jax.tree.leaves(weight_shardings))
    tensor_axes = {axis for spec in specs for entry in spec for axis in axes_of(entry)}
    axes = [axis for axis in batch_axes(mesh) if axis in BATCH_AXES or axis not in tensor_axes]

    def shard(array: jax.Array) -> jax.Array:
        spec = PartitionSpec(*(dividing_axes(mesh, axes, rows) or None for rows in np.shape(array)[:1]))
        return constrain(array, NamedSharding(mesh, spec))

    return jax.tree.map(shard, tree)


def to_host(tree: Tree) -> Tree:
    """Unsharded NumPy copies, made one array at a time. With several hosts, all must call this."""

    def fetch(array: Any) -> Any:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            array = jax.device_put(array, replicated(array.sharding.mesh))  # type: ignore[attr-defined]
        return jax.device_get(array)

    return jax.tree.map(fetch, tree)


# FSDP: all-gathering the weights. If they were left sharded over the batch axes, XLA might move activations instead.


def gathered_sharding(stored: NamedSharding) -> NamedSharding:
    """A weight's sharding after its all-gather, which removes the `data` and `fsdp` axes."""

    def without_batch_axes(entry: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        axes = axes_of(entry)
        gathered = {axis for axis in axes if axis in BATCH_AXES and stored.mesh.shape[axis] > 1}
        return (tuple(axis for axis in axes if axis not in gathered) or None) if gathered else entry

    return stored.update(spec=PartitionSpec(*map(without_batch_axes, stored.spec)))


def needs_all_gather(stored: NamedSharding) -> bool:
    return gathered_sharding(stored) != stored


def all_gather_weights(weights: Tree, mesh: Mesh | None) -> Tree:
    """Gathers all weights at once. Decoding would otherwise gather them again for every token."""
    return constrain(weights, mesh and jax.tree.map(gathered_sharding, shardings(weights, mesh)))


def all_gather_on_use(model: Model, params: dict, *stored_shardings: dict | None) -> dict:
    """Wraps `params` for `model.apply`, so that each weight is all-gathered when its layer reads it.

    Together, the trees in `stored_shardings` hold the sharding of every weight.
    """
    stored = {path: sharding for tree in stored_shardings for path, sharding in jax.tree.leaves_with_path(tree)}

    def box(path: tuple, weight: jax.Array) -> Any:
        sharding = stored.get(path)
        if sharding is None or not needs_all_gather(sharding):
            return weight
        spec = PartitionSpec(*sharding.spec, *[None] * (weight.ndim - len(sharding.spec)))
        boxed = _ShardedWeight(weight, sharding.update(spec=spec), dtype_in_use(model, path))
        # Only layers are scanned or rematerialized, and a custom module may read the other weights without unboxing.
        return boxed if re.search(rf"'({SCANNED}|layers_\d+)'", jax.tree_util.keystr(path)) else boxed.unbox()

    return jax.tree.map_with_path(box, params)


def remat_all_gathers(function: Callable) -> Callable:
    """Makes the backward pass repeat the all-gathers, so that the gathered weights of all layers never coexist."""

    def is_saveable(primitive: Any, *inputs: Any, new_dtype: Any = None, **_: Any) -> bool:
        is_upcast = primitive.name == "convert_element_type" and new_dtype.itemsize > inputs[0].dtype.itemsize
        return not is_upcast and primitive.name != "sharding_constraint"

    return jax.checkpoint(function, policy=is_saveable)


class _ShardedWeight(struct.PyTreeNode, nn.meta.AxisMetadata):
    """Flax unboxes a weight when its module reads it, so a scan over layers gathers one layer at a time."""

    value: jax.Array
    sharding: NamedSharding = struct.field(pytree_node=False)
    dtype: DTypeLike | None = struct.field(pytree_node=False)

    def unbox(self) -> jax.Array:
        spec = PartitionSpec(*self.sharding.spec[-self.value.ndim :])  # A scan has removed the layer dimension.
        return _all_gather(self.value, self.sharding.update(spec=spec), self.dtype or self.value.dtype)

    def replace_boxed(self, val: Any) -> Self:
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict) -> Self:
        return self

    def remove_axis(self, index: int, params: dict) -> Self:
        return self


def _all_gather_in(weight: jax.Array, stored: NamedSharding, dtype: DTypeLike) -> jax.Array:
    """Communicates in `dtype`, but returns the weight's dtype, so that the gradient keeps its full precision."""
    cast = jax.lax.with_sharding_constraint(weight.astype(dtype), stored)
    return jnp.asarray(jax.lax.with_sharding_constraint(cast, gathered_sharding(stored)), weight.dtype)


# The backward pass of an all-gather is a reduce-scatter of the gradient.
_all_gather = jax.custom_vjp(_all_gather_in, nondiff_argnums=(1, 2))
_all_gather.defvjp(
    lambda *arguments: (_all_gather_in(*arguments), None),
    lambda stored, _, __, gradient: (jax.lax.with_sharding_constraint(gradient, stored),),
)
