"""The linear layer, and matmuls in a compute dtype with float32 accumulation."""

import contextlib
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from transformer_jax.ops.cpu_decoding import matmul_kernel_first, should_put_kernel_first
from transformer_jax.ops.execution import Module, cast

XAVIER = nn.initializers.xavier_uniform()


class Linear(Module):
    """`x W + b`, with float32 weights.

    Attributes:
        features: Width of the output.
        use_bias: Whether there is a `b`.
        kernel_init: Draws the initial `W`.
        dtype, activation_dtype: As in `Model`. If unset, they are inherited, or else follow the input.
    """

    features: int
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = XAVIER

    @nn.compact
    def __call__(self, x: Float[Array, "*batch d_in"]) -> Float[Array, "*batch features"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else None
        return project(x, kernel, bias, *self.execution.dtypes_for(x))


def matmul(a: Array, b: Array, dtype: DTypeLike, result_dtype: DTypeLike = jnp.float32) -> Array:
    """`a @ b`, batched too, with the operands cast to `dtype`."""
    if jnp.dtype(dtype) == jnp.float32:
        return _dot(a, b, jnp.float32).astype(result_dtype)
    return _mixed_precision_matmul(a, b, None, dtype, result_dtype)


def project(
    x: Float[Array, "*batch d_in"],
    kernel: Float[Array, "d_in d_out"],
    bias: Float[Array, "d_out"] | None,
    dtype: Any,
    result_dtype: DTypeLike = jnp.float32,
) -> Float[Array, "*batch d_out"]:
    """`x @ kernel + bias`, with the operands cast to `dtype`."""
    # XLA's CPU back end is much faster on the gradient of a 2-D matmul than on that of a batched one.
    rows = x.reshape(-1, x.shape[-1])
    if jnp.dtype(dtype) != jnp.float32:
        output = _mixed_precision_matmul(rows, kernel, bias, dtype, result_dtype)
    elif should_put_kernel_first(rows.shape[0], *kernel.shape):
        output = cast(matmul_kernel_first(rows, kernel, bias), result_dtype)
    else:
        output = _float32_matmul(rows, kernel)
        output = cast(output if bias is None else output + bias, result_dtype)
    return output.reshape(*x.shape[:-1], kernel.shape[-1])


def true_precision(dtype: DTypeLike) -> contextlib.AbstractContextManager:
    """Makes float32 matmuls really float32. JAX's default is TF32 on a GPU and bfloat16 on a TPU.

    It does nothing for another `dtype`, or if the user has set JAX's default precision.
    """
    if jnp.dtype(dtype) != jnp.float32 or jax.default_matmul_precision.value:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("float32")


def _transposed(a: Array) -> Array:
    """`a.T`, for a kernel's gradient. A CPU's fast matmuls need it materialized; an accelerator's do not."""
    return jax.lax.platform_dependent(a.T, cpu=jax.lax.optimization_barrier, default=lambda same: same)


@jax.custom_jvp
def _float32_matmul(a: Array, b: Array) -> Array:
    return a @ b


_float32_matmul.defjvps(lambda tangent, _, a, b: tangent @ b, lambda tangent, _, a, b: _transposed(a).T @ tangent)


def _dot(a: Array, b: Array, result_dtype: DTypeLike) -> Array:
    return jnp.matmul(a, b, preferred_element_type=result_dtype)


def _unmerged(a: Array, b: Array) -> tuple[Array, Array]:
    """XLA merges matmuls that share an operand, such as Q, K and V. On a GPU, slicing the result costs more."""
    return jax.lax.platform_dependent((a, b), cuda=jax.lax.optimization_barrier, default=lambda same: same)


def _kernel_gradient_operands(a: Array, cotangent: Array) -> tuple[Array, Array]:
    a, cotangent = _unmerged(a, cotangent)
    return _transposed(a) if a.ndim == 2 else a.mT, cotangent


def _mixed_precision_matmul(a: Array, b: Array, bias: Array | None, dtype: DTypeLike, result_dtype: DTypeLike) -> Array:
    dtypes = tuple(None if array is None else array.dtype for array in (a, b, bias))
    return _mixed(a, b, bias, dtype, result_dtype, dtypes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _mixed(a: Array, b: Array, bias: Array | None, dtype: DTypeLike, result_dtype: DTypeLike, _: tuple) -> Array:
    """Autodiff would multiply a float32 cotangent in float32, and would round the weights' gradients to `dtype`."""
    output = _dot(*_unmerged(a.astype(dtype), b.astype(dtype)), result_dtype)
    # A bias in the output's dtype is fused into cuBLAS's kernel.
    return output if bias is None else output + bias.astype(result_dtype)


def _forward(a: Array, b: Array, bias: Array | None, dtype: DTypeLike, *rest: tuple) -> tuple[Array, tuple]:
    return _mixed(a, b, bias, dtype, *rest), (a.astype(dtype), b)


def _backward(dtype: DTypeLike, _: DTypeLike, dtypes: tuple, operands: tuple[Array, Array], cotangent: Array) -> tuple:
    """`custom_vjp` casts nothing, so each gradient is computed in its primal's dtype."""
    (a, b), (a_dtype, b_dtype, bias_dtype), rounded = operands, dtypes, cotangent.astype(dtype)
    return (
        _dot(rounded, b.astype(dtype).mT, a_dtype),
        _dot(*_kernel_gradient_operands(a, rounded), b_dtype),
        None if bias_dtype is None else cotangent.sum(axis=0, dtype=jnp.float32).astype(bias_dtype),
    )


_mixed.defvjp(_forward, _backward)
