"""What a decoder keeps between steps, so that each new token costs one position's work."""

import jax
from flax import struct
from jaxtyping import Array, Float, Int

from transformer_jax.model.masks import Mask


class KeyValues(struct.PyTreeNode):
    """One attention's projected keys and values."""

    keys: Float[Array, "batch heads length d_head"]
    values: Float[Array, "batch heads length d_head"]

    def write(self, new: "KeyValues", position: Int[Array, "batch"]) -> "KeyValues":
        """A copy with `new` stored at each row's `position`."""
        write_rows = jax.vmap(lambda old, row, at: jax.lax.dynamic_update_slice_in_dim(old, row, at, axis=1))
        return jax.tree.map(lambda old, rows: write_rows(old, rows.astype(old.dtype), position), self, new)


class DecodingCache(struct.PyTreeNode):
    """Passed to `Transformer.decode_step` and returned by it.

    Every array has the batch axis first, so `jax.tree.map(lambda x: x[rows], cache)` reorders beams.

    Attributes:
        position: How many tokens each row has taken.
        past: Each layer's self-attention keys and values, filled up to `position`.
        memory: Each layer's keys and values of the encoder's output.
        memory_mask: The real source tokens.
    """

    position: Int[Array, "batch"]
    past: tuple[KeyValues, ...]
    memory: tuple[KeyValues, ...]
    memory_mask: Mask | None
