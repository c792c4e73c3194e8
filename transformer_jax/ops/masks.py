"""Attention masks. In every mask, true or non-zero means "may attend".

Padding and packing are one mechanism: each token has a segment id, which is the number of its sequence within the
row, and 0 is padding.
"""

import functools
import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped

from transformer_jax.errors import InputError

DenseMask = Shaped[Array, "#batch #heads #queries #keys"]
Segments = Int[Array, "batch length"]


class NotCacheable(Exception):
    """A block has done something during cached decoding that the cache cannot represent."""


class LazyArray:
    """A compact description of an array. Used as an array, by `jax.numpy` or with an operator, it becomes `dense()`."""

    __array_ufunc__ = None  # NumPy's operators then defer to this class's.

    def dense(self) -> Array:
        raise NotImplementedError

    def __jax_array__(self) -> Array:
        return self.dense()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(jax.Array, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.dense(), name)


def _on_dense(name: str) -> Any:
    return lambda self, *operands: getattr(self.dense(), name)(*operands)


for _name in "getitem invert neg eq ne lt le gt ge or ror add radd sub rsub mul rmul truediv".split():  # noqa: SIM905
    setattr(LazyArray, f"__{_name}__", _on_dense(f"__{_name}__"))


class Mask(LazyArray, struct.PyTreeNode, eq=False):
    """Which keys each query may attend to. Layers receive one, and should pass it on to `MultiHeadAttention`.

    If it is passed on unchanged, attention can use a fused kernel and a KV cache. `mask & array` restricts it further.
    Any other array operation calls `dense()` first. Its fields other than the four below are internal.

    Attributes:
        query_segments: In packed rows, a query attends only to the keys that have its segment id.
        key_segments: No query attends to a key whose segment id is 0.
        pattern: Any further restriction, as an array that broadcasts to `[batch, heads, queries, keys]`.
        causal: No query attends to a later key.
    """

    query_segments: Segments | None = None
    key_segments: Segments | None = None
    pattern: DenseMask | None = None
    causal: bool = struct.field(pytree_node=False, default=False)
    # Batch, queries and keys; `as_mask` sets them.
    sizes: tuple[int, int, int] = struct.field(pytree_node=False, default=(0, 0, 0))
    # Set only by cached decoding: what attention stores, whether its keys are the encoder's, and each row's position
    # in a decoding step. A step's queries are the beams, and its `pattern` has a column for each entry of the cache.
    cache: Literal["keys", "inputs"] | None = struct.field(pytree_node=False, default=None)
    is_cross: bool = struct.field(pytree_node=False, default=False)
    position: Int[Array, "batch"] | None = None

    def dense(self) -> Bool[Array, "#batch #heads #queries keys"]:
        """Booleans that broadcast to `[batch, heads, queries, keys]`.

        A query with no allowed key, such as padding, attends to the first key, so that a plain softmax gives no NaN.
        """
        self._refuse_in_a_decoding_step()
        if self.sizes == (0, 0, 0):
            raise InputError("this Mask has no lengths yet, so it is no array; only a mask that a block receives is")
        allowed, keys = self.as_array(), self.sizes[2]
        if allowed is None:
            return jnp.ones((1, 1, 1, keys), bool)
        return allowed | (~allowed.any(axis=-1, keepdims=True) & (jnp.arange(keys) == 0))

    @property
    def query_positions(self) -> Int[Array, "batch queries"]:
        """Each query's position, from 0 in each packed sequence."""
        if self.position is not None:
            return jnp.broadcast_to(self.position[:, None], self.sizes[:2])
        return _positions(self.query_segments, self.sizes[:2])

    @property
    def key_positions(self) -> Int[Array, "batch keys"]:
        """Each key's position, from 0 in each packed sequence. In a decoding step, the keys are the cached ones."""
        batch, beams, keys = self.sizes
        if self.position is not None and self.pattern is not None and not self.is_cross:
            entries = self.pattern.shape[-1]
            return jnp.broadcast_to(jnp.arange(entries) // beams, (batch, entries))
        return _positions(None if self.query_segments is None else self.key_segments, (batch, keys))

    @property
    def is_real(self) -> Bool[Array, "batch length"]:
        """In a self-attention mask, false on padding."""
        is_real = True if self.key_segments is None else self.key_segments != 0
        if self.pattern is not None and self.position is None:
            is_real = self.as_array().any(axis=(1, 2))  # type: ignore[union-attr]
        return jnp.broadcast_to(is_real, self.sizes[:2])

    def __and__(self, other: "DenseMask | Mask") -> "Mask":
        self._refuse_in_a_decoding_step()
        if isinstance(other, Mask) and other.sizes == (0, 0, 0):
            other = other.replace(sizes=self.sizes)
        allowed = jnp.array(other, bool, ndmin=4)
        return self.replace(pattern=allowed if self.pattern is None else allowed & jnp.asarray(self.pattern, bool))

    __rand__ = __and__

    def as_array(self, shape: tuple[int, ...] | None = None) -> Bool[Array, "#batch #heads #queries #keys"] | None:
        # Exactly the allowed pairs, for scores of this shape; None if all are allowed.
        if shape is None:
            heads = self.pattern.shape[1] if self.pattern is not None and self.pattern.ndim == 4 else 1
            shape = (self.sizes[0], heads, *self.sizes[1:])
        parts = []
        if self.pattern is not None:
            parts.append(_checked(self.pattern, shape))
        if self.causal and self.position is None:  # The cache holds no later key.
            parts.append(jnp.tri(shape[-2], shape[-1], dtype=bool)[None, None])
        if self.key_segments is not None:
            keys, queries = self.key_segments[:, None, None, :], self.query_segments
            parts.append(keys != 0 if queries is None else (keys != 0) & (queries[:, None, :, None] == keys))
        return functools.reduce(operator.and_, parts) if parts else None

    def _refuse_in_a_decoding_step(self) -> None:
        # Code that reads the array assumes that column `i` is position `i`, but the cache interleaves the beams.
        if self.position is not None:
            raise NotCacheable("a block uses its mask as an array")


AnyMask = Mask | DenseMask | None


def as_mask(mask: AnyMask, queries: Array, keys: Array | None = None, *, causal: bool = False) -> Mask:
    """`mask` as a `Mask`, for attention between two arrays `[batch, length, width]`."""
    mask = mask if isinstance(mask, Mask) else Mask(pattern=mask)
    sizes = (*queries.shape[:2], (queries if keys is None else keys).shape[1])
    return mask.replace(sizes=sizes, causal=mask.causal or causal)


def as_segments(
    side: str, shape: tuple[int, ...], is_real: Shaped[Array, "batch length"] | None, segments: Segments | None
) -> Segments | None:
    """Combines a padding mask and packing segment ids into segment ids; None if neither is given."""
    if len(shape) != 2:
        raise InputError(f"{side} must have shape [batch, length], not {list(shape)}")
    for name, given in (("mask", is_real), ("segments", segments)):
        if given is not None and given.shape != shape:
            raise InputError(f"{side}_{name} must have shape {list(shape)}, not {list(given.shape)}")
    if is_real is None:
        return segments
    return jnp.where(is_real, 1 if segments is None else segments, 0)


def segment_positions(segments: Segments) -> Int[Array, "batch length"]:
    """Each token's distance from the start of its sequence; 0 on padding."""
    index = jnp.arange(segments.shape[-1])
    is_first: Bool[Array, "batch length"] = segments != jnp.roll(segments, 1, axis=-1)
    start = jax.lax.cummax(jnp.where(is_first, index, 0), axis=1)
    return jnp.where(segments != 0, index - start, 0)


def _positions(segments: Segments | None, shape: tuple[int, int]) -> Int[Array, "batch length"]:
    if segments is not None and segments.shape == shape:
        return segment_positions(segments)
    return jnp.broadcast_to(jnp.arange(shape[1]), shape)


def _checked(mask: DenseMask, shape: tuple[int, ...]) -> Array:
    # A [batch, keys] mask would broadcast as [queries, keys] whenever the sizes happen to agree.
    if mask.ndim != 4 or any(size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)):
        raise InputError(
            f"a mask must have rank 4 and broadcast to [batch, heads, queries, keys] = {list(shape)}, "
            f"but has shape {list(mask.shape)}; for padding, pass is_real[:, None, None, :]"
        )
    return jnp.asarray(mask, bool)
