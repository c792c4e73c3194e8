"""The two forms of a stack's weights.

Unrolled, a stack has the entries `layers_0`, `layers_1` and so on. Scanned, it has the one entry
`scanned_layers`, whose arrays have a first axis for the layers. Whatever is saved is unrolled.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

Tree = TypeVar("Tree")

SCANNED = "scanned_layers"


def layer_name(index: int) -> str:
    return f"layers_{index}"


def unstack_layers(tree: Tree) -> Tree:
    """The unrolled form of any tree that holds weights, or copies of their tree as an optimiser's state does."""

    def unstack(stack: Mapping) -> dict:
        leaves, structure = jax.tree.flatten(stack[SCANNED])
        layers = zip(*map(_unstack, leaves), strict=True)
        return _others(stack) | {layer_name(n): jax.tree.unflatten(structure, layer) for n, layer in enumerate(layers)}

    return _map_stacks(unstack, tree)


def stack_layers_like(like: Any, tree: Tree) -> Tree:
    """The inverse: `tree` is unrolled, and gets the form and the shardings of `like`."""

    def stack(scanned: Mapping, unrolled: Mapping) -> dict:
        names = [layer_name(index) for index in range(_depth(scanned) or 0)]
        layers = jax.tree.map(_stack_like, scanned[SCANNED], *(unrolled[name] for name in names))
        return {name: value for name, value in unrolled.items() if name not in names} | {SCANNED: layers}

    return _map_stacks(stack, like, tree)


def stack_layers(stack: Mapping, depth: int) -> Mapping:
    """One stack's weights in the scanned form. They stay as they are unless all `depth` layers have the same."""
    names = [layer_name(index) for index in range(depth)]
    if any(name not in stack for name in names):
        return stack
    paths = {tuple(path for path, _ in jax.tree.leaves_with_path(stack[name])) for name in names}
    if len(paths) > 1:
        return stack
    leaves = zip(*(jax.tree.leaves(stack[name]) for name in names), strict=True)
    layers = jax.tree.unflatten(jax.tree.structure(stack[names[0]]), map(jnp.stack, leaves))
    return {name: value for name, value in stack.items() if name not in names} | {SCANNED: layers}


def _map_stacks(function: Callable, tree: Any, *others: Any) -> Any:
    def visit(node: Any, *rest: Any) -> Any:
        return function(node, *rest) if _depth(node) else rest[0] if rest else node

    return jax.tree.map(visit, tree, *others, is_leaf=lambda node: bool(_depth(node)))


def _depth(node: Any) -> int | None:
    """None for all but a scanned stack. An optimiser's state that has no axis for the layers is not one."""
    if not (isinstance(node, Mapping) and SCANNED in node):
        return None
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(node[SCANNED])}
    return next(iter(sizes))[0] if len(sizes) == 1 and () not in sizes else None


def _others(stack: Mapping) -> dict:
    return {name: value for name, value in stack.items() if name != SCANNED}


def _unstack(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return list(array)
    if not isinstance(array, jax.ShapeDtypeStruct):
        return jnp.unstack(array)
    sharding = array.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[1:]))
    return [jax.ShapeDtypeStruct(array.shape[1:], array.dtype, sharding=sharding)] * array.shape[0]


def _stack_like(like: Any, *layers: Any) -> Any:
    return np.stack(layers) if isinstance(like, np.ndarray) else jax.device_put(jnp.stack(layers), like.sharding)
