"""The names and shapes of a model's weights, and checking loaded tensors against them."""

import dataclasses
import functools
from typing import Any

import jax
from flax import errors

from transformer_jax import registry
from transformer_jax.checkpoints.checksums import path_name
from transformer_jax.checkpoints.description import check_model
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.ops.layer_stack import unstack_layers

_QUICK_DEPTH = 32  # Tracing this many layers takes a few seconds.


def weight_shapes(model: Model) -> dict:
    """The shapes as they are saved, with scanned layers unstacked."""
    return unstack_layers(initial_shapes(model))


def initial_shapes(model: Model) -> dict:
    """The shapes of the `params` that `model.init` returns."""
    check_model(model)
    return _traced_shapes(model, registry.replacements())


@functools.lru_cache(maxsize=4)
def _traced_shapes(model: Model, _replacements: int) -> dict:
    """`_replacements` invalidates the cache when a registered name is given to another class."""

    def initialize() -> dict:
        inputs = model.example_inputs()
        if not isinstance(inputs, tuple | list):
            raise InputError(f"{type(model).__name__}.example_inputs must return a tuple of the inputs of `__call__`")
        variables = model.init(jax.random.key(0), *inputs)
        if variables.keys() - {"params"}:  # Fails if the model needs another collection; sown values pass.
            model.apply({"params": variables.get("params", {})}, *inputs)
        return variables.get("params", {})

    try:
        return jax.eval_shape(initialize)
    except (errors.ScopeCollectionNotFound, errors.ScopeVariableNotFoundError) as error:
        raise InputError(
            f'only "params" are trained and saved, and {type(model).__name__} needs another collection too. Keep '
            f"constants in the code, and use LayerNorm or GroupNorm in place of BatchNorm. Flax says: {error}"
        ) from error


def count_weights(model: Model) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(weight_shapes(model)))


def check_depth(model: Model, num_tensors: int, origin: str) -> None:
    """Quickly rejects a config with far too many layers, which `check_tensors` would first have to trace."""
    depths = {name: getattr(model.config, name) for name in ("num_encoder_layers", "num_decoder_layers")}
    if deep := {name: depth for name, depth in depths.items() if depth > _QUICK_DEPTH}:
        limits: dict[str, Any] = dict.fromkeys(deep, _QUICK_DEPTH)
        shallow = model.clone(config=dataclasses.replace(model.config, **limits))
        if len(jax.tree.leaves(weight_shapes(shallow))) > num_tensors:
            layers = sum(deep.values())
            raise InputError(f"{origin} has {num_tensors} tensors, too few for the config's {layers} layers")


def shapes_by_path(tree: Any) -> dict[str, tuple[int, ...]]:
    return {path_name(path): tuple(getattr(leaf, "shape", ())) for path, leaf in jax.tree.leaves_with_path(tree)}


def check_tensors(actual: dict[str, tuple[int, ...]], expected: dict[str, tuple[int, ...]], origin: str) -> None:
    for name, shape in expected.items():
        if name not in actual:
            raise InputError(f"{origin}: tensor {name} is missing")
        if actual[name] != shape:
            raise InputError(f"{origin}: tensor {name} has shape {list(actual[name])}, but {list(shape)} is expected")
    if extra := sorted(actual.keys() - expected.keys()):
        raise InputError(f"{origin}: tensor {extra[0]} is not expected")
