"""Running a stack of layers: as a loop, with rematerialization, or as a scan that compiles one layer for all.

Unrolled, a stack's weights have the entries `layers_0`, `layers_1` and so on. Scanned, they have the one entry
`scanned_layers`, whose arrays have a leading layer axis. Checkpoints always hold the unrolled form.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from transformer_jax.errors import InputError
from transformer_jax.ops.execution import inheriting

Tree = TypeVar("Tree")
CallLayer = Callable[[Any, Array, int | Array], Array]  # It takes a layer, its input and its index.

SCANNED = "scanned_layers"


def layer_name(index: int) -> str:
    return f"layers_{index}"


def unstack_layers(tree: Tree) -> Tree:
    """Converts scanned weights to the unrolled form, also inside a larger tree such as an optimizer state."""

    def unstack(depth: int, stack: Mapping) -> dict:
        leaves, structure = jax.tree.flatten(stack[SCANNED])
        parts = [_unstack(leaf) for leaf in leaves]
        layers = {layer_name(n): jax.tree.unflatten(structure, [part[n] for part in parts]) for n in range(depth)}
        return {name: value for name, value in stack.items() if name != SCANNED} | layers

    return _map_stacks(unstack, tree)


def stack_layers_like(like: Any, tree: Tree) -> Tree:
    """The inverse of `unstack_layers`: gives the unrolled `tree` the form and the shardings of `like`."""

    def stack(depth: int, scanned: Mapping, unrolled: Mapping) -> dict:
        names = [layer_name(index) for index in range(depth)]
        layers = jax.tree.map(_stack_like, scanned[SCANNED], *(unrolled[name] for name in names))
        return {name: value for name, value in unrolled.items() if name not in names} | {SCANNED: layers}

    return _map_stacks(stack, like, tree)


def stack_layers(stack: Mapping, depth: int) -> Mapping:
    """One stack's weights in the scanned form. They stay unrolled unless all `depth` layers have the same tree."""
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
    """Calls `function(depth, stack, ...)` at each scanned stack. Other leaves come from the last tree."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=_is_scanned)
    depths = {path[-1:]: _depth(node) for path, node in nodes if _is_scanned(node) and _depth(node)}

    def visit(path: tuple, *nodes: Any) -> Any:
        if not _is_scanned(nodes[0]):
            return nodes[-1]
        # An optimizer that masks out a whole stack has no arrays for it, so the depth comes from elsewhere.
        depth = _depth(nodes[0]) if jax.tree.leaves(nodes[0][SCANNED]) else depths.get(path[-1:])
        return function(depth, *nodes) if depth else nodes[-1]

    return jax.tree.map_with_path(visit, tree, *others, is_leaf=_is_scanned)


def _is_scanned(node: Any) -> bool:
    return isinstance(node, Mapping) and SCANNED in node


def _depth(stack: Mapping) -> int | None:
    """None if the arrays have no leading axis in common, as in some optimizers' states."""
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(stack[SCANNED])}
    return next(iter(sizes))[0] if len(sizes) == 1 and () not in sizes else None


def _unstack(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return [array[index, ...] for index in range(len(array))]
    if not isinstance(array, jax.ShapeDtypeStruct):
        return jnp.unstack(array)
    sharding = array.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[1:]))
    return [jax.ShapeDtypeStruct(array.shape[1:], array.dtype, sharding=sharding)] * array.shape[0]


def _stack_like(like: Any, *layers: Any) -> Any:
    return np.stack(layers) if isinstance(like, np.ndarray) else jax.device_put(jnp.stack(layers), like.sharding)


def apply_layers(stack: Any, call_layer: CallLayer, x: Array, keep_all: bool = False) -> list[Array]:
    """`x = call_layer(layer, x, index)` for each of a bound stack's `layers`. Weights in the scanned form are scanned.

    Returns the last layer's output, or with `keep_all` every layer's.
    """

    def call_transformed(layer: nn.Module, x: Array, index: int | Array) -> Array:
        return inheriting(stack.execution, layer, lambda layer: call_layer(layer, x, index))

    if stack.execution.scan_layers or stack.has_variable("params", SCANNED):
        return _scan(stack, call_transformed, x, keep_all)
    call, kept = nn.remat(call_transformed, static_argnums=(2,)) if stack.execution.remat else call_layer, []
    for index, layer in enumerate(stack.layers):
        x = call(layer, x, index)
        if keep_all:
            kept.append(x)
    return kept or [x]


def _scan(stack: Any, call_layer: CallLayer, x: Array, keep_all: bool) -> list[Array]:
    """Uses `lax.scan`, because `nn.scan` would need stacked weights and would stack the layers' sown values too."""
    layer, depth = _unbound(stack.layers[0]), len(stack.layers)
    if any(_unbound(other) != layer for other in stack.layers):
        raise InputError(f"scan_layers needs equal layers, and those of {stack.name or 'the stack'} differ")
    if stack.is_initializing() and not stack.has_variable("params", SCANNED):

        def initialize(key: Array) -> dict:
            return layer.init({"params": key, "dropout": key}, x, 0, method=call_layer)["params"]

        stack.put_variable("params", SCANNED, jax.vmap(initialize)(jax.random.split(stack.make_rng("params"), depth)))
    weights = stack_layers(stack.variables.get("params", {}), depth).get(SCANNED)
    if weights is None or len(jax.tree.leaves(weights)[0]) != depth:
        raise InputError(f"the weights of {stack.name or 'the stack'} are not those of {depth} equal layers")
    keys = {name: jax.random.split(stack.make_rng(name), depth) for name in stack.scope.rngs}
    mutable = False if stack.is_initializing() else stack.scope.mutable

    def body(x: Array, of_layer: tuple) -> tuple[Array, tuple]:
        params, rngs, index = of_layer
        bound = layer.bind({"params": params}, rngs=rngs, mutable=mutable)
        x = call_layer(bound, x, index)
        sown = {name: values for name, values in bound.variables.items() if name != "params"}
        return x, (x if keep_all else None, sown)

    x, (kept, sown) = jax.lax.scan(
        jax.checkpoint(body, prevent_cse=False) if stack.execution.remat else body,
        x,
        (weights, keys, np.arange(depth, dtype=np.int32)),
    )
    for collection, values in sown.items():
        for name, of_one_layer in unstack_layers({SCANNED: values}).items():
            stack.put_variable(collection, name, of_one_layer)
    return [x] if kept is None else list(kept)


def _unbound(layer: nn.Module) -> Any:
    return layer.clone(parent=None, name=None)
