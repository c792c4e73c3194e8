"""A model's loss on one micro-batch, in training and in validation."""

from typing import Any

import flax.linen as nn
import jax

from transformer_jax.data.batches import Batch
from transformer_jax.model.transformer import Transformer
from transformer_jax.ops.loss import cross_entropy, output_cross_entropy


def batch_loss(
    model: Transformer, params: dict, batch: Batch, label_smoothing: float = 0.0, key: jax.Array | None = None
) -> tuple[jax.Array, list[jax.Array]]:
    """The mean over the real target tokens, and the losses that blocks have sown. A `key` turns dropout on."""
    method = _fused_loss if _ends_in_our_output_layer(model) else _loss_of_logits
    rngs = None if key is None else {"dropout": key}
    loss, sown = model.apply(
        {"params": params}, batch, label_smoothing, key is not None, method=method, rngs=rngs, mutable="losses"
    )
    return loss, jax.tree.leaves(sown)  # type: ignore[return-value]


def _ends_in_our_output_layer(model: nn.Module) -> bool:
    """The fused loss goes past `__call__` and `decode`, so a class that has its own must give the logits."""
    return all(getattr(type(model), name, None) is getattr(Transformer, name) for name in ("__call__", "decode"))


def _fused_loss(model: Transformer, batch: Any, label_smoothing: float, train: bool) -> jax.Array:
    memory = model.encode(batch.src, None, src_segments=batch.src_segments, train=train)
    x = model.hidden_states(batch.tgt, memory, None, None, batch.src_segments, batch.tgt_segments, train)
    return output_cross_entropy(
        *model.output_factors(x), batch.labels, batch.tgt_segments, label_smoothing, model.dtype
    )


def _loss_of_logits(model: Transformer, batch: Any, label_smoothing: float, train: bool) -> jax.Array:
    logits = model(batch.src, batch.tgt, src_segments=batch.src_segments, tgt_segments=batch.tgt_segments, train=train)
    return cross_entropy(logits, batch.labels, batch.tgt_segments, label_smoothing=label_smoothing)
