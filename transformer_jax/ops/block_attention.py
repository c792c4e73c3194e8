"""Attention one block of scores at a time (Dao et al., 2022), in plain JAX. Blocks that are wholly masked are skipped.

The forward pass saves only each query's output and log-sum-exp. The backward pass recomputes each block.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from transformer_jax.ops.masks import LazyArray

Heads = Float[Array, "batch heads length d_head"]
Block = Float[Array, "heads queries keys"]
Corner = Int[Array, "3"]  # A block's row, first query and first key.

MASKED = -1e30  # Finite, because a row of -inf would give NaN.
_LARGEST_BLOCK = 512  # On two cores, 1,024 is a tenth slower. 256 is a third slower, or equal with a thread per core.
_QUERIES_AT_ONCE = 300


class DistanceBias(LazyArray, struct.PyTreeNode, eq=False):
    """A bias on the scores that depends only on `key - query`, which runs from `1 - length` to `length - 1`."""

    values: Float[Array, "heads distances"]

    def dense(self) -> Float[Array, "1 heads length length"]:
        return _diagonals(self.values, (self.values.shape[-1] + 1) // 2)[None]


class _Layout(NamedTuple):
    causal: bool
    by_distance: bool
    queries: int  # In a block.
    keys: int


class _Inputs(NamedTuple):
    queries: Heads
    keys: Heads
    values: Heads
    bias: Array | None
    query_ids: Int[Array, "batch 1 queries 1"]
    key_ids: Int[Array, "batch 1 keys 1"]


def attend_in_blocks(
    causal: bool, by_distance: bool, queries: Heads, keys: Heads, values: Heads, bias: Array | None, *ids: Array
) -> Heads:
    """`softmax(Q Kᵀ + bias) V` in float32, over the keys that have the query's id, unless that is 0.

    `ids` are the queries' and the keys', as `[batch, 1, length]`. `bias` is `[batch, heads, queries, keys]`, or
    `by_distance`, `[batch, heads, 1, distances]`.
    """
    lengths = queries.shape[2], keys.shape[2]
    sizes = [math.ceil(length / math.ceil(length / _LARGEST_BLOCK)) for length in lengths]
    more_queries, more_keys = (-length % size for length, size in zip(lengths, sizes, strict=True))

    def padded(x: Array, down: int, across: tuple[int, int] = (0, 0)) -> Array:
        return jnp.pad(x, [(0, 0), (0, 0), (0, down), across])

    if bias is not None:
        bias = padded(bias, 0, (more_queries, more_keys)) if by_distance else padded(bias, more_queries, (0, more_keys))
    inputs = _Inputs(
        padded(queries, more_queries),
        padded(keys, more_keys),
        padded(values, more_keys),
        bias,
        padded(ids[0][..., None], more_queries),
        padded(ids[1][..., None], more_keys),
    )
    return _attention(_Layout(causal, by_distance, *sizes), inputs)[:, :, : lengths[0]]


@jax.custom_vjp
def attend_unmasked(queries: Heads, keys: Heads, values: Heads) -> Heads:
    """`softmax(Q Kᵀ) V` where every query sees every key. Without a gradient, it is a quarter faster than in blocks."""

    def of_head(head: tuple[Array, Array, Array]) -> Array:
        def of_query(query: Array) -> Array:
            scores = query @ head[1]
            weights = jnp.exp(scores - scores.max())
            return weights @ head[2] / weights.sum()

        return jax.lax.map(of_query, head[0], batch_size=_QUERIES_AT_ONCE)

    heads = tuple(x.reshape(-1, *x.shape[2:]) for x in (queries, keys.mT, values))
    return jax.lax.map(of_head, heads).reshape(*queries.shape[:3], -1)


def _in_blocks_with_vjp(*heads: Heads) -> tuple[Heads, Any]:
    ids = [jnp.ones((len(x), 1, x.shape[2]), jnp.int32) for x in heads[:2]]
    return jax.vjp(
        lambda queries, keys, values: attend_in_blocks(False, False, queries, keys, values, None, *ids), *heads
    )


attend_unmasked.defvjp(_in_blocks_with_vjp, lambda vjp, cotangent: vjp(cotangent))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(layout: _Layout, inputs: _Inputs) -> Heads:
    return _forward(layout, inputs)[0]


def _forward(layout: _Layout, inputs: _Inputs) -> tuple[Heads, tuple]:
    corners, count = _visible_blocks(layout, inputs)

    def add_block(index: Array, sums: tuple) -> tuple:
        """The sums so far are relative to the largest score so far."""
        row, query, key = corner = corners[index]
        largest, total, output = (_take(x, row, query, layout.queries) for x in sums)
        scores = _scores(layout, inputs, corner)
        new = jnp.maximum(largest, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new), jnp.exp(largest - new)
        total = decay * total + weights.sum(axis=-1, keepdims=True)
        output = decay * output + weights @ _take(inputs.values, row, key, layout.keys)
        return tuple(_put(x, part, row, query) for x, part in zip(sums, (new, total, output), strict=True))

    zeros = jnp.zeros((*inputs.queries.shape[:3], 1), jnp.float32)
    start = zeros + MASKED / 2, zeros, jnp.broadcast_to(zeros, (*zeros.shape[:3], inputs.values.shape[3]))
    largest, total, output = jax.lax.fori_loop(0, count, add_block, start)
    total = jnp.where(total > 0, total, 1)  # A query that may attend to no key gets zeros.
    return output / total, (inputs, output / total, largest + jnp.log(total))


def _backward(layout: _Layout, residuals: tuple, cotangent: Heads) -> tuple[_Inputs]:
    inputs, output, log_total = residuals
    corners, count = _visible_blocks(layout, inputs)
    per_query = inputs.queries, cotangent, (cotangent * output).sum(axis=-1, keepdims=True), log_total

    def add_block(index: Array, sums: tuple) -> tuple:
        row, query, key = corner = corners[index]
        queries, d_output, mean, block_log_total = (_take(x, row, query, layout.queries) for x in per_query)
        keys, values = (_take(x, row, key, layout.keys) for x in (inputs.keys, inputs.values))
        weights = jnp.exp(_scores(layout, inputs, corner) - block_log_total)
        d_scores = weights * (d_output @ values.mT - mean)
        return (
            _add(sums[0], d_scores @ keys, row, query),
            _add(sums[1], _transposed_matmul(d_scores, queries), row, key),
            _add(sums[2], _transposed_matmul(weights, d_output), row, key),
            None if inputs.bias is None else _add_to_bias(layout, sums[3], d_scores, corner, inputs.queries.shape[2]),
        )

    gradients = jax.lax.fori_loop(0, count, add_block, jax.tree.map(jnp.zeros_like, inputs[:4]))
    return (_Inputs(*gradients, None, None),)  # type: ignore[call-arg]


_attention.defvjp(_forward, _backward)


def _visible_blocks(layout: _Layout, inputs: _Inputs) -> tuple[Int[Array, "blocks 3"], Int[Array, ""]]:
    """The corners of the blocks whose ranges of ids overlap, and how many those are."""
    limits, ranges = jnp.iinfo(jnp.int32), []
    for ids, size in ((inputs.query_ids, layout.queries), (inputs.key_ids, layout.keys)):
        ids = ids.reshape(len(ids), -1, size)
        ranges += [ids.min(-1, where=ids != 0, initial=limits.max), ids.max(-1, where=ids != 0, initial=limits.min)]
    visible = (ranges[0][:, :, None] <= ranges[3][:, None]) & (ranges[2][:, None] <= ranges[1][:, :, None])
    if layout.causal:
        _, down, across = jnp.indices(visible.shape, sparse=True)
        visible &= (down + 1) * layout.queries > across * layout.keys
    return jnp.argwhere(visible, size=visible.size) * jnp.array([1, layout.queries, layout.keys]), visible.sum()


def _scores(layout: _Layout, inputs: _Inputs, corner: Corner) -> Block:
    row, query, key = corner
    queries, query_ids = (_take(x, row, query, layout.queries) for x in (inputs.queries, inputs.query_ids))
    keys, key_ids = (_take(x, row, key, layout.keys) for x in (inputs.keys, inputs.key_ids))
    allowed = (query_ids == key_ids.mT) & (key_ids.mT != 0)
    if layout.causal:
        allowed &= query + jnp.arange(layout.queries)[:, None] >= key + jnp.arange(layout.keys)
    added = jnp.where(allowed, 0.0, MASKED)
    if inputs.bias is not None:
        window = jax.lax.dynamic_slice(inputs.bias, *_window(layout, inputs.bias, corner, inputs.queries.shape[2]))
        added += _as_block(layout, window)
    return queries @ keys.mT + jax.lax.optimization_barrier(added)  # Or each use of the scores would recompute it.


def _window(layout: _Layout, bias: Array, corner: Corner, length: int) -> tuple[tuple, tuple[int, ...]]:
    """The start and the shape of a block's part of the bias."""
    row, query, key = corner
    if layout.by_distance:
        first = key - query + length - layout.queries
        return (row, 0, 0, first), (1, bias.shape[1], 1, layout.queries + layout.keys - 1)
    return (row, 0, query, key), (1, bias.shape[1], layout.queries, layout.keys)


