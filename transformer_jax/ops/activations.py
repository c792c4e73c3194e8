"""The softmax and the feed-forward activations, with derivatives that keep little."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer_jax.ops.elementwise import in_float32


def softmax(scores: Float[Array, "*batch keys"], mask: Bool[Array, "*#batch #keys"] | None) -> Array:
    """Over the keys where `mask` is true. A row with no such key is all zeros."""
    if mask is None:
        return _softmax(scores, jnp.ones(()))
    # A finite floor, because a row of -inf would give NaN.
    return _softmax(scores + jnp.where(mask, 0.0, -1e30), mask.any(axis=-1, keepdims=True))


@jax.custom_jvp
def _softmax(scores: Array, total: Array) -> Array:
    """Rows that sum to `total`, 1 or 0. The derivative below needs only the result, where autodiff's keeps more."""
    exponentials = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return exponentials * (total / exponentials.sum(axis=-1, keepdims=True))


_softmax.defjvps(lambda change, weights, *_: weights * (change - (weights * change).sum(axis=-1, keepdims=True)), None)


@jax.custom_jvp
def relu(x: Array) -> Array:
    """Its derivative reads the result and not `x`, so cuBLAS can apply it without ever storing `x`."""
    return jnp.maximum(x, 0)


@relu.defjvp
def _relu_derivative(primals: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    result = relu(*primals)
    # XLA would turn `result > 0` back into `x > 0`.
    return result, jnp.where(result != 0, changes[0], 0)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "gelu": functools.partial(in_float32, functools.partial(jax.nn.gelu, approximate=False)),
    "gelu_tanh": functools.partial(in_float32, functools.partial(jax.nn.gelu, approximate=True)),
    "silu": functools.partial(in_float32, jax.nn.silu),
}
