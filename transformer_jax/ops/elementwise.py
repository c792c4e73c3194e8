"""Cheap float32 arithmetic on 16-bit activations, which leaves no float32 array in memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def in_float32(function: Callable[..., Array], x: Array, *others: Any) -> Array:
    """`function(x, *others)`, computed in float32 and returned in the dtype of `x`.

    With a 16-bit `x`, only the arguments are kept for the backward pass, which computes the rest again.
    """
    return function(x, *others) if x.dtype.itemsize >= 4 else _recomputed(function, x, *others)


def _widened(function: Callable[..., Array], x: Array, *others: Any) -> Array:
    return function(x.astype(jnp.float32), *others).astype(x.dtype)


def _backward(function: Callable[..., Array], arguments: tuple, cotangent: Array) -> tuple:
    # Without the barrier, XLA would see the same work twice, and keep the forward pass's arrays after all.
    arguments, cotangent = jax.lax.optimization_barrier((arguments, cotangent))
    return jax.vjp(functools.partial(_widened, function), *arguments)[1](cotangent)


# `jax.checkpoint` would do the same, but the policy of a checkpoint around it would overrule it.
_recomputed = jax.custom_vjp(_widened, nondiff_argnums=(0,))
_recomputed.defvjp(lambda function, *arguments: (_widened(function, *arguments), arguments), _backward)
