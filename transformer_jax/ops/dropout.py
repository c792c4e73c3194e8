"""Dropout whose random bits are a hash of the key and of each element's index."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from transformer_jax.ops.activations import in_float32


class Dropout(nn.Module):
    """Zeroes a fraction `rate` of its input when `train` is true, and scales up the rest.

    It draws its mask with a cheap hash of the PRNG key and each element's index, because the Threefry generator of
    `nn.Dropout` is slow on a CPU. The mask does not depend on the mesh, or on rows that are added at the end.
    """

    rate: float

    def __call__(self, x: Float[Array, "*shape"], *, train: bool) -> Float[Array, "*shape"]:
        if not train or self.rate == 0:
            return x
        return in_float32(functools.partial(_drop, rate=self.rate), x, jax.random.key_data(self.make_rng("dropout")))


def _drop(x: Array, key: UInt32[Array, "words"], rate: float) -> Array:
    first, second = key[-2:]
    index = jax.lax.iota(jnp.uint32, x.size).reshape(x.shape)
    keep = _scramble(_scramble(index + first) ^ second) >= jnp.uint32(rate * 2**32)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    # The multiplier is 2^32 over the golden ratio; the shift brings high bits back down.
    return (bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1)
