"""Fused attention kernels, which never store the attention weights. The plain form is `model.attention.attend`."""

import functools
import math
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from transformer_jax.errors import InputError
from transformer_jax.ops.block_attention import MASKED, DistanceBias, Heads, attend_in_blocks, attend_unmasked
from transformer_jax.ops.execution import Backend
from transformer_jax.ops.masks import Mask
from transformer_jax.ops.mesh_axes import TENSOR_AXIS, axes_that_split, axes_that_split_rows, device_count

Bias = Float[Array, "#batch #heads queries keys"] | DistanceBias

SPLASH_BLOCK = 128
_LARGEST_SPLASH_BLOCK = 512
MIN_SPLASH_LENGTH = 512  # The scores of shorter rows take little memory, so a kernel has little to save.
MOST_PLAIN_SCORES = 256**2  # Per head. Up to this many fit in a CPU's cache, where "blocks" gains nothing.
CUDNN_HEAD_WIDTHS = range(8, 129, 8)


def choose_kernel(backend: Backend, queries: Heads, keys: Heads, mask: Mask, bias: Bias | None) -> Backend:
    """The back end for one call: `backend` if it supports these inputs, and otherwise "plain"."""
    if backend not in get_args(Backend):
        raise InputError(f"the attention back end must be one of {get_args(Backend)}, not {backend!r}")
    if mask.position is not None:  # A decoding step has too few queries for a kernel to pay off.
        return "plain"
    if backend == "auto":
        backend = _default_kernel(queries, keys)
    is_unsupported = (
        (backend == "cudnn" and queries.shape[3] not in CUDNN_HEAD_WIDTHS)
        or (backend == "splash" and (bias is not None or mask.pattern is not None))
        or (backend == "blocks" and queries.shape[2] * keys.shape[2] <= MOST_PLAIN_SCORES)
    )
    return "plain" if is_unsupported else backend


def _default_kernel(queries: Heads, keys: Heads) -> Backend:
    if queries.dtype.itemsize > 2 or any(map(jax.export.is_symbolic_dim, (*queries.shape, *keys.shape))):
        return "plain"
    device = default_device()
    if device.platform == "tpu":
        return "splash" if queries.dtype == jnp.bfloat16 and keys.shape[2] >= MIN_SPLASH_LENGTH else "plain"
    is_ampere_or_later = "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
    return "cudnn" if is_ampere_or_later else "plain"


def default_device() -> Any:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def fused_attention(
    backend: Backend, queries: Heads, keys: Heads, values: Heads, mask: Mask, bias: Bias | None, scale: float
) -> Heads:
    """`softmax(scale Q Kᵀ + bias) V`. Keys and values may have fewer heads, each for a group of query heads."""
    if backend == "blocks":
        return _blocks(queries, keys, values, mask, bias, scale)
    if backend == "splash":
        output = _splash(queries, keys, values, mask, scale)
    else:
        output = _dot_product_attention(backend, queries, keys, values, mask, bias, scale)
    if mask.pattern is None and mask.key_segments is None:
        return output
    # For a fully masked query, the kernels return an average of the values. Plain attention returns zeros; match it.
    allowed = mask.as_array((*queries.shape[:3], keys.shape[2]))
    return jnp.where(allowed.any(axis=-1, keepdims=True), output, 0)  # type: ignore[union-attr]


def _dot_product_attention(
    backend: Any, queries: Heads, keys: Heads, values: Heads, mask: Mask, bias: Bias | None, scale: float
) -> Heads:
    """cuDNN takes causality as a flag. It has no packed layout, so segments become a dense mask.

    It adds the mask to the bias. So rows that need no mask share one bias, and others get a copy each.
    """
    shape = (*queries.shape[:3], keys.shape[2])
    allowed = mask.replace(causal=False).as_array(shape)
    if allowed is None and (shape[2] % 2 or shape[3] % 2):
        allowed = jnp.ones((1, 1, 1, 1), bool)  # Lengths are padded to be even, and the extra key needs a mask.
    if allowed is not None:
        allowed = _padded(jnp.broadcast_to(allowed, (*allowed.shape[:2], *shape[2:])), 2, axes=(2, 3))
        seen = Mask(pattern=allowed, causal=mask.causal).as_array((*shape[:2], *allowed.shape[2:]))
        allowed |= ~seen.any(axis=-1, keepdims=True)  # type: ignore[union-attr]  # A row with no key could give NaN.
    if bias is not None:
        bias = jnp.array(bias, ndmin=4)
        rows = max(len(bias), 1 if allowed is None else len(allowed))
        bias = _padded(jnp.broadcast_to(bias, (rows, *shape[1:])), 2, axes=(2, 3))

    def kernel(queries: Heads, keys: Heads, values: Heads, bias: Array | None, allowed: Array | None) -> Heads:
        query, key, value = (x.swapaxes(1, 2) for x in (queries, keys, values))
        bias = None if bias is None else bias.astype(query.dtype)  # Only here, so that devices sum float32 gradients.
        return jax.nn.dot_product_attention(
            query, key, value, bias, allowed, scale=scale, is_causal=mask.causal, implementation=backend
        ).swapaxes(1, 2)

    inputs = (_padded(x, 2, axes=(2,)) for x in (queries, keys, values))
    return _on_each_device(kernel, *inputs, bias, allowed)[:, :, : shape[2]]


