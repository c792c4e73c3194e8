"""Trying a fused attention kernel against the plain form. What one supports depends on the driver and the card."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from transformer_jax.model.attention import attend
from transformer_jax.model.cache import KeyValues
from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops.attention_kernels import Backend, Heads, fused_attention
from transformer_jax.ops.masks import StructuredMask
from transformer_jax.runtime import hosts, sharding
from transformer_jax.runtime.mesh import traced_on

_TOLERANCE = 0.05  # Of the largest value; it leaves room for rounding to bfloat16.


def failed_trial(
    backend: Backend, config: TransformerConfig, dtype: Any, mesh: Mesh, lengths: Sequence[tuple[int, int]]
) -> str | None:
    """What went wrong on any host, in a few packed rows of each of these source and target `lengths`."""
    rows = 2 * sharding.batch_devices(mesh)
    masks = []
    for source, target in ([_ragged_segments(rows, length) for length in pair] for pair in lengths):
        masks += [
            StructuredMask(source, source),
            StructuredMask(target, target, causal=True),
            StructuredMask(target, source),
        ]

    def largest_error() -> jax.Array:
        return jnp.array([_errors(backend, config, dtype, mesh, mask) for mask in masks]).max()

    reason = None
    try:
        with traced_on(mesh):
            lowered = jax.jit(largest_error, out_shardings=sharding.replicated(mesh)).lower()
        program = lowered.compile()
    except Exception as error:  # Pallas and cuDNN's checks raise many types, the base one too.
        reason = _failure(backend, error)
    if reason := hosts.any_reason(reason):  # A host that ran the trial alone would wait for ever.
        return reason
    try:
        reason = None if float(program()) < _TOLERANCE else f"{backend} gave a wrong result in a trial"
    except jax.errors.JaxRuntimeError as error:
        reason = _failure(backend, error)
    return hosts.any_reason(reason)


def _failure(backend: Backend, error: Exception) -> str:
    return f"{backend} failed a trial: " + str(error).partition("\n")[0]


def _ragged_segments(rows: int, length: int) -> Any:
    """Rows of three sentences and some padding, and rows that are empty."""
    row = np.arange(length, dtype=np.int32) * 4 // length + 1
    return np.resize([row % 4, row * 0], (rows, length))


def _errors(backend: Backend, config: TransformerConfig, dtype: Any, mesh: Mesh, mask: Any) -> list[jax.Array]:
    """Of the output, and of the gradients of queries, keys and values."""
    scale, (rows, length) = config.head_width**-0.5, mask.query_segments.shape
    of_queries = (rows, config.num_heads, length, config.head_width)
    of_keys = (rows, config.num_kv_heads or config.num_heads, mask.key_segments.shape[1], config.head_width)
    shapes = (of_queries, of_keys, of_keys, of_queries)
    drawn = [jax.random.normal(jax.random.key(seed), shape, dtype) for seed, shape in enumerate(shapes)]
    *inputs, cotangent = sharding.split_rows(drawn, mesh)

    def plain(queries: Heads, keys: Heads, values: Heads) -> Heads:
        return attend(queries, KeyValues(keys.mT, values).for_each_of(config.num_heads), mask, None, scale)[0]

    def results(attention: Any) -> tuple:
        output, pull_back = jax.vjp(attention, *inputs)
        return output, *pull_back(cotangent)

    found = results(functools.partial(fused_attention, backend, mask=mask, bias=None, scale=scale))
    return [
        abs(own - expected).max() / abs(expected).max() for own, expected in zip(found, results(plain), strict=True)
    ]
