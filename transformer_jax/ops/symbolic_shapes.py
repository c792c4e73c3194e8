"""Lengths of sequences, which `jax.export` may trace as symbols."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.errors import InputError


def check_length(length: int, max_len: int) -> None:
    """A symbol must be known to fit. The exported function then refuses a longer input."""
    try:
        if length > max_len:
            raise InputError(f"a sequence of {length} tokens is longer than max_len ({max_len})")
    except jax.errors.InconclusiveDimensionOperation:
        raise InputError(
            f"a sequence of {length} tokens may be longer than max_len ({max_len}); "
            f'give jax.export.symbolic_shape constraints=["{length} <= {max_len}"]'
        ) from None


def numpy_for(length: int) -> ModuleType:
    """NumPy, whose results become constants of the compiled program, unless `length` is a symbol."""
    return jnp if jax.export.is_symbolic_dim(length) else np


def first_rows(matrix: jax.Array | np.ndarray, length: int) -> jax.Array | np.ndarray:
    # Too long a symbolic slice would fail in the compiler, before the check that names the bound.
    return jnp.take(matrix, jnp.arange(length), axis=0) if jax.export.is_symbolic_dim(length) else matrix[:length]
