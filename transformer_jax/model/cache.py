"""What a decoder keeps between steps, so that each new token costs one position's work.

A row's beams are the queries of one attention. They share the source's keys and values, and each
step appends one entry for each beam to the row's past. Entries never move: a mask says which of them
belong to each beam's history.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.ops.masks import Mask


class KeyValues(struct.PyTreeNode):
    """One attention's projected keys and values. Keys are kept as `Kᵀ`, which a CPU multiplies much faster."""

    keys: Float[Array, "batch heads d_head length"]
    values: Float[Array, "batch heads length d_head"]

    def write(self, new: "KeyValues", start: Int[Array, "batch"]) -> "KeyValues":
        """A copy with `new` stored from each row's `start` on."""
        write_rows = jax.vmap(jax.lax.dynamic_update_slice_in_dim, in_axes=(0, 0, 0, None))
        return KeyValues(write_rows(self.keys, new.keys, start, -1), write_rows(self.values, new.values, start, -2))

    @classmethod
    def zeros(cls, batch: int, heads: int, length: int, d_head: int, dtype: DTypeLike) -> "KeyValues":
        return cls(jnp.zeros((batch, heads, d_head, length), dtype), jnp.zeros((batch, heads, length, d_head), dtype))


class DecodingCache(struct.PyTreeNode):
    """Passed to `Transformer.decode_step` and returned by it.

    Every array has the batch axis first, so `jax.tree.map(lambda x: x[rows], cache)` picks rows.

    Attributes:
        position: How many steps each row has taken.
        history: For each beam, the entries of `past` that it may see.
        past: Each layer's self-attention keys and values; entry `step * beams + beam`.
        memory: Each layer's keys and values of the encoder's output.
        memory_mask: The real source tokens.
    """

    position: Int[Array, "batch"]
    history: Bool[Array, "batch beams entries"]
    past: tuple[KeyValues, ...]
    memory: tuple[KeyValues | None, ...]
    memory_mask: Mask | None

    def follow(self, parents: Int[Array, "batch beams"]) -> "DecodingCache":
        """The cache in which each beam continues the history of its parent, a beam of the same row."""
        return self.replace(history=jnp.take_along_axis(self.history, parents[..., None], axis=1))

    def history_with_this_step(self) -> Bool[Array, "batch beams entries"]:
        _, beams, entries = self.history.shape
        own_entry = self.position[:, None] * beams + jnp.arange(beams)
        return self.history | (jnp.arange(entries) == own_entry[..., None])
