"""Muon (Jordan et al., 2024): momentum, then the nearest orthogonal matrix.

It gives what `optax.contrib.muon(consistent_rms=0.2)` does, but kernels of one shape are stacked, so a
model's many small matmuls become a few large ones. On a mesh, the devices share that work.
"""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from transformer_jax.ops.mesh_axes import batch_axes

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAM_RMS = 0.2  # Updates get the size of Adam's, so that one learning rate serves both.
_MOST_REPLICAS_PER_MATRIX = 4  # A stack is padded to the number of replicas, and the padding is gathered too.


def scale_by_muon() -> optax.GradientTransformation:
    def init(params: Any) -> optax.EmaState:
        return optax.EmaState(jnp.zeros((), jnp.int32), jax.tree.map(jnp.zeros_like, params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, optax.EmaState]:
        count, momentum = state.count + 1, optax.tree.update_moment(grads, state.ema, _MOMENTUM, 1)

        def nesterov(mean: Array, grad: Array) -> Array:
            return _MOMENTUM * mean / (1 - _MOMENTUM ** (count + 1)) + (1 - _MOMENTUM) * grad / (1 - _MOMENTUM**count)

        kernels, structure = jax.tree.flatten(jax.tree.map(nesterov, momentum, grads))
        return jax.tree.unflatten(structure, _orthogonalize_by_shape(kernels)), optax.EmaState(count, momentum)

    return optax.GradientTransformation(init, update)


def _orthogonalize_by_shape(kernels: list[Array]) -> list[Array]:
    groups = collections.defaultdict(list)
    for index, kernel in enumerate(kernels):
        groups[kernel.shape].append(index)
    results: dict[int, Array] = {}
    for indices in groups.values():
        stack = jnp.stack([kernels[index] for index in indices])
        results.update(zip(indices, _orthogonalize_across_devices(stack), strict=True))
    return [results[index] for index in range(len(kernels))]


def _orthogonalize_across_devices(stack: Float[Array, "*stack rows columns"]) -> Float[Array, "*stack rows columns"]:
    """Data-parallel replicas divide the matrices among them. Over `fsdp` and `tensor`, XLA splits each matmul."""
    mesh, count = jax.sharding.get_abstract_mesh(), math.prod(stack.shape[:-2])
    axis = next((axis for axis in batch_axes(mesh) if axis != "fsdp" and axis in mesh.auto_axes), None)
    if axis is None or not 1 < mesh.shape[axis] <= _MOST_REPLICAS_PER_MATRIX * count:
        return _orthogonalize(stack)

    def split_over(axis: str | None, matrices: Array) -> Array:
        return jax.lax.with_sharding_constraint(matrices, PartitionSpec(axis, *[PartitionSpec.UNCONSTRAINED] * 2))

    # Without the constraints on either side, XLA would spread the split to the single kernels, and move each alone.
    matrices = split_over(None, stack.reshape(count, *stack.shape[-2:]))
    shares = split_over(axis, jnp.pad(matrices, [(0, -count % mesh.shape[axis]), (0, 0), (0, 0)]))
    return split_over(None, split_over(axis, _orthogonalize(shares)))[:count].reshape(stack.shape)


def _orthogonalize(x: Float[Array, "*stack rows columns"]) -> Float[Array, "*stack rows columns"]:
    if x.shape[-2] > x.shape[-1]:
        return _orthogonalize(x.mT).mT
    a, b, c = _NEWTON_SCHULZ

    def iterate(_: int, x: Array) -> Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * (gram @ gram)) @ x

    x /= jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-8
    return jax.lax.fori_loop(0, _ITERATIONS, iterate, x) * (_ADAM_RMS * x.shape[-1] ** 0.5)
