"""Kernels stored as `[d_out, d_in]`, for decoding on a CPU.

XLA repacks a product's right factor at every call, which with few rows takes longer than multiplying. As the left
factor of `(Wᵀ xᵀ)ᵀ`, a kernel is read where it lies, and the few rows are repacked instead.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

_MOST_ROWS = 128
_FEWEST_COLUMNS = 16  # Sums over fewer do not fill a vector register.
_MOST_ROWS_IN_PLACE = 16  # More are faster to transpose first.
_are_in_use = contextvars.ContextVar("transposed kernels", default=False)


class Transposed(NamedTuple):
    kernel: Float[Array, "d_out d_in"]


def transpose_kernels(params: dict) -> None:
    """In place and one by one, so that each old kernel can be freed before the next is copied."""
    for name, value in params.items():
        if isinstance(value, dict):
            transpose_kernels(value)
        elif name == "kernel" and getattr(value, "ndim", 0) == 2:
            params[name] = Transposed(
                jax.device_put(np.asarray(value).T.copy(), value.sharding if value.committed else None)
            )


@contextlib.contextmanager
def as_usual(variables: dict) -> Iterator[dict]:
    """The variables as a model takes them, while it is traced. `project` turns the kernels back, which XLA cancels."""
    token = _are_in_use.set(_has_transposed(variables))
    try:
        yield jax.tree.map(lambda own: own.kernel.T if _is_transposed(own) else own, variables, is_leaf=_is_transposed)
    finally:
        _are_in_use.reset(token)


def gains_on_the_left(rows: int, d_in: int, d_out: int) -> bool:
    """Otherwise, transposing the rows and the result costs more than repacking the kernel."""
    is_output_layer = d_out >= 16 * d_in  # The search reads its result as it lies.
    return _are_in_use.get() and rows <= _MOST_ROWS and (4 * rows <= d_in or is_output_layer)


def gives_logits_in_columns(variables: Any, rows: int) -> bool:
    """Whether they lie in memory as `[vocab, rows]`, and sums over the vocabulary are faster that way."""
    return _has_transposed(variables) and _FEWEST_COLUMNS <= rows <= _MOST_ROWS


def kernel_on_the_left(
    rows: Float[Array, "rows d_in"], kernel: Float[Array, "d_in d_out"], bias: Array | None
) -> Array:
    """`rows @ kernel + bias`. Without the outer barrier, XLA would swap the factors back."""
    columns = rows.T if len(rows) <= _MOST_ROWS_IN_PLACE else jax.lax.optimization_barrier(rows.T)
    product = jax.lax.optimization_barrier(kernel.T @ columns)
    return (product if bias is None else product + bias[:, None]).T


def _is_transposed(node: Any) -> bool:
    return isinstance(node, Transposed)


def _has_transposed(variables: Any) -> bool:
    return any(map(_is_transposed, jax.tree.leaves(variables, _is_transposed)))
