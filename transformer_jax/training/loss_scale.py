"""Dynamic loss scaling (Micikevicius et al., 2018), which keeps small gradients from underflowing in float16."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

# Powers of two, so that scaling is exact.
_SMALLEST, _INITIAL, _LARGEST = 1.0, 2.0**20, 2.0**30
_STEPS_TO_DOUBLE = 500


class LossScale(NamedTuple):
    """The factor on the loss, and for how many steps it has not changed."""

    scale: jax.Array
    steps: jax.Array

    @classmethod
    def create(cls) -> "LossScale":
        return cls(jnp.float32(_INITIAL), jnp.int32(0))


def with_loss_scale(gradient: Callable[[Any], tuple[dict, dict]], state: LossScale) -> tuple[dict, dict, LossScale]:
    """The metrics, the unscaled gradients and the next state, from `gradient(scale) -> (metrics, gradients)`.

    If the gradients overflow, the batch is retried at half the scale, so no update is skipped to find the scale.
    """

    def attempt(carry: tuple) -> tuple:
        scale = carry[0] / 2
        metrics, grads = gradient(scale)
        grads = optax.tree.scale(1 / scale, grads)
        return scale, metrics, grads, jnp.isfinite(optax.tree.norm(grads))

    def needs_a_lower_scale(carry: tuple) -> jax.Array:
        scale, metrics, _, is_finite = carry
        # No scale helps a forward pass that has overflowed.
        return ~is_finite & jnp.isfinite(metrics["loss"]) & (scale > _SMALLEST)

    first: tuple = (2 * state.scale, *optax.tree.zeros_like(jax.eval_shape(gradient, state.scale)), False)
    scale, metrics, grads, is_finite = jax.lax.while_loop(needs_a_lower_scale, attempt, first)
    steps = jnp.where(scale == state.scale, state.steps + 1, 0)
    grown = jnp.where(steps == _STEPS_TO_DOUBLE, jnp.minimum(2 * scale, _LARGEST), scale)
    new = optax.tree.where(is_finite, LossScale(grown, steps % _STEPS_TO_DOUBLE), state)
    return metrics | {"loss_scale": scale}, grads, new
