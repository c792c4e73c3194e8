"""A model's loss on one micro-batch, in training and in validation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from transformer_jax.model.transformer import Transformer
from transformer_jax.ops.loss import cross_entropy, output_cross_entropy


def batch_loss(
    model: Transformer, params: dict, batch: Any, label_smoothing: float = 0.0, key: jax.Array | None = None
) -> tuple[jax.Array, list[jax.Array]]:
    """The mean over the real target tokens, and the losses that blocks have sown. A `key` turns dropout on."""
    train, segments = key is not None, {"src_segments": batch.src_segments, "tgt_segments": batch.tgt_segments}
    rngs = None if key is None else {"dropout": key}
    apply: Any = functools.partial(model.apply, {"params": params}, rngs=rngs, mutable="losses")
    if _fuses_the_loss(model):
        loss, sown = apply(batch, label_smoothing, train, method=_fused_loss)
    else:
        logits, sown = apply(batch.src, batch.tgt, **segments, train=train)
        loss = cross_entropy(logits, batch.labels, batch.tgt_segments, label_smoothing=label_smoothing)
    return loss, jax.tree.leaves(sown)


def _fuses_the_loss(model: Transformer) -> bool:
    """With 16-bit activations. It goes past three methods, so a class that has its own must give the logits."""
    is_ours = all(
        getattr(type(model), name, None) is getattr(Transformer, name) for name in ("apply", "__call__", "decode")
    )
    return is_ours and jnp.dtype(model.activation_dtype).itemsize == 2


def _fused_loss(model: Transformer, batch: Any, label_smoothing: float, train: bool) -> jax.Array:
    memory = model.encode(batch.src, None, src_segments=batch.src_segments, train=train)
    x = model.hidden_states(batch.tgt, memory, None, None, batch.src_segments, batch.tgt_segments, train)
    factors = model.output_factors(x)
    return output_cross_entropy(*factors, batch.labels, batch.tgt_segments, label_smoothing, model.dtype)
