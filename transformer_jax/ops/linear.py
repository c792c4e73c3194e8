"""The linear layer. Its product is the only arithmetic that runs in the compute dtype on every device."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float


class Linear(nn.Module):
    """`x W + b`, with float32 weights and a float32 result. Only the factors are rounded to `dtype`."""

    features: int
    dtype: DTypeLike = jnp.float32
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*batch d_in"]) -> Float[Array, "*batch features"]:
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else None
        return project(x, kernel, bias, self.dtype)


def project(
    x: Float[Array, "*batch d_in"],
    kernel: Float[Array, "d_in d_out"],
    bias: Float[Array, "d_out"] | None,
    dtype: DTypeLike,
) -> Float[Array, "*batch d_out"]:
    # XLA's CPU back end is much faster on the gradient of a 2-D product than on that of a batched one.
    rows = x.reshape(-1, x.shape[-1])
    product = _product(rows, kernel) if jnp.dtype(dtype) == jnp.float32 else _rounded_product(rows, kernel, dtype)
    if bias is not None:
        product += bias
    return product.reshape(*x.shape[:-1], kernel.shape[-1])


def _transposed(a: Array) -> Array:
    """`a.T`, for a kernel's gradient. A CPU's fast products need it laid out in memory; an accelerator's do not."""
    return jax.lax.platform_dependent(a.T, cpu=jax.lax.optimization_barrier, default=lambda same: same)


@jax.custom_jvp
def _product(a: Array, b: Array) -> Array:
    return a @ b


_product.defjvps(lambda change, _, a, b: change @ b, lambda change, _, a, b: _transposed(a).T @ change)


def _multiply(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _rounded_product(a: Array, b: Array, dtype: DTypeLike) -> Array:
    """`a @ b` from factors rounded to `dtype`, summed in float32.

    Autodiff would multiply the float32 cotangent unrounded, which makes two of a step's three
    products float32 ones.
    """
    return _multiply(a.astype(dtype), b.astype(dtype))


def _forward(a: Array, b: Array, dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    a, b = a.astype(dtype), b.astype(dtype)
    return _multiply(a, b), (a, b)


def _backward(dtype: DTypeLike, factors: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    a, b = factors
    cotangent = cotangent.astype(dtype)
    return _multiply(cotangent, b.T), _multiply(_transposed(a), cotangent)


_rounded_product.defvjp(_forward, _backward)
