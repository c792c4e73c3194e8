"""Calling a loss function, and the token counts and shapes of batches and micro-batches."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from transformer_jax import registry
from transformer_jax.data.batching.batches import field_of
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.ops.cross_entropy import counted

Loss = Callable[..., Any]
Metrics = dict[str, jax.Array]

_RESERVED_METRICS = {
    "step", "time", "epoch", "tokens", "skipped", "gradient_norm", "learning_rate", "tokens_per_second",
    "rows_per_second", "tflops", "mfu", "loss_scale",
}  # fmt: skip


@struct.dataclass
class MicroBatches:
    """A batch whose gradient a step accumulates over micro-batches.

    Attributes:
        arrays: Any tree of arrays of shape `[micro_batches, rows, ...]`. Every micro-batch gets the scalars.
        parallel: How many of them `train` and `Run.train_step` compute at once on a CPU. It must divide their number.
    """

    arrays: Any
    parallel: int = struct.field(pytree_node=False, default=1)


def compute_loss(
    loss: Loss, model: Model, variables: dict, batch: Any, key: jax.Array | None, **available: Any
) -> tuple[jax.Array, Metrics]:
    """Calls `loss` with those of the `available` values that it has parameters for, and checks its result.

    The metrics are float32. `metrics["loss"]` is the loss, unless the function returned its own metric of that name.
    """
    arguments = registry.accepted_by(loss, **{name: value for name, value in available.items() if value is not None})
    try:
        inspect.signature(loss).bind(model, variables, batch, key, **arguments)
    except TypeError as error:
        raise InputError(
            f"the loss cannot be called ({error}). It takes model, variables, batch and key; it may also name "
            "label_smoothing, balance_weight, step, teacher (if there is one) and extra (in a run with a config)"
        ) from None
    result = loss(model, variables, batch, key, **arguments)
    value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, Mapping):
        raise InputError("a loss must return a scalar, or a scalar and a dict of metrics")
    if taken := sorted(_RESERVED_METRICS & metrics.keys()):
        raise InputError(f"a loss cannot name a metric {taken[0]}, because the trainer logs one of that name")
    for name, scalar in (("the loss", value), *metrics.items()):
        if not isinstance(scalar, (jax.Array, np.ndarray, np.generic, float, int)) or jnp.shape(scalar):
            actual = f"of shape {list(scalar.shape)}" if hasattr(scalar, "shape") else f"a {type(scalar).__name__}"
            raise InputError(f"{name} must be a scalar, the batch's mean, not {actual}")
    return jax.tree.map(jnp.float32, (value, {"loss": value, **metrics}))


def with_extra(loss: Loss, extra: Mapping[str, Any]) -> Loss:
    """Gives the config's `extra` section to a loss that has a parameter for it."""
    return functools.partial(loss, **registry.accepted_by(loss, extra=extra))


def segments_of(batch: Any, side: str = "tgt") -> Any:
    """The batch's `tgt_segments` or `src_segments`, or None. Source ids without segments have no padding."""
    segments, src = (field_of(_arrays(batch), name) for name in (f"{side}_segments", "src"))
    if side == "src" and segments is None and has_tokens(batch) and getattr(src, "ndim", 0) == segments_of(batch).ndim:
        return np.broadcast_to(1, src.shape)
    return segments


def has_tokens(batch: Any) -> bool:
    return segments_of(batch) is not None


def count(batch: Any) -> jax.Array:
    """The denominator of the batch's mean loss: its non-padding target tokens, or without `tgt_segments`, its rows."""
    if not has_tokens(batch):
        return jnp.int32(num_micro_batches(batch) * micro_batch_shape(batch)[0])
    segments, labels = segments_of(batch), field_of(_arrays(batch), "labels")
    has_ids = getattr(labels, "shape", None) == jnp.shape(segments) and jnp.issubdtype(labels.dtype, jnp.integer)
    return jnp.count_nonzero(counted(labels, segments) if has_ids else segments)


def row_axis(batch: Any) -> int:
    """The index of the batch axis. It is above 0 for `MicroBatches`, or if `tgt_segments` has more than two axes."""
    return 1 if isinstance(batch, MicroBatches) else max(0, np.ndim(segments_of(batch)) - 2)


def num_micro_batches(batch: Any) -> int:
    return math.prod(_shape(batch)[: row_axis(batch)])


def parallel_micro_batches(batch: Any) -> int:
    parallel = batch.parallel if isinstance(batch, MicroBatches) else 1
    if parallel < 1 or num_micro_batches(batch) % parallel:
        raise InputError(f"parallel is {parallel}, which does not divide the {num_micro_batches(batch)} micro-batches")
    return parallel


def micro_batch_shape(batch: Any) -> tuple[int, int]:
    """The rows in a micro-batch, and the target positions in a row: 1 without `tgt_segments`."""
    shape = _shape(batch)[row_axis(batch) :]
    return shape[0], math.prod(shape[1:]) if has_tokens(batch) else 1


def micro_batch(batch: Any, index: Any) -> Any:
    """Selects one micro-batch. An array without the micro-batch axes, such as a scalar, is the same in each."""
    axes = row_axis(batch)
    leading = _shape(batch)[:axes]

    def select(array: Any) -> Any:
        is_stacked = axes and np.ndim(array) > axes and array.shape[:axes] == leading
        return array.reshape(math.prod(leading), *array.shape[axes:])[index] if is_stacked else array

    return jax.tree.map(select, _arrays(batch))


def _arrays(batch: Any) -> Any:
    return batch.arrays if isinstance(batch, MicroBatches) else batch


def _shape(batch: Any) -> tuple[int, ...]:
    """The shape of `tgt_segments`, or else of the first array that is not a scalar."""
    return next(filter(None, map(np.shape, [segments_of(batch), *jax.tree.leaves(batch)])), (1,))
