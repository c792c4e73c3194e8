"""How a model runs, as opposed to what it computes: dtypes, attention kernel, rematerialization and scanning.

A module inherits each of these settings from the module that contains it. So they are set once, on the model, and
also reach the modules inside a user's layer.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

# "plain" is unfused attention, "splash" is Pallas's TPU kernel, and "blocks" is blockwise attention in plain JAX.
Backend = Literal["auto", "plain", "cudnn", "splash", "blocks", "xla"]


@dataclasses.dataclass(frozen=True)
class Execution:
    """The settings in effect for a module, as described in `Model`. A dtype of None follows the module's input."""

    dtype: DTypeLike | None = None
    activation_dtype: DTypeLike | None = None
    attention_backend: Backend = "auto"
    remat: bool = False
    scan_layers: bool = False

    def dtypes_for(self, x: Array) -> tuple[DTypeLike, DTypeLike]:
        """The compute dtype and the activations' dtype of a module whose input is `x`."""
        input_dtype = x.dtype if x.dtype in (jnp.bfloat16, jnp.float16) else jnp.float32
        dtype = input_dtype if self.dtype is None else self.dtype
        return dtype, dtype if self.activation_dtype is None else self.activation_dtype

    def as_activations(self, x: Array) -> Array:
        return cast(x, self.dtypes_for(x)[1])


class Module(nn.Module):
    """A Flax module that inherits the execution settings that it does not set itself."""

    _: dataclasses.KW_ONLY
    dtype: DTypeLike | None = None
    activation_dtype: DTypeLike | None = None

    _inherited = Execution()

    def __post_init__(self) -> None:
        super().__post_init__()
        # Read now, because Flax keeps only a weak reference to a parent.
        ancestor = self.parent
        while isinstance(ancestor, nn.Module) and not isinstance(ancestor, Module):
            ancestor = ancestor.parent
        if isinstance(ancestor, Module):
            object.__setattr__(self, "_inherited", ancestor.execution)

    @property
    def execution(self) -> Execution:
        """The dtypes, attention back end, `remat` and `scan_layers` that are in effect, as one frozen value."""
        given = {name: value for name in vars(self._inherited) if (value := vars(self).get(name)) is not None}
        inherited_dtype = self._inherited.dtype
        if self.dtype is not None and inherited_dtype is not None and jnp.dtype(self.dtype) != inherited_dtype:
            given.setdefault("activation_dtype", None)  # The inherited activation dtype belongs to the inherited dtype.
        return dataclasses.replace(self._inherited, **given)


def inheriting(execution: Execution, module: nn.Module, function: Callable[[Any], Any]) -> Any:
    """Calls `function(module)` with `execution` inherited. `nn.remat` and scans detach a module from its parent."""
    scope: Any = module.scope
    return _Parent(execution, module.clone(parent=None, name=None), parent=scope.rewound())(function)


class _Parent(Module):
    settings: Execution
    inheriting_child: nn.Module

    @property
    def execution(self) -> Execution:
        return self.settings

    def setup(self) -> None:
        nn.share_scope(self, self.inheriting_child)

    def __call__(self, function: Callable[[Any], Any]) -> Any:
        return function(self.inheriting_child)


def cast(x: Array, dtype: DTypeLike) -> Array:
    """`x.astype(dtype)`, except that float32, the default, does not downcast a float64 input."""
    return x if jnp.dtype(dtype) == jnp.float32 and x.dtype == jnp.float64 else x.astype(dtype)
