"""The bridge between our Flax Linen models and Flax NNX."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from transformer_jax.errors import InputError
from transformer_jax.model.base import Model


def to_nnx(model: Model, variables: Mapping[str, Any], *, rngs: nnx.Rngs | None = None) -> nnx.bridge.ToNNX:
    """`model` as an NNX module whose `nnx.Param`s are copies of `variables`. It has the model's methods.

    `rngs` gives the dropout keys for `train=True`, and defaults to `nnx.Rngs(dropout=0)`.
    """
    if "params" not in variables:
        raise InputError('to_nnx takes the model\'s variables; for weights alone, pass {"params": weights}')
    module = nnx.bridge.ToNNX(model, rngs=nnx.Rngs(dropout=0) if rngs is None else rngs)
    # `lazy_init` would first create random weights of the same size.
    for name, weights in variables["params"].items():
        setattr(module, name, nnx.data(jax.tree.map(lambda weight: nnx.Param(jnp.array(weight)), weights)))
    return module


def from_nnx(module: nnx.Module) -> dict:
    """The Linen variables of a module that `to_nnx` made, as `model.apply` and `save` take them."""
    return {"params": nnx.to_pure_dict(nnx.state(module, nnx.Param))}
