"""Layer normalization (Ba et al., 2016) and its variant without a mean (Zhang and Sennrich, 2019)."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class LayerNorm(nn.Module):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis, computed in float32."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return (_normalize if x.dtype.itemsize >= 4 else _normalize_16_bits)(self.epsilon, x, scale, bias)


class RMSNorm(nn.Module):
    """`x / sqrt(mean(x²) + epsilon) * scale` over the last axis, computed in float32."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return (_normalize if x.dtype.itemsize >= 4 else _normalize_16_bits)(self.epsilon, x, scale, None)


NORMS = {"layer": LayerNorm, "rms": RMSNorm}


def _normalize(epsilon: float, x: Array, scale: Array, bias: Array | None) -> Array:
    """The plain form. Without a bias it is RMSNorm."""
    centered = x if bias is None else x - _mean(x)
    scaled = centered * jax.lax.rsqrt(_mean(jnp.square(centered)) + epsilon) * scale
    return scaled if bias is None else scaled + bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize_16_bits(epsilon: float, x: Array, scale: Array, bias: Array | None) -> Array:
    """`_normalize` in fewer passes over memory. It saves `x` and two numbers for each row, and no float32 copy."""
    return _forward(epsilon, x, scale, bias)[0]


def _forward(epsilon: float, x: Array, scale: Array, bias: Array | None) -> tuple[Array, tuple]:
    wide = x.astype(jnp.float32)
    mean = jnp.zeros(()) if bias is None else _mean(wide)
    # Both means come from one pass. The cancellation costs less precision than a 16-bit `x` has lost already.
    inverse_deviation = jax.lax.rsqrt(jnp.maximum(_mean(jnp.square(wide)) - jnp.square(mean), 0) + epsilon)
    scaled = (wide - mean) * inverse_deviation * scale
    return (scaled if bias is None else scaled + bias).astype(x.dtype), (x, mean, inverse_deviation, scale, bias)


def _backward(_: float, residuals: tuple, cotangent: Array) -> tuple[Array, Array, Array | None]:
    # Without the barrier, XLA would see the same work twice, and keep the forward pass's arrays after all.
    (x, mean, inverse_deviation, scale, bias), cotangent = jax.lax.optimization_barrier((residuals, cotangent))
    normal, cotangent = (x.astype(jnp.float32) - mean) * inverse_deviation, cotangent.astype(jnp.float32)
    d_normal, rows = cotangent * scale, tuple(range(x.ndim - 1))
    x_gradient = inverse_deviation * (
        d_normal - (0 if bias is None else _mean(d_normal)) - normal * _mean(d_normal * normal)
    )
    bias_gradient = None if bias is None else cotangent.sum(rows).astype(bias.dtype)
    return x_gradient.astype(x.dtype), (cotangent * normal).sum(rows).astype(scale.dtype), bias_gradient


_normalize_16_bits.defvjp(_forward, _backward)


def _mean(x: Array) -> Array:
    return x.mean(axis=-1, keepdims=True)
