"""Matmuls in a compute dtype with float32 accumulation, and the linear layer."""

import contextlib
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.ops.cpu_decoding import gains_on_the_left, kernel_on_the_left


def matmul(a: Array, b: Array, dtype: DTypeLike, result_dtype: DTypeLike = jnp.float32) -> Array:
    """`a @ b`, for stacks of matrices too, from factors that are rounded to `dtype`."""
    if jnp.dtype(dtype) == jnp.float32:
        return _multiply(a, b, jnp.float32).astype(result_dtype)
    return _rounded_product(a, b, None, dtype, result_dtype)


def project(
    x: Float[Array, "*batch d_in"],
    kernel: Float[Array, "d_in d_out"],
    bias: Float[Array, "d_out"] | None,
    dtype: DTypeLike,
    result_dtype: DTypeLike = jnp.float32,
) -> Float[Array, "*batch d_out"]:
    """`x @ kernel + bias`, from factors that are rounded to `dtype`."""
    # XLA's CPU back end is much faster on the gradient of a 2-D product than on that of a batched one.
    rows = x.reshape(-1, x.shape[-1])
    if jnp.dtype(dtype) != jnp.float32:
        product = _rounded_product(rows, kernel, bias, dtype, result_dtype)
    elif gains_on_the_left(rows.shape[0], *kernel.shape):
        product = in_dtype(kernel_on_the_left(rows, kernel, bias), result_dtype)
    else:
        product = _product(rows, kernel)
        product = in_dtype(product if bias is None else product + bias, result_dtype)
    return product.reshape(*x.shape[:-1], kernel.shape[-1])


def in_dtype(x: Array, dtype: DTypeLike) -> Array:
    """float32 is the default, and asks for no rounding, so float64 stays as it is."""
    return x if jnp.dtype(dtype) == jnp.float32 and x.dtype == jnp.float64 else x.astype(dtype)


def true_precision(dtype: DTypeLike) -> contextlib.AbstractContextManager:
    """Inside, float32 products are float32. JAX's default is TF32 on a GPU and bfloat16 on a TPU.

    It does nothing for another `dtype`, or if the user has set JAX's default.
    """
    if jnp.dtype(dtype) != jnp.float32 or jax.default_matmul_precision.value:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("float32")


def _transposed(a: Array) -> Array:
    """`a.T`, for a kernel's gradient. A CPU's fast products need it laid out in memory; an accelerator's do not."""
    return jax.lax.platform_dependent(a.T, cpu=jax.lax.optimization_barrier, default=lambda same: same)


@jax.custom_jvp
def _product(a: Array, b: Array) -> Array:
    return a @ b


_product.defjvps(lambda change, _, a, b: change @ b, lambda change, _, a, b: _transposed(a).T @ change)


def _multiply(a: Array, b: Array, result_dtype: DTypeLike) -> Array:
    return jnp.matmul(a, b, preferred_element_type=result_dtype)


def _unmerged(a: Array, b: Array) -> tuple[Array, Array]:
    """XLA joins products that share a factor, such as Q, K and V. Slicing them apart costs a GPU more than it gains."""
    return jax.lax.platform_dependent((a, b), cuda=jax.lax.optimization_barrier, default=lambda same: same)


def _for_gradient(a: Array, cotangent: Array) -> tuple[Array, Array]:
    a, cotangent = _unmerged(a, cotangent)
    return _transposed(a) if a.ndim == 2 else a.mT, cotangent


def _rounded_product(a: Array, b: Array, bias: Array | None, dtype: DTypeLike, result_dtype: DTypeLike) -> Array:
    dtypes = tuple(None if array is None else array.dtype for array in (a, b, bias))
    return _rounded(a, b, bias, dtype, result_dtype, dtypes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _rounded(a: Array, b: Array, bias: Array | None, dtype: DTypeLike, result_dtype: DTypeLike, _: tuple) -> Array:
    """Autodiff would multiply a float32 cotangent unrounded, and would round the weights' gradients."""
    product = _multiply(*_unmerged(a.astype(dtype), b.astype(dtype)), result_dtype)
    # In the product's own dtype, the sum becomes a part of cuBLAS's kernel.
    return product if bias is None else product + bias.astype(result_dtype)


def _forward(a: Array, b: Array, bias: Array | None, dtype: DTypeLike, *rest: tuple) -> tuple[Array, tuple]:
    return _rounded(a, b, bias, dtype, *rest), (a.astype(dtype), b)


def _backward(dtype: DTypeLike, _: DTypeLike, dtypes: tuple, factors: tuple[Array, Array], cotangent: Array) -> tuple:
    """`custom_vjp` casts nothing, so each gradient is made in its primal's dtype."""
    (a, b), (a_dtype, b_dtype, bias_dtype), rounded = factors, dtypes, cotangent.astype(dtype)
    return (
        _multiply(rounded, b.astype(dtype).mT, a_dtype),
        _multiply(*_for_gradient(a, rounded), b_dtype),
        None if bias_dtype is None else cotangent.sum(axis=0, dtype=jnp.float32).astype(bias_dtype),
    )


_rounded.defvjp(_forward, _backward)


class Linear(nn.Module):
    """`x W + b`, with float32 weights. The factors are rounded to `dtype`, and the result to `activation_dtype`."""

    features: int
    dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    activation_dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*batch d_in"]) -> Float[Array, "*batch features"]:
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else None
        return project(x, kernel, bias, self.dtype, self.activation_dtype)
