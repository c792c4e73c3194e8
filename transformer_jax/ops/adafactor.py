"""Optax's Adafactor (Shazeer and Stern, 2018), applied to one weight of all layers at once.

Adafactor scales each array's update by statistics of that array. Under `vmap`, each of a scan's stacked layers gets
its own statistics, as an unrolled layer does. For unrolled layers, `vmap` saves a GPU thousands of tiny kernels.
"""

import collections
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from transformer_jax.ops.layer_stack import SCANNED

Moments = dict[str, Array]  # One weight's second moments: by row and by column, or whole.

_FACTORED, _WHOLE = ("v_row", "v_col"), ("v",)


def adafactor(schedule: optax.Schedule) -> optax.GradientTransformation:
    """Its state is that of `optax.adafactor`."""
    inner = optax.adafactor(schedule)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        (factored, *others), placeholders = state, dict.fromkeys(_FACTORED + _WHOLE, jnp.zeros(1))

        def update_one(weight: Array, grad: Array, moments: Moments) -> tuple[Array, Moments]:
            update, (new, *_) = inner.update(grad, (factored._replace(**placeholders | moments), *others), weight)
            return update, {name: getattr(new, name) for name in moments}

        weights, structure = jax.tree.flatten_with_path(params)
        stored = {name: jax.tree.leaves(getattr(factored, name)) for name in placeholders}
        inputs = []
        for index, ((_, weight), grad) in enumerate(zip(weights, jax.tree.leaves(grads), strict=True)):
            used = _FACTORED if stored["v_row"][index].size > 1 else _WHOLE
            inputs.append((weight, grad, {name: stored[name][index] for name in used}))
        results = _map_over_layers(update_one, [path for path, _ in weights], inputs)

        for index, (_, moments) in enumerate(results):
            for name, moment in moments.items():
                stored[name][index] = moment
        count, others = jax.tree.map(optax.safe_increment, (factored.count, others))  # The others are step counts.
        factored = optax.FactoredState(
            count, **{name: jax.tree.unflatten(structure, leaves) for name, leaves in stored.items()}
        )
        return jax.tree.unflatten(structure, [update for update, _ in results]), (factored, *others)

    return optax.GradientTransformation(inner.init, update)


def _map_over_layers(function: Callable, paths: list[tuple], inputs: list[tuple]) -> list[Any]:
    """`[function(*arguments) for arguments in inputs]`, with one `vmap` for each weight of a stack's layers."""
    results, groups = {}, collections.defaultdict(list)
    for index, path in enumerate(paths):
        # From 128 layers on, Optax takes a stack of vectors for a matrix, whose moments have no layer axis.
        name, leading_axes = jax.tree_util.keystr(path), {x.shape[:1] for x in jax.tree.leaves(inputs[index])}
        if SCANNED in name and len(leading_axes) == 1:
            results[index] = jax.vmap(function)(*inputs[index])
        else:
            groups[re.sub(r"layers_\d+", "", name), inputs[index][0].shape].append(index)
    for indices in groups.values():
        stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *(inputs[index] for index in indices))
        leaves, structure = jax.tree.flatten(jax.vmap(function)(*stacked))
        for layer, index in enumerate(indices):
            results[index] = jax.tree.unflatten(structure, [leaf[layer] for leaf in leaves])
    return [results[index] for index in range(len(inputs))]
