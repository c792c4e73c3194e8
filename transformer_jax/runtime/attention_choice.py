"""Choosing the attention back end: by its stated conditions, and then by a trial on the run's own mesh."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from transformer_jax.errors import InputError
from transformer_jax.model.attention import attend
from transformer_jax.model.cache import KeyValues
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.ops.attention_kernels import Backend, fused_attention
from transformer_jax.ops.masks import StructuredMask
from transformer_jax.ops.mesh_axes import TENSOR_AXIS
from transformer_jax.runtime import hosts, sharding
from transformer_jax.runtime.devices import is_ampere_or_later
from transformer_jax.runtime.mesh import traced_on

AttentionChoice = Literal["auto", "plain", "cudnn", "splash"]

_NAMES = {"cudnn": "cuDNN", "splash": "splash"}
# A shorter row is a single block of the kernel, which then has nothing to skip and little memory to save.
_SHORTEST_FOR_SPLASH = 512
_TOLERANCE = 0.05  # Of the largest value. Rounding to bfloat16 stays five times below it.


def choose_attention(
    model: Transformer, asked: AttentionChoice, mesh: Mesh, device: Any, lengths: tuple[int, int]
) -> tuple[Backend, str]:
    """The back end for rows of these source and target `lengths`, and words that say which and why."""
    if asked == "plain":
        return "plain", "plain attention (as asked)"
    backend: Backend = asked if asked != "auto" else "splash" if device.platform == "tpu" else "cudnn"
    reason = _obstacle(backend, model, mesh, device)
    if asked == "auto" and backend == "splash" and max(lengths) < _SHORTEST_FOR_SPLASH:
        reason = reason or f"splash gains only on rows of {_SHORTEST_FOR_SPLASH} slots or more"
    reason = reason or failed_trial(backend, model.config, model.dtype, mesh, lengths)
    if hosts.largest(bool(reason)) and not reason:
        reason = f"{_NAMES[backend]} cannot be used on another host"
    if reason and asked != "auto":
        raise InputError(f"training.attention={asked} cannot be used: {reason}")
    return ("plain", f"plain attention ({reason})") if reason else (backend, f"{_NAMES[backend]} attention")


def _obstacle(backend: Backend, model: Transformer, mesh: Mesh, device: Any) -> str | None:
    config, tensor = model.config, mesh.shape[TENSOR_AXIS]
    heads = config.num_kv_heads or config.num_heads
    own = {
        "cudnn": {
            "needs an NVIDIA GPU from Ampere on": is_ampere_or_later(device),
            "needs bfloat16": model.dtype == jnp.bfloat16,
            "needs a head width that is a multiple of 8, up to 128": config.head_width in range(8, 129, 8),
            "would round the relative bias to bfloat16": config.positions != "relative",
        },
        "splash": {
            "needs a TPU": device.platform == "tpu",
            "needs bfloat16": model.dtype == jnp.bfloat16,
            "takes no relative bias": config.positions != "relative",
        },
    }
    conditions = own[backend] | {
        "has no attention dropout": not config.attention_dropout,
        f"needs mesh.tensor ({tensor}) to divide the {heads} heads of keys and values": heads % tensor == 0,
    }
    return next((f"{_NAMES[backend]} {reason}" for reason, holds in conditions.items() if not holds), None)


def failed_trial(
    backend: Backend, config: TransformerConfig, dtype: Any, mesh: Mesh, lengths: tuple[int, int]
) -> str | None:
    """Compares outputs and gradients with the plain form: what a kernel supports depends on the driver and the card."""

    def largest_error() -> jax.Array:
        rows, scale = 2 * sharding.batch_devices(mesh), config.head_width**-0.5
        source, target = (_ragged_segments(rows, length) for length in lengths)
        errors = []
        for mask in StructuredMask(target, target, causal=True), StructuredMask(target, source):

            def plain(queries: Any, keys: Any, values: Any, mask: StructuredMask = mask) -> jax.Array:
                return attend(queries, KeyValues(keys.mT, values).for_each_of(config.num_heads), mask, None, scale)[0]

            def fused(*inputs: Any, mask: StructuredMask = mask) -> jax.Array:
                return fused_attention(backend, *inputs, mask, None, scale)  # type: ignore[call-arg, arg-type]

            *inputs, cotangent = sharding.split_rows(_random_heads(config, dtype, mask), mesh)
            results = [(output, *back(cotangent)) for output, back in (jax.vjp(f, *inputs) for f in (fused, plain))]
            errors += [
                abs(found - expected).max() / abs(expected).max() for found, expected in zip(*results, strict=True)
            ]
        return jnp.array(errors).max()

    try:
        with traced_on(mesh):
            lowered = jax.jit(largest_error, out_shardings=sharding.replicated(mesh)).lower()
        program = lowered.compile()
    except Exception as error:  # Pallas and cuDNN's checks raise many types, the base one too.
        program, reason = None, f"{backend} failed a trial: {str(error).partition(chr(10))[0]}"
    if hosts.largest(program is None):  # A host that ran the trial alone would wait for ever.
        return None if program else reason
    try:
        return None if program and float(program()) < _TOLERANCE else f"{backend} gave a wrong result in a trial"
    except jax.errors.JaxRuntimeError as error:
        return f"{backend} failed a trial: {str(error).partition(chr(10))[0]}"


def _ragged_segments(rows: int, length: int) -> jax.Array:
    """Rows of three sentences and some padding, and rows that are empty."""
    row = np.arange(length) * 4 // length + 1
    return jnp.asarray(np.resize([row % 4, row * 0], (rows, length)), jnp.int32)


def _random_heads(config: TransformerConfig, dtype: Any, mask: Any) -> list[jax.Array]:
    """Queries, keys, values and the output's cotangent."""
    (rows, queries), keys = mask.query_segments.shape, mask.key_segments.shape[1]
    of_queries = (rows, config.num_heads, queries, config.head_width)
    of_keys = (rows, config.num_kv_heads or config.num_heads, keys, config.head_width)
    shapes = (of_queries, of_keys, of_keys, of_queries)
    return [jax.random.normal(jax.random.key(seed), shape, dtype) for seed, shape in enumerate(shapes)]
