"""Cross-entropy with label smoothing (section 5.4 of the paper)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped


def token_losses(
    logits: Float[Array, "*batch vocab"], labels: Int[Array, "*batch"], label_smoothing: float = 0.0
) -> Float[Array, "*batch"]:
    """Each token's cross-entropy with a target that spreads `label_smoothing` evenly over the vocabulary."""
    logits = logits.astype(jnp.float32)
    # The log-softmax is `logits - logsumexp`. Picking the label's logit by index would make the gradient
    # a scatter into zeros as large as the logits; this sum fuses with the others.
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    target = jnp.where(is_label, 1 - label_smoothing, 0) + label_smoothing / logits.shape[-1]
    return jax.nn.logsumexp(logits, axis=-1) - (target * logits).sum(axis=-1)


def cross_entropy(
    logits: Float[Array, "*batch vocab"],
    labels: Int[Array, "*batch"],
    mask: Shaped[Array, "*batch"] | None = None,
    *,
    label_smoothing: float = 0.0,
) -> Float[Array, ""]:
    """The mean loss of the tokens where `mask` is true or non-zero, in float32; 0 if there are none."""
    is_real = jnp.ones(labels.shape, bool) if mask is None else jnp.asarray(mask, bool)
    losses = jnp.where(is_real, token_losses(logits, labels, label_smoothing), 0)
    return losses.sum() / jnp.maximum(is_real.sum(), 1)
