"""Weights that are stored split over the batch's devices, and are gathered where a layer uses them."""

import re
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec

from transformer_jax.ops.scanned_weights import SCANNED
from transformer_jax.runtime.precision import dtype_in_use
from transformer_jax.runtime.sharding import in_use


class _Stored(struct.PyTreeNode, nn.meta.AxisMetadata):
    """Flax unboxes a weight when its module asks for it, so in a scan only one layer's is gathered."""

    value: jax.Array
    sharding: NamedSharding = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)

    def unbox(self) -> jax.Array:
        own_axes = PartitionSpec(*self.sharding.spec[-self.value.ndim :])  # A scan has taken the layers' axis off.
        return _gather(self.value, self.sharding.update(spec=own_axes), self.dtype or self.value.dtype)

    def replace_boxed(self, val: Any) -> Self:
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict) -> Self:
        return self

    def remove_axis(self, index: int, params: dict) -> Self:
        return self


def gathered_on_use(model: Any, params: dict, *placements: dict | None) -> dict:
    """`params` for `model.apply`. Together, `placements` have the sharding that each is stored with."""
    stored = {path: sharding for tree in placements for path, sharding in jax.tree.leaves_with_path(tree)}

    def box(path: tuple, weight: jax.Array) -> Any:
        sharding = stored.get(path)
        if sharding is None or not is_gathered(sharding):
            return weight
        spec = PartitionSpec(*sharding.spec, *[None] * (weight.ndim - len(sharding.spec)))
        boxed = _Stored(weight, sharding.update(spec=spec), dtype_in_use(model, path))
        # Only layers are scanned or rematerialised. A module of the user's may read the other weights directly.
        return boxed if re.search(rf"'({SCANNED}|layers_\d+)'", jax.tree_util.keystr(path)) else boxed.unbox()

    return jax.tree.map_with_path(box, params)


def is_gathered(sharding: NamedSharding) -> bool:
    return in_use(sharding) != sharding


def gathering_again(function: Callable) -> Callable:
    """`function`, whose backward pass gathers the weights anew, so that those of all layers are never held at once."""

    def may_keep(primitive: Any, *inputs: Any, new_dtype: Any = None, **_: Any) -> bool:
        widens = primitive.name == "convert_element_type" and new_dtype.itemsize > inputs[0].dtype.itemsize
        return not widens and primitive.name != "sharding_constraint"

    return jax.checkpoint(function, policy=may_keep)


def _all_gather(weight: jax.Array, stored: NamedSharding, dtype: Any) -> jax.Array:
    """The weight travels in `dtype`. It comes back in its own, so that its gradient is not rounded."""
    rounded = jax.lax.with_sharding_constraint(weight.astype(dtype), stored)
    return jnp.asarray(jax.lax.with_sharding_constraint(rounded, in_use(stored)), weight.dtype)


_gather = jax.custom_vjp(_all_gather, nondiff_argnums=(1, 2))
_gather.defvjp(
    lambda *arguments: (_all_gather(*arguments), None),
    lambda stored, _, __, gradient: (jax.lax.with_sharding_constraint(gradient, stored),),
)