def _as_block(layout: _Layout, window: Array) -> Block:
    return _diagonals(window[0, :, 0], layout.queries) if layout.by_distance else window[0]


def _add_to_bias(layout: _Layout, total: Array, d_scores: Block, corner: Corner, length: int) -> Array:
    start, shape = _window(layout, total, corner, length)
    window = jax.lax.dynamic_slice(total, start, shape)
    [part] = jax.vjp(functools.partial(_as_block, layout), window)[1](d_scores)
    return jax.lax.dynamic_update_slice(total, window + part, start)


def _diagonals(values: Float[Array, "heads count"], rows: int) -> Block:
    """`result[h, i, j] = values[h, j - i + rows - 1]`. Read in rows one too short, copies of `values` shift by one."""
    heads, count = values.shape
    copies = jnp.tile(jnp.pad(values, [(0, 0), (0, 1)]), (1, rows))
    return copies[:, rows - 1 : rows - 1 + rows * count].reshape(heads, rows, count)[..., : count - rows + 1]


def _transposed_matmul(block: Block, narrow: Array) -> Array:
    """`block.mT @ narrow`. A CPU would copy the block to transpose it."""
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(narrow.mT) @ block).mT


def _take(x: Array, row: Array, start: Array, size: int) -> Array:
    return jax.lax.dynamic_slice(x, (row, 0, start, 0), (1, x.shape[1], size, x.shape[3]))[0]


def _put(x: Array, part: Array, row: Array, start: Array) -> Array:
    return jax.lax.dynamic_update_slice(x, part[None], (row, 0, start, 0))


def _add(x: Array, part: Array, row: Array, start: Array) -> Array:
    return _put(x, _take(x, row, start, part.shape[1]) + part, row, start)
