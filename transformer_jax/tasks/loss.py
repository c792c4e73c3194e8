"""What a loss is, what its mean is over, and ours: the cross-entropy of the next token."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.data.batching.batches import Batch
from transformer_jax.errors import InputError
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.ops.loss import counted, cross_entropy, output_cross_entropy
from transformer_jax.registry import register

Loss = Callable[..., Any]
Metrics = dict[str, jax.Array]

BALANCE_WEIGHT = 0.01

_RECORD_KEYS = {
    "step", "time", "epoch", "tokens", "skipped", "gradient_norm", "learning_rate", "tokens_per_second",
    "rows_per_second", "tflops", "flops_share", "loss_scale",
}  # fmt: skip


def with_metrics(loss: Loss) -> Callable[..., tuple[jax.Array, Metrics]]:
    """`loss`, which now always gives float32 metrics too. Their `loss` is its value, unless it has named another."""

    def checked(*arguments: Any) -> tuple[jax.Array, Metrics]:
        result = loss(*arguments)
        value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping):
            raise InputError("a loss must return a scalar, or a scalar and a dict of metrics")
        if taken := sorted(_RECORD_KEYS & metrics.keys()):
            raise InputError(f"a loss cannot name a metric {taken[0]}, which the records have already")
        for name, scalar in (("the loss", value), *metrics.items()):
            if not isinstance(scalar, (jax.Array, np.ndarray, np.generic, float, int)) or jnp.shape(scalar):
                found = f"of shape {list(scalar.shape)}" if hasattr(scalar, "shape") else f"a {type(scalar).__name__}"
                raise InputError(f"{name} must be a scalar, the batch's mean, not {found}")
        return jax.tree.map(jnp.float32, (value, {"loss": value, **metrics}))

    return checked


def count(batch: Any) -> jax.Array:
    """What a batch's mean loss is over: its real target tokens, or without `tgt_segments`, its rows."""
    if has_tokens(batch):
        segments, labels = _field(batch, "tgt_segments"), _field(batch, "labels")
        has_ids = getattr(labels, "shape", None) == jnp.shape(segments) and jnp.issubdtype(labels.dtype, jnp.integer)
        return jnp.count_nonzero(counted(labels, segments) if has_ids else segments)
    return jnp.int32(next((len(array) for array in jax.tree.leaves(batch) if jnp.ndim(array)), 1))


def has_tokens(batch: Any) -> bool:
    return _field(batch, "tgt_segments") is not None


def micro_batch_axes(batch: Any) -> int:
    """How many axes come before the rows."""
    return max(0, jnp.ndim(_field(batch, "tgt_segments")) - 2) if has_tokens(batch) else 0


def map_micro_batched(function: Callable[[Any], Any], batch: Any) -> Any:
    """Of the arrays that have rows for each micro-batch. The others, such as a scalar, belong whole to every one."""
    if not (axes := micro_batch_axes(batch)):
        return batch
    leading = jnp.shape(_field(batch, "tgt_segments"))[:axes]
    return jax.tree.map(
        lambda array: function(array) if jnp.ndim(array) > axes and array.shape[:axes] == leading else array, batch
    )


def count_micro_batches(batch: Any) -> int:
    return math.prod(jnp.shape(_field(batch, "tgt_segments"))[:-2]) if has_tokens(batch) else 1


@register("loss", "cross_entropy")
def next_token_loss(
    model: Any, variables: dict, batch: Any, key: jax.Array | None, label_smoothing: float, balance_weight: float
) -> tuple[jax.Array, Metrics]:
    """The logged `loss` leaves out the losses that blocks have sown. A `key` turns dropout on."""
    # In validation, other fields may be there for the loss that trains.
    if key is not None and isinstance(batch, Mapping) and (unread := sorted(batch.keys() - Batch._fields)):
        warnings.warn(f"batch[{unread[0]!r}] has no effect: only a loss of your own can read it", stacklevel=1)
    batch, train = _as_batch(batch, model), key is not None
    rngs = None if key is None else {"dropout": key}
    apply: Any = functools.partial(model.apply, variables, rngs=rngs, mutable="losses")
    if _fuses_the_loss(model, LanguageModel if batch.src is None else Transformer):
        loss, sown = apply(batch, label_smoothing, train, method=_fused_loss)
    else:
        if batch.src is None:
            logits, sown = apply(batch.tgt, segments=batch.tgt_segments, train=train)
        else:
            segments = {"src_segments": batch.src_segments, "tgt_segments": batch.tgt_segments}
            logits, sown = apply(batch.src, batch.tgt, **segments, train=train)
        loss = cross_entropy(logits, batch.labels, batch.tgt_segments, label_smoothing=label_smoothing)
    balances = jax.tree.leaves(sown)
    if not balances and balance_weight not in (0, BALANCE_WEIGHT):
        warnings.warn("balance_weight has no effect: the model has no experts", stacklevel=1)
    return loss + balance_weight * sum(balances) / max(1, len(balances)), {"loss": loss}


def _field(batch: Any, name: str) -> Any:
    return batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)


def _as_batch(batch: Any, model: Any) -> Batch:
    found = Batch(*(_field(batch, name) for name in Batch._fields))
    decoder_only = not getattr(model, "has_encoder", True)
    if decoder_only and found.src is not None:
        raise InputError("a language model takes no src; make_batches(None, texts, ...) makes its batches")
    needed = [name for name in Batch._fields if not (decoder_only and name.startswith("src"))]
    if missing := [name for name in needed if getattr(found, name) is None]:
        raise InputError(
            f"the batch has no {missing[0]}; this loss takes a Batch or a dict with {', '.join(needed)}, "
            "and other batches need a loss of your own"
        )
    return found


def _fuses_the_loss(model: Any, ours: type) -> bool:
    """With 16-bit activations. It goes past three methods, so a class that has its own must give the logits."""
    names = ("apply", "__call__", "decode")
    is_ours = all(getattr(type(model), name, None) is getattr(ours, name, None) for name in names)
    return is_ours and jnp.dtype(model.activation_dtype).itemsize == 2


def _fused_loss(model: Any, batch: Any, label_smoothing: float, train: bool) -> jax.Array:
    if batch.src is None:
        x = model.hidden_states(batch.tgt, None, batch.tgt_segments, train)
    else:
        memory = model.encode(batch.src, None, src_segments=batch.src_segments, train=train)
        x = model.hidden_states(batch.tgt, memory, None, None, batch.src_segments, batch.tgt_segments, train)
    x, kernel, bias = model.output_factors(x)
    return output_cross_entropy(x, kernel, bias, batch.labels, batch.tgt_segments, label_smoothing, model.dtype)
