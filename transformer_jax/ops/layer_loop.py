"""`for layer in layers: x = layer(x)`, with rematerialisation, and as a scan that compiles one layer for all."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array

from transformer_jax.errors import InputError
from transformer_jax.ops.scanned_weights import SCANNED, layer_name, stack_layers, unstack_layers


def apply_layers(stack: Any, call_layer: Callable[..., Array], x: Array, *inputs: Any, **options: Any) -> Array:
    """`x = call_layer(layer, x, *inputs, **options)` for each layer.

    `stack` is a bound module with `layers`, `remat` and `scan_layers`. Weights in the scanned form are scanned.
    """
    if stack.scan_layers or stack.has_variable("params", SCANNED):
        return _scan(stack, call_layer, x, inputs, options)

    def call(layer: nn.Module, x: Array) -> Array:
        return call_layer(layer, x, *inputs, **options)

    for layer in stack.layers:
        x = (nn.remat(call) if stack.remat else call)(layer, x)
    return x


def each_layer(stack: Any) -> list[Any]:
    """The layers one by one, whichever form the weights have."""
    if not stack.has_variable("params", SCANNED):
        return list(stack.layers)
    weights = unstack_layers(stack.variables["params"])
    return [_unbound(layer).bind({"params": weights[layer_name(index)]}) for index, layer in enumerate(stack.layers)]


def _scan(stack: Any, call_layer: Callable[..., Array], x: Array, inputs: tuple, options: dict) -> Array:
    """`nn.scan` would take only weights in the scanned form, and would return what layers sow in that form too."""
    layer, depth = _unbound(stack.layers[0]), len(stack.layers)
    if any(_unbound(other) != layer for other in stack.layers):
        raise InputError(f"scan_layers needs equal layers, and those of {stack.name or 'the stack'} differ")
    if stack.is_initializing() and not stack.has_variable("params", SCANNED):

        def initialize(key: Array) -> dict:
            return layer.init(key, x, *inputs, method=call_layer, **options | {"train": False})["params"]

        stack.put_variable("params", SCANNED, jax.vmap(initialize)(jax.random.split(stack.make_rng("params"), depth)))
    weights = stack_layers(stack.variables.get("params", {}), depth).get(SCANNED)
    if weights is None or len(jax.tree.leaves(weights)[0]) != depth:
        raise InputError(f"the weights of {stack.name or 'the stack'} are not those of {depth} equal layers")
    keys = {name: jax.random.split(stack.make_rng(name), depth) for name in stack.scope.rngs}
    mutable = False if stack.is_initializing() else stack.scope.mutable

    def call(x: Array, own: tuple) -> tuple[Array, dict]:
        bound = layer.bind({"params": own[0]}, rngs=own[1], mutable=mutable)
        x = call_layer(bound, x, *inputs, **options)
        return x, {name: v for name, v in bound.variables.items() if name != "params"}

    x, collections = jax.lax.scan(jax.checkpoint(call, prevent_cse=False) if stack.remat else call, x, (weights, keys))
    for collection, values in collections.items():
        for name, own in unstack_layers({SCANNED: values}).items():
            stack.put_variable(collection, name, own)
    return x


def _unbound(layer: nn.Module) -> Any:
    return layer.clone(parent=None, name=None)
