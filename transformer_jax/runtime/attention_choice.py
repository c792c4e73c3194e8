"""Choosing a run's attention back end: by each kernel's requirements, and then by a trial on the run's mesh.

The trial is needed because what a kernel supports depends on the driver and the card.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from transformer_jax.errors import InputError
from transformer_jax.model.attention import attend
from transformer_jax.model.base import Model
from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops import attention_kernels
from transformer_jax.ops.attention_kernels import CUDNN_HEAD_WIDTHS, MIN_SPLASH_LENGTH, Heads, fused_attention
from transformer_jax.ops.execution import Backend
from transformer_jax.ops.masks import Mask
from transformer_jax.ops.mesh_axes import TENSOR_AXIS
from transformer_jax.runtime import hosts, sharding
from transformer_jax.runtime.devices import is_ampere_or_later
from transformer_jax.runtime.mesh import use_auto_mesh
from transformer_jax.runtime.precision import dtypes_of

AttentionChoice = Literal["auto", "plain", "cudnn", "splash", "blocks"]

_NAMES = {"cudnn": "cuDNN", "splash": "splash", "blocks": "block"}
_PLATFORM_KERNELS: dict[str, Backend] = {"tpu": "splash", "cpu": "blocks"}
_TRIAL_LENGTHS = ((128, 128),)


def choose_attention(
    model: Model, asked: AttentionChoice, mesh: Mesh, device: Any, lengths: Sequence[tuple[int, int]]
) -> tuple[Backend, str]:
    """The back end for batches of these source and target `lengths`, the shortest last; and a line that says why."""
    if asked == "plain":
        return "plain", "plain attention (as asked)"
    backend: Backend = asked if asked != "auto" else _PLATFORM_KERNELS.get(device.platform, "cudnn")
    reason: str | None
    if not (hasattr(model, "attention_backend") and hasattr(model, "dtype")):
        reason = f"{type(model).__name__} has no attention_backend and dtype; derive it from tj.Model"
    else:
        reason = _unmet_requirement(backend, model, mesh, device)
        reason = reason or (_why_no_gain(backend, lengths) if asked == "auto" else None)
        if backend != "blocks":  # That one is plain JAX, which needs no trial.
            lengths = lengths or _TRIAL_LENGTHS
            reason = hosts.any_error(reason) or failed_trial(backend, model.config, dtypes_of(model)[0], mesh, lengths)
    if reason and asked != "auto":
        raise InputError(f"training.attention={asked} cannot be used: {reason}")
    return ("plain", f"plain attention ({reason})") if reason else (backend, f"{_NAMES[backend]} attention")


def _why_no_gain(backend: Backend, lengths: Sequence[tuple[int, int]]) -> str | None:
    if backend == "splash" and not lengths:
        return "the sequence length is not known; for long sequences, set training.attention=splash"
    if backend == "splash" and max(lengths[-1]) < MIN_SPLASH_LENGTH:
        return f"splash gains only on rows of {MIN_SPLASH_LENGTH} tokens or more"
    if backend == "blocks" and lengths and max(map(max, lengths)) ** 2 <= attention_kernels.MOST_PLAIN_SCORES:
        return "the rows are short"
    return None


def _unmet_requirement(backend: Backend, model: Model, mesh: Mesh, device: Any) -> str | None:
    config, tensor = model.config, mesh.shape.get(TENSOR_AXIS, 1)
    heads = config.num_kv_heads or config.num_heads
    requirements = {
        "cudnn": {
            "needs an NVIDIA GPU from Ampere on": is_ampere_or_later(device),
            "needs bfloat16 or float16": dtypes_of(model)[0] in (jnp.bfloat16, jnp.float16),
            "needs a head width that is a multiple of 8, up to 128": config.head_width in CUDNN_HEAD_WIDTHS,
        },
        "splash": {
            "needs a TPU": device.platform == "tpu",
            "needs bfloat16": dtypes_of(model)[0] == jnp.bfloat16,
            "takes no relative bias": config.positions != "relative",
        },
        "blocks": {},
    }
    conditions = requirements[backend] | {
        "has no attention dropout": not config.attention_dropout,
        "has no soft-capping": not config.attention_softcap,
        f"needs mesh.tensor ({tensor}) to divide the {heads} heads of keys and values": heads % tensor == 0,
    }
    return next((f"{_NAMES[backend]} {reason}" for reason, holds in conditions.items() if not holds), None)


_TOLERANCE = 0.05  # Relative to the largest value; it leaves room for rounding to bfloat16.


def failed_trial(
    backend: Backend, config: TransformerConfig, dtype: Any, mesh: Mesh, lengths: Sequence[tuple[int, int]]
) -> str | None:
    """What went wrong on any host, in a few packed rows of each of these source and target `lengths`."""
    rows = 2 * sharding.num_batch_shards(mesh)
    cases, is_relative = [], config.positions == "relative"  # Each mask, and whether the scores also get a bias.
    for source, target in ([_ragged_segments(rows, length) for length in pair] for pair in lengths):
        cases += [
            (_between(source, source), is_relative),
            (_between(target, target, causal=True), is_relative),
            (_between(target, source), False),
        ]
    if is_relative:  # Full rows need no mask and share one bias, for which cuDNN has other kernels.
        cases += [(mask.replace(query_segments=None, key_segments=None), has_bias) for mask, has_bias in cases[:3]]

    def largest_error() -> jax.Array:
        return jnp.array([error for case in cases for error in _errors(backend, config, dtype, mesh, *case)]).max()

    reason = None
    try:
        with use_auto_mesh(mesh):
            lowered = jax.jit(largest_error, out_shardings=sharding.replicated(mesh)).lower()
        program = lowered.compile()
    except Exception as error:  # Pallas and cuDNN's checks raise many types, the base one too.
        reason = _failure(backend, error)
    if reason := hosts.any_error(reason):  # A host that ran the trial alone would wait for ever.
        return reason
    try:
        reason = None if float(program()) < _TOLERANCE else f"{backend} gave a wrong result in a trial"
    except jax.errors.JaxRuntimeError as error:
        reason = _failure(backend, error)
    return hosts.any_error(reason)


def _failure(backend: Backend, error: Exception) -> str:
    return f"{backend} failed a trial: " + str(error).partition("\n")[0]


def _ragged_segments(rows: int, length: int) -> Any:
    """Rows of three sentences and some padding, and rows that are empty."""
    row = np.arange(length, dtype=np.int32) * 4 // length + 1
    return np.resize([row % 4, row * 0], (rows, length))


def _between(queries: Any, keys: Any, causal: bool = False) -> Mask:
    return Mask(queries, keys, causal=causal, sizes=(*queries.shape, keys.shape[1]))


def _errors(
    backend: Backend, config: TransformerConfig, dtype: Any, mesh: Mesh, mask: Mask, has_bias: bool
) -> list[jax.Array]:
    """The relative errors of the output, and of the gradients of queries, keys, values and bias."""
    scale, (rows, *lengths) = config.head_width**-0.5, mask.sizes
    query_shape = (rows, config.num_heads, lengths[0], config.head_width)
    key_shape = (rows, config.num_kv_heads or config.num_heads, lengths[1], config.head_width)
    shapes = (query_shape, key_shape, key_shape, query_shape)
    drawn = [jax.random.normal(jax.random.key(seed), shape, dtype) for seed, shape in enumerate(shapes)]
    *inputs, cotangent = sharding.shard_batch(drawn, mesh)
    bias = jax.random.normal(jax.random.key(len(shapes)), (1, config.num_heads, *lengths)) if has_bias else None

    def plain(queries: Heads, keys: Heads, values: Heads, bias: Any) -> Heads:
        return attend(queries, keys, values, mask, bias, scale)[0]

    def fused(queries: Heads, keys: Heads, values: Heads, bias: Any) -> Heads:
        return fused_attention(backend, queries, keys, values, mask, bias, scale)

    def results(attention: Any) -> list[jax.Array]:
        output, vjp = jax.vjp(attention, *inputs, bias)
        return jax.tree.leaves((output, vjp(cotangent)))

    pairs = zip(results(fused), results(plain), strict=True)
    return [abs(actual - expected).max() / abs(expected).max() for actual, expected in pairs]
