"""Layer normalisation (Ba et al., 2016) and its variant without a mean (Zhang and Sennrich, 2019)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.model.config import TransformerConfig


class LayerNorm(nn.Module):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis, in float32."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        centred = x - x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
        variance = jnp.square(centred).mean(axis=-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + self.epsilon) * scale + bias


class RMSNorm(nn.Module):
    """`x / sqrt(mean(x²) + epsilon) * scale` over the last axis, in float32."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        mean_square = jnp.square(x.astype(jnp.float32)).mean(axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.epsilon) * scale


def new_norm(config: TransformerConfig) -> nn.Module:
    return (RMSNorm if config.norm == "rms" else LayerNorm)(config.norm_epsilon)
