"""The loss of the text tasks: the cross-entropy of the next token."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax

from transformer_jax.data.batching.batches import Batch, field_of
from transformer_jax.errors import InputError
from transformer_jax.model.base import Model
from transformer_jax.model.transformer import Transformer
from transformer_jax.model.variants.decoder_only import LanguageModel
from transformer_jax.ops.cross_entropy import cross_entropy, output_cross_entropy
from transformer_jax.registry import register
from transformer_jax.runtime.precision import dtypes_of

BALANCE_WEIGHT = 0.01


@register("loss", "cross_entropy")
def next_token_loss(
    model: Model,
    variables: dict,
    batch: Any,
    key: jax.Array | None,
    label_smoothing: float = 0.0,
    balance_weight: float = 0.0,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The default loss, for a `Batch` or a dict with its keys. A `key` turns dropout on.

    If `src_segments` is None, each row is one pair whose source has no padding, and attention needs no mask.

    Returns the mean over real target tokens plus the auxiliary losses of a mixture of experts, and metrics in which
    `loss` is the cross-entropy alone.
    """
    # In validation, other fields may be there for the loss that trains.
    if key is not None and isinstance(batch, Mapping) and (unread := sorted(batch.keys() - Batch._fields)):
        warnings.warn(f"batch[{unread[0]!r}] has no effect: only a custom loss can read it", stacklevel=1)
    batch, train = _as_batch(batch, model), key is not None
    rngs = None if key is None else {"dropout": key}
    apply: Any = functools.partial(model.apply, variables, rngs=rngs, mutable="losses")
    if _can_fuse_output_layer(model, LanguageModel if batch.src is None else Transformer):
        loss, sown = apply(batch, label_smoothing, train, method=_fused_loss)
    else:
        if batch.src is None:
            logits, sown = apply(batch.tgt, segments=batch.tgt_segments, train=train)
        else:
            logits, sown = apply(batch.src, batch.tgt, **_packing(batch), train=train)
        loss = cross_entropy(logits, batch.labels, batch.tgt_segments, label_smoothing=label_smoothing)
    auxiliary = jax.tree.leaves(sown)
    if not auxiliary and balance_weight not in (0, BALANCE_WEIGHT):
        warnings.warn("balance_weight has no effect: the model has no experts", stacklevel=1)
    return loss + balance_weight * sum(auxiliary) / max(1, len(auxiliary)), {"loss": loss}


def _as_batch(tree: Any, model: Model) -> Batch:
    batch = Batch(*(field_of(tree, name) for name in Batch._fields))
    decoder_only = not getattr(model, "has_encoder", True)
    if decoder_only and batch.src is not None:
        raise InputError("a language model takes no src; make_batches(None, texts, ...) makes its batches")
    needed = [name for name in Batch._fields if not (decoder_only and name.startswith("src"))]
    # Forgetting the key must not pass for saying that the sources have no padding.
    has_full_sources = "src_segments" in tree if isinstance(tree, Mapping) else hasattr(tree, "src_segments")
    needed = [name for name in needed if not (name == "src_segments" and has_full_sources)]
    if missing := [name for name in needed if getattr(batch, name) is None]:
        raise InputError(
            f"the batch has no {missing[0]}; this loss takes a Batch or a dict with {', '.join(needed)}, "
            "and other batches need a custom loss"
        )
    return batch


def _packing(batch: Batch) -> dict[str, Any]:
    """An encoder-decoder's segment arguments. In an unpacked row, causality already hides the target's padding."""
    is_packed = batch.src_segments is not None
    return {"src_segments": batch.src_segments, "tgt_segments": batch.tgt_segments if is_packed else None}


def _can_fuse_output_layer(model: Model, base: type) -> bool:
    """The fused loss bypasses three methods, so a subclass that overrides one must compute its logits itself."""
    names = ("apply", "__call__", "decode")
    inherits = all(getattr(type(model), name, None) is getattr(base, name, None) for name in names)
    return inherits and dtypes_of(model)[1].itemsize == 2


def _fused_loss(model: Any, batch: Any, label_smoothing: float, train: bool) -> jax.Array:
    """Computes the output layer inside the loss, so that float32 logits are never stored."""
    if batch.src is None:
        x = model.hidden_states(batch.tgt, None, batch.tgt_segments, train)
    else:
        memory = model.encode(batch.src, None, src_segments=batch.src_segments, train=train)
        x = model.hidden_states(batch.tgt, memory, **_packing(batch), train=train)
    x, kernel, bias = model.output_operands(x)
    return output_cross_entropy(
        x, kernel, bias, batch.labels, batch.tgt_segments, label_smoothing, model.execution.dtype
    )
