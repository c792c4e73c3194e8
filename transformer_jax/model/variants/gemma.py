"""What Gemma 2 and T5Gemma add to a layer: soft-capping, a norm after each block, and sliding-window attention."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops.masks import Mask
from transformer_jax.ops.norm import NORMS


def soft_cap(x: Array, cap: float | None) -> Array:
    """Bends `x` smoothly into the range from `-cap` to `cap`. Small values hardly change."""
    return x if cap is None else cap * jnp.tanh(x / cap)


class SandwichNorm(nn.Module):
    """A block's two norms. Calling the module normalizes the block's input, and `after` normalizes its output."""

    config: TransformerConfig

    def setup(self) -> None:
        self.before = NORMS[self.config.norm](self.config.norm_epsilon)
        self.after = NORMS[self.config.norm](self.config.norm_epsilon)

    def __call__(self, x: Array) -> Array:
        return self.before(x)


def with_window(mask: Mask, config: TransformerConfig, layer: int | Int[Array, ""]) -> Mask:
    """The self-attention mask of the layer with this index, which is traced if the layers are scanned."""
    window, length, is_step = config.sliding_window, mask.sizes[1], mask.position is not None
    if window is None or (not is_step and not jax.export.is_symbolic_dim(length) and length <= window):
        return mask
    pattern = [letter == "F" for letter in config.window_pattern]
    is_full = (pattern if isinstance(layer, int) else jnp.array(pattern))[layer % len(pattern)]
    if is_full is True:
        return mask
    if is_step:
        distance = mask.query_positions[:, None, :, None] - mask.key_positions[:, None, None, :]
    else:  # Packing does not change the distances within a sequence.
        distance = (jnp.arange(length)[:, None] - jnp.arange(length))[None, None]
    allowed = is_full | (distance < window if mask.causal else abs(distance) <= window)
    return mask.replace(pattern=allowed if mask.pattern is None else allowed & jnp.asarray(mask.pattern, bool))
