"""The softmax and the activation functions, with derivatives that save few arrays for the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def in_float32(function: Callable[..., Array], x: Array, *others: Any) -> Array:
    """`function(x, *others)`, computed in float32 and returned in the dtype of `x`.

    With a 16-bit `x`, only the arguments are saved for the backward pass, which recomputes the rest.
    """
    return function(x, *others) if x.dtype.itemsize >= 4 else _recomputed(function, x, *others)


def _widened(function: Callable[..., Array], x: Array, *others: Any) -> Array:
    return function(x.astype(jnp.float32), *others).astype(x.dtype)


def _recomputing_backward(function: Callable[..., Array], arguments: tuple, cotangent: Array) -> tuple:
    # Without the barrier, XLA would see the same work twice, and keep the forward pass's arrays after all.
    arguments, cotangent = jax.lax.optimization_barrier((arguments, cotangent))
    return jax.vjp(functools.partial(_widened, function), *arguments)[1](cotangent)


# `jax.checkpoint` would do the same, but the policy of a checkpoint around it would overrule it.
_recomputed = jax.custom_vjp(_widened, nondiff_argnums=(0,))
_recomputed.defvjp(lambda function, *arguments: (_widened(function, *arguments), arguments), _recomputing_backward)


def softmax(scores: Float[Array, "*batch keys"], mask: Bool[Array, "*#batch #keys"] | None) -> Array:
    """The softmax over the keys where `mask` is true. A row with no such key is all zeros."""
    if mask is None:
        return _softmax(scores, jnp.ones(()))
    # A finite floor, because a row of -inf would give NaN.
    return _softmax(scores + jnp.where(mask, 0.0, -1e30), mask.any(axis=-1, keepdims=True))


@jax.custom_jvp
def _softmax(scores: Array, total: Array) -> Array:
    """Rows that sum to `total`, 1 or 0. The derivative below needs only the result, where autodiff saves more."""
    exponentials = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return exponentials * (total / exponentials.sum(axis=-1, keepdims=True))


_softmax.defjvps(
    lambda tangent, weights, *_: weights * (tangent - (weights * tangent).sum(axis=-1, keepdims=True)), None
)


@jax.custom_jvp
def relu(x: Array) -> Array:
    """Its derivative reads the result and not `x`, so cuBLAS can apply it without ever storing `x`."""
    return jnp.maximum(x, 0)


@relu.defjvp
def _relu_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = relu(*primals)
    # XLA would turn `result > 0` back into `x > 0`.
    return result, jnp.where(result != 0, tangents[0], 0)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "gelu": functools.partial(in_float32, functools.partial(jax.nn.gelu, approximate=False)),
    "gelu_tanh": functools.partial(in_float32, functools.partial(jax.nn.gelu, approximate=True)),
    "silu": functools.partial(in_float32, jax.nn.silu),
}
