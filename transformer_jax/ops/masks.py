"""Who may attend to whom. In every mask, true or non-zero means "may attend".

Padding and packing are one mechanism: each token has a segment id, the number of its sentence within
the row, and 0 is padding.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from transformer_jax.errors import InputError

Mask = Shaped[Array, "#batch #heads #queries #keys"]
Segments = Int[Array, "batch length"]


def checked_mask(mask: Mask | None, shape: tuple[int, ...]) -> Mask | None:
    """The mask as booleans, if it has rank 4 and broadcasts to `shape`."""
    if mask is None:
        return None
    # A [batch, keys] mask would broadcast as [queries, keys] whenever the sizes happen to agree.
    if mask.ndim != 4 or any(size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)):
        raise InputError(
            f"a mask must have rank 4 and broadcast to [batch, heads, queries, keys] = {list(shape)}, "
            f"but has shape {list(mask.shape)}; for padding, pass is_real[:, None, None, :]"
        )
    return jnp.asarray(mask, bool)


def with_causality(mask: Mask | None, shape: tuple[int, ...]) -> Mask:
    """`mask`, less every key that comes after its query."""
    causal = jnp.tri(shape[-2], shape[-1], dtype=bool)[None, None]
    mask = checked_mask(mask, shape)
    return causal if mask is None else causal & mask


def segment_mask(queries: Segments | None, keys: Segments | None) -> Mask | None:
    """Lets a query see the real keys of its own sentence. Without query segments, a row is one sentence."""
    if keys is None:
        return None
    mask = keys[:, None, None, :] != 0
    return mask if queries is None else mask & (queries[:, None, :, None] == keys[:, None, None, :])


def segment_positions(segments: Segments) -> Int[Array, "batch length"]:
    """Each token's distance from the start of its sentence; 0 on padding."""
    index = jnp.arange(segments.shape[-1])
    starts: Bool[Array, "batch length"] = segments != jnp.roll(segments, 1, axis=-1)
    start_of_own = jax.lax.cummax(jnp.where(starts, index, 0), axis=1)
    return jnp.where(segments != 0, index - start_of_own, 0)


def visible_keys(mask: Mask | None) -> Bool[Array, "#batch #keys"] | None:
    """In self-attention these are the real tokens: padding is what no query may see."""
    return None if mask is None else jnp.asarray(mask, bool).any(axis=(1, 2))
