"""Decoding on a CPU: kernels are stored transposed as `[d_out, d_in]`, and attention skips empty cache entries.

XLA repacks a matmul's right operand at every call, which with few rows takes longer than multiplying. As the left
operand of `(Wᵀ xᵀ)ᵀ`, a kernel is read in place, and the few rows are repacked instead.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

_MAX_ROWS = 128
_MIN_COLUMNS = 16  # A sum over fewer does not fill a vector register.
_MAX_ROWS_IN_PLACE = 16  # More rows are faster to transpose first.
_MIN_KEYS_IN_A_ROW = 2**16
_MAX_SHARE_TO_SLICE = 0.6  # A slice is a copy, so a fuller cache is faster to read whole.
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


def should_skip_unused_entries(keys: Float[Array, "batch heads entries d_head"]) -> bool:
    """A small cache is read sooner than a loop over its rows runs."""
    return _kernels_are_transposed.get() and math.prod(keys.shape[1:]) >= _MIN_KEYS_IN_A_ROW


def attend_to_used_entries(
    attend: Callable[..., Array],
    queries: Float[Array, "batch heads beams d_head"],
    keys: Float[Array, "batch heads entries d_head"],
    values: Float[Array, "batch heads entries d_head"],
    allowed: Bool[Array, "batch 1 beams entries"],
    bias: Float[Array, "#batch #heads #beams #entries"] | None,
) -> Array:
    """`attend(queries, keys, values, allowed, bias)`, a row at a time, on the filled part of its KV cache.

    Attention in a decoding step is bound by memory bandwidth. The cache is as long as the longest output needs, so an
    average row has filled only a quarter of it.
    """
    batch, _, entries, _ = keys.shape
    transposed_keys = keys.mT  # As they are stored. A transpose inside the loop would copy the whole cache.
    if bias is not None:
        bias = jnp.broadcast_to(bias, jnp.broadcast_shapes(bias.shape, (1, 1, 1, entries)))
    lengths = np.ceil(entries * np.array([1 / 8, 1 / 4, 1 / 2, 1])).astype(int)
    used = (allowed.any(axis=(1, 2)) * jnp.arange(1, entries + 1)).max(axis=-1)
    choices = (used[:, None] > lengths).sum(axis=-1)

    def of_row(length: int, row: Array) -> Array:
        def start_of(array: Array, axis: int) -> Array:
            sizes = [1, *(length if index == axis else array.shape[index] for index in (1, 2, 3))]
            # The row's index is clamped for an array that all rows share.
            return jax.lax.optimization_barrier(jax.lax.dynamic_slice(array, (row, 0, 0, 0), sizes))

        cached = start_of(transposed_keys, 3).mT, start_of(values, 2)
        return attend(queries[row][None], *cached, start_of(allowed, 3), None if bias is None else start_of(bias, 3))[0]

    branches = [functools.partial(of_row, length) for length in lengths.tolist()]
    return jax.lax.cond(
        jnp.asarray(lengths)[choices].mean() > _MAX_SHARE_TO_SLICE * entries,
        lambda: attend(queries, transposed_keys.mT, values, allowed, bias),
        lambda: jax.lax.map(lambda row: jax.lax.switch(choices[row], branches, row), jnp.arange(batch)),
    )


def _is_transposed(node: Any) -> bool:
    return isinstance(node, Transposed)


def _has_transposed(variables: Any) -> bool:
    return any(map(_is_transposed, jax.tree.leaves(variables, _is_transposed)))
