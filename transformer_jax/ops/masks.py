"""Who may attend to whom. In every mask, true or non-zero means "may attend".

Padding and packing are one mechanism: each token has a segment id, the number of its sentence within
the row, and 0 is padding.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped

from transformer_jax.errors import InputError

DenseMask = Shaped[Array, "#batch #heads #queries #keys"]
Segments = Int[Array, "batch length"]


class StructuredMask(struct.PyTreeNode):
    """A mask told by its parts, all of which must allow a key. Each attention back end builds what it needs.

    Attributes:
        query_segments: A query sees only the keys of its own sentence. Without them, a row is one sentence.
        key_segments: No query sees a key whose segment is 0.
        dense: Any other pattern.
        causal: No query sees a later key.
    """

    query_segments: Segments | None = None
    key_segments: Segments | None = None
    dense: DenseMask | None = None
    causal: bool = struct.field(pytree_node=False, default=False)

    def as_array(self, shape: tuple[int, ...]) -> Bool[Array, "#batch #heads #queries #keys"] | None:
        """Booleans that broadcast to `shape`, or None if every query sees every key."""
        parts = [
            None if self.dense is None else _checked(self.dense, shape),
            jnp.tri(shape[-2], shape[-1], dtype=bool)[None, None] if self.causal else None,
            self.same_sentence(),
        ]
        given = [part for part in parts if part is not None]
        return functools.reduce(operator.and_, given) if given else None

    def same_sentence(self) -> Bool[Array, "batch 1 #queries keys"] | None:
        if self.key_segments is None:
            return None
        keys = self.key_segments[:, None, None, :]
        return (
            keys != 0 if self.query_segments is None else (keys != 0) & (self.query_segments[:, None, :, None] == keys)
        )


Mask = StructuredMask | DenseMask


def structured(mask: Mask | None) -> StructuredMask:
    return mask if isinstance(mask, StructuredMask) else StructuredMask(dense=mask)


def with_causality(mask: Mask | None) -> StructuredMask:
    """`mask`, less every key that comes after its query."""
    return structured(mask).replace(causal=True)


def real_tokens(mask: Mask | None, batch: int, heads: int, length: int) -> Bool[Array, "#batch #length"] | None:
    """From a mask for self-attention: padding is what no query may see."""
    allowed = structured(mask).as_array((batch, heads, length, length))
    return None if allowed is None else allowed.any(axis=(1, 2))


def as_segments(
    side: str, shape: tuple[int, ...], is_real: Shaped[Array, "batch length"] | None, segments: Segments | None
) -> Segments | None:
    """One side's padding and packing as segment ids, or None if it has neither."""
    if len(shape) != 2:
        raise InputError(f"{side} must have shape [batch, length], not {list(shape)}")
    for name, given in (("mask", is_real), ("segments", segments)):
        if given is not None and given.shape != shape:
            raise InputError(f"{side}_{name} must have shape {list(shape)}, not {list(given.shape)}")
    if is_real is None:
        return segments
    return jnp.where(is_real, 1 if segments is None else segments, 0)


def segment_positions(segments: Segments) -> Int[Array, "batch length"]:
    """Each token's distance from the start of its sentence; 0 on padding."""
    index = jnp.arange(segments.shape[-1])
    starts: Bool[Array, "batch length"] = segments != jnp.roll(segments, 1, axis=-1)
    start_of_own = jax.lax.cummax(jnp.where(starts, index, 0), axis=1)
    return jnp.where(segments != 0, index - start_of_own, 0)


def _checked(mask: DenseMask, shape: tuple[int, ...]) -> Array:
    # A [batch, keys] mask would broadcast as [queries, keys] whenever the sizes happen to agree.
    if mask.ndim != 4 or any(size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)):
        raise InputError(
            f"a mask must have rank 4 and broadcast to [batch, heads, queries, keys] = {list(shape)}, "
            f"but has shape {list(mask.shape)}; for padding, pass is_real[:, None, None, :]"
        )
    return jnp.asarray(mask, bool)
