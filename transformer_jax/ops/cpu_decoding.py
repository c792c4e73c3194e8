"""Faster decoding on a CPU, with kernels stored transposed as `[d_out, d_in]`.

XLA repacks a matmul's right operand at every call, which with few rows takes longer than multiplying. As the left
operand of `(Wᵀ xᵀ)ᵀ`, a kernel is read in place, and the few rows are repacked instead.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

_MAX_ROWS = 128
_MIN_COLUMNS = 16  # A sum over fewer does not fill a vector register.
_MAX_ROWS_IN_PLACE = 16  # More rows are faster to transpose first.
_kernels_are_transposed = contextvars.ContextVar("transposed kernels", default=False)


class Transposed(NamedTuple):
    kernel: Float[Array, "d_out d_in"]


def transpose_kernels(params: dict) -> None:
    """Works in place and one kernel at a time, so that each old kernel can be freed before the next is copied."""
    for name, value in params.items():
        if isinstance(value, dict):
            transpose_kernels(value)
        elif name == "kernel" and getattr(value, "ndim", 0) == 2:
            params[name] = Transposed(
                jax.device_put(np.asarray(value).T.copy(), value.sharding if value.committed else None)
            )


@contextlib.contextmanager
def untransposed(variables: dict) -> Iterator[dict]:
    """The variables in the shapes that a model expects. Inside, `project` transposes again, and XLA cancels both."""
    token = _kernels_are_transposed.set(_has_transposed(variables))
    try:
        yield jax.tree.map(lambda w: w.kernel.T if _is_transposed(w) else w, variables, is_leaf=_is_transposed)
    finally:
        _kernels_are_transposed.reset(token)


def should_put_kernel_first(rows: int, d_in: int, d_out: int) -> bool:
    """With many rows, transposing the input and the result costs more than repacking the kernel."""
    is_output_layer = d_out >= 16 * d_in  # The search reads the logits without transposing them.
    return _kernels_are_transposed.get() and rows <= _MAX_ROWS and (4 * rows <= d_in or is_output_layer)


def has_column_major_logits(variables: Any, rows: int) -> bool:
    """Whether the logits are laid out as `[vocab, rows]`, and reducing over the vocabulary is faster that way."""
    return _has_transposed(variables) and _MIN_COLUMNS <= rows <= _MAX_ROWS


def matmul_kernel_first(
    rows: Float[Array, "rows d_in"], kernel: Float[Array, "d_in d_out"], bias: Array | None
) -> Array:
    """`rows @ kernel + bias`. Without the outer barrier, XLA would swap the operands back."""
    columns = rows.T if len(rows) <= _MAX_ROWS_IN_PLACE else jax.lax.optimization_barrier(rows.T)
    output = jax.lax.optimization_barrier(kernel.T @ columns)
    return (output if bias is None else output + bias[:, None]).T


def _is_transposed(node: Any) -> bool:
    return isinstance(node, Transposed)


def _has_transposed(variables: Any) -> bool:
    return any(map(_is_transposed, jax.tree.leaves(variables, _is_transposed)))