def _blocks(queries: Heads, keys: Heads, values: Heads, mask: Mask, bias: Any, scale: float) -> Heads:
    shape, by_distance = (*queries.shape[:3], keys.shape[2]), isinstance(bias, DistanceBias)
    if mask.pattern is not None:
        masked = jnp.where(Mask(pattern=mask.pattern).as_array(shape), 0.0, MASKED)  # type: ignore[arg-type]
        bias, by_distance = masked if bias is None else masked + jnp.asarray(bias), False
    if by_distance:
        bias, shape = bias.values[:, None], (*shape[:2], 1, bias.values.shape[-1])
    wide = [jnp.repeat(x.astype(jnp.float32), queries.shape[1] // x.shape[1], axis=1) for x in (queries, keys, values)]
    if bias is None and not mask.causal and mask.key_segments is None and mask.query_segments is None:
        return _on_each_device(attend_unmasked, wide[0] * scale, *wide[1:]).astype(queries.dtype)
    bias = None if bias is None else jnp.broadcast_to(bias, shape).astype(jnp.float32)
    kernel = functools.partial(attend_in_blocks, mask.causal, by_distance)
    output = _on_each_device(kernel, wide[0] * scale, wide[1], wide[2], bias, *_segment_ids(mask, queries, keys))
    return output.astype(queries.dtype)


def _segment_ids(mask: Mask, queries: Heads, keys: Heads) -> list[Array]:
    """The query and key segment ids as `[batch, 1, length]`, filled in if the mask lacks them."""
    query_ids, key_ids = mask.query_segments, mask.key_segments
    if query_ids is None or key_ids is None:
        query_ids, key_ids = jnp.ones(1), jnp.ones(1) if key_ids is None else key_ids != 0
    sides = (query_ids, queries), (key_ids, keys)
    return [jnp.broadcast_to(ids, (len(x), x.shape[2])).astype(jnp.int32)[:, None] for ids, x in sides]


def _splash(queries: Heads, keys: Heads, values: Heads, mask: Mask, scale: float) -> Heads:
    """The kernel compares segment ids itself, and skips the blocks that causality masks."""
    scaled = (queries.astype(jnp.float32) * scale).astype(queries.dtype)
    inputs = [_padded(x, SPLASH_BLOCK, axes=(2,)) for x in (scaled, keys, values, *_segment_ids(mask, queries, keys))]

    def kernel(*inputs: Array) -> Heads:
        compiled, interpreted = (functools.partial(_splash_rows, mask.causal, interpret) for interpret in (False, True))
        return jax.lax.platform_dependent(*inputs, tpu=compiled, default=interpreted)

    return _on_each_device(kernel, *inputs)[:, :, : queries.shape[2]]


def _splash_rows(causal: bool, interpret: bool, queries: Heads, keys: Heads, values: Heads, *ids: Array) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas is slow to import.

    lengths = queries.shape[2], keys.shape[2]
    rows, columns = (math.gcd(length, _LARGEST_SPLASH_BLOCK) for length in lengths)
    blocks = splash.BlockSizes(rows, columns, block_q_dkv=rows, block_kv_dkv=columns, use_fused_bwd_kernel=True)
    pattern = splash.CausalMask(lengths) if causal else splash.FullMask(lengths)
    one_row = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([pattern] * queries.shape[1]), block_sizes=blocks, interpret=interpret
    )
    return jax.vmap(one_row)(queries, keys, values, splash.SegmentIds(*(side[:, 0] for side in ids)))


def _on_each_device(kernel: Callable[..., Heads], queries: Heads, keys: Heads, *others: Array | None) -> Heads:
    """XLA cannot partition a kernel, so `shard_map` splits the batch and the heads, which are the first two axes."""
    rows = axes_that_split_rows(len(queries))
    heads = axes_that_split((TENSOR_AXIS,), queries.shape[1], keys.shape[1])
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.are_all_axes_auto or device_count(mesh.axis_names) == 1:
        return kernel(queries, keys, *others)
    specs = [
        None if x is None else PartitionSpec(rows if len(x) > 1 else None, heads if x.shape[1] > 1 else None)
        for x in (queries, keys, *others)
    ]
    return jax.shard_map(kernel, in_specs=tuple(specs), out_specs=specs[0], check_vma=False)(queries, keys, *others)


def _padded(x: Array, multiple: int, axes: tuple[int, ...]) -> Array:
    return jnp.pad(x, [(0, -size % multiple if axis in axes else 0) for axis, size in enumerate(x.shape)])
