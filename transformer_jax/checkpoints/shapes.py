"""Which weights a model has, and whether given tensors are those."""

import dataclasses
import functools
from typing import Any

import jax
from flax import errors

from transformer_jax import registry
from transformer_jax.checkpoints.description import Model, check_model
from transformer_jax.errors import InputError
from transformer_jax.ops.scanned_weights import unstack_layers

_QUICK_DEPTH = 32  # So many layers are traced in a few seconds.


def weight_shapes(model: Model) -> dict:
    """As they are saved: with an entry for each layer."""
    return unstack_layers(initial_shapes(model))


def initial_shapes(model: Model) -> dict:
    """As `model.init` makes them."""
    check_model(model)
    if hasattr(model, "attention_backend"):  # A kernel adds no weight, and may need a device that is not here.
        model = model.clone(attention_backend="plain")
    return _traced_shapes(model, registry.replacements())


@functools.lru_cache(maxsize=4)
def _traced_shapes(model: Model, _replacements: int) -> dict:
    def initialize() -> dict:
        inputs = model.example_inputs()
        if not isinstance(inputs, tuple | list):
            raise InputError(f"{type(model).__name__}.example_inputs must return a tuple of the inputs of `__call__`")
        variables = model.init(jax.random.key(0), *inputs)
        if variables.keys() - {"params"}:  # What was only sown is not missed here.
            model.apply({"params": variables.get("params", {})}, *inputs)
        return variables.get("params", {})

    try:
        return jax.eval_shape(initialize)
    except (errors.ScopeCollectionNotFound, errors.ScopeVariableNotFoundError) as error:
        raise InputError(
            f'only "params" are trained and saved, and {type(model).__name__} needs another collection too. Keep '
            f"constants in the code, and take LayerNorm or GroupNorm in place of BatchNorm. Flax says: {error}"
        ) from error


def count_weights(model: Model) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(weight_shapes(model)))


def check_depth(model: Model, tensors: int, origin: str) -> None:
    """Refuses soon what `check_tensors` would refuse only after tracing every layer that a config claims."""
    depths = {name: getattr(model.config, name) for name in ("num_encoder_layers", "num_decoder_layers")}
    if deep := {name: depth for name, depth in depths.items() if depth > _QUICK_DEPTH}:
        shallow = model.clone(config=dataclasses.replace(model.config, **dict.fromkeys(deep, _QUICK_DEPTH)))
        if len(jax.tree.leaves(weight_shapes(shallow))) > tensors:
            raise InputError(f"{origin} has {tensors} tensors, too few for the config's {sum(deep.values())} layers")


def shapes_by_path(tree: Any) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): tuple(getattr(leaf, "shape", ()))
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def check_tensors(found: dict[str, tuple[int, ...]], expected: dict[str, tuple[int, ...]], origin: str) -> None:
    for name, shape in expected.items():
        if name not in found:
            raise InputError(f"{origin}: tensor {name} is missing")
        if found[name] != shape:
            raise InputError(f"{origin}: tensor {name} has shape {list(found[name])}, but {list(shape)} is expected")
    if extra := sorted(found.keys() - expected.keys()):
        raise InputError(f"{origin}: tensor {extra[0]} is not expected")
