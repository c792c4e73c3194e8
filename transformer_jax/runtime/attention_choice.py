"""Choosing a run's attention back end: by each kernel's requirements, and then by a trial on the run's mesh.

The trial is needed because what a kernel supports depends on the driver and the card.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from transformer_jax import registry
from transformer_jax.errors import InputError
from transformer_jax.model.attention import attend
from transformer_jax.model.cache import KeyValues
from transformer_jax.model.config import TransformerConfig
from transformer_jax.model.transformer import Transformer
from transformer_jax.ops.attention_kernels import Backend, Heads, fused_attention, prefers_plain
from transformer_jax.ops.masks import StructuredMask
from transformer_jax.ops.mesh_axes import TENSOR_AXIS
from transformer_jax.runtime import hosts, sharding
from transformer_jax.runtime.devices import is_ampere_or_later
from transformer_jax.runtime.mesh import traced_on

AttentionChoice = Literal["auto", "plain", "cudnn", "splash", "blocks"]

_NAMES = {"cudnn": "cuDNN", "splash": "splash", "blocks": "block"}
_OF_PLATFORMS: dict[str, Backend] = {"tpu": "splash", "cpu": "blocks"}
# The scores of shorter rows take little memory, so a kernel has little to save.
_SHORTEST_FOR_SPLASH = 512
_TRIAL_LENGTHS = ((128, 128),)


def choose_attention(
    model: Transformer, asked: AttentionChoice, mesh: Mesh, device: Any, lengths: Sequence[tuple[int, int]]
) -> tuple[Backend, str]:
    """The back end for rows of these source and target `lengths`, the shortest last; and words that say why."""
    if asked == "plain":
        return "plain", "plain attention (as asked)"
    if lack := _lacking_field(model):
        if asked != "auto":
            raise InputError(f"training.attention={asked} cannot be used: {lack}")
        return "plain", f"plain attention ({lack})"
    backend: Backend = asked if asked != "auto" else _OF_PLATFORMS.get(device.platform, "cudnn")
    reason = _obstacle(backend, model, mesh, device)
    if asked == "auto" and backend == "splash" and not lengths:
        reason = reason or "the rows' length is not known; for long ones, set training.attention=splash"
    elif asked == "auto" and backend == "splash" and max(lengths[-1]) < _SHORTEST_FOR_SPLASH:
        reason = reason or f"splash gains only on rows of {_SHORTEST_FOR_SPLASH} slots or more"
    if backend == "blocks":  # It is plain JAX, which needs no trial.
        longest = max((max(pair) for pair in lengths), default=0)
        if asked == "auto" and lengths and prefers_plain(backend, longest, longest):
            reason = "the rows are short"
    else:
        reason = hosts.any_reason(reason) or failed_trial(
            backend, model.config, model.dtype, mesh, lengths or _TRIAL_LENGTHS
        )
    if reason and asked != "auto":
        raise InputError(f"training.attention={asked} cannot be used: {reason}")
    return ("plain", f"plain attention ({reason})") if reason else (backend, f"{_NAMES[backend]} attention")


def _lacking_field(model: Transformer) -> str | None:
    """A user's part that takes no back end would ignore the choice."""
    if not (hasattr(model, "attention_backend") and hasattr(model, "dtype")):
        return f"{type(model).__name__} needs the fields attention_backend and dtype for another"
    for kind, name in model.config.blocks.items():
        if kind != "feed_forward" and not registry.named_by(registry.look_up(kind, name), attention_backend=None):
            return f"the {kind} {name!r} needs the field attention_backend for another"
    return None


def _obstacle(backend: Backend, model: Transformer, mesh: Mesh, device: Any) -> str | None:
    config, tensor = model.config, mesh.shape[TENSOR_AXIS]
    heads = config.num_kv_heads or config.num_heads
    own = {
        "cudnn": {
            "needs an NVIDIA GPU from Ampere on": is_ampere_or_later(device),
            "needs bfloat16 or float16": model.dtype in (jnp.bfloat16, jnp.float16),
            "needs a head width that is a multiple of 8, up to 128": config.head_width in range(8, 129, 8),
            "would round the relative bias to 16 bits": config.positions != "relative",
        },
        "splash": {
            "needs a TPU": device.platform == "tpu",
            "needs bfloat16": model.dtype == jnp.bfloat16,
            "takes no relative bias": config.positions != "relative",
        },
        "blocks": {},
    }
    conditions = own[backend] | {
        "has no attention dropout": not config.attention_dropout,
        f"needs mesh.tensor ({tensor}) to divide the {heads} heads of keys and values": heads % tensor == 0,
    }
    return next((f"{_NAMES[backend]} {reason}" for reason, holds in conditions.items() if not holds), None)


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
