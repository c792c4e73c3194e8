"""What a decoder keeps between steps, so that each new token costs one position's work.

A row's beams are the queries of one attention. They share the source's keys and values, and each
step appends one entry for each beam to the row's past. Entries never move: a mask says which of them
belong to each beam's history.
"""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.errors import InputError
from transformer_jax.model.config import TransformerConfig
from transformer_jax.ops.masks import DenseMask


class KeyValues(struct.PyTreeNode):
    """One attention's projected keys and values. Keys are kept as `Kᵀ`, which a CPU multiplies much faster."""

    transposed_keys: Float[Array, "batch heads d_head length"]
    values: Float[Array, "batch heads length d_head"]

    def write(self, new: "KeyValues", position: Int[Array, "batch"]) -> "KeyValues":
        """A copy with `new`, an entry for each beam, stored at each row's `position`."""
        start = position * new.values.shape[2]
        keys = _write_rows(self.transposed_keys, new.transposed_keys, start, axis=-1)
        return KeyValues(keys, _write_rows(self.values, new.values, start, axis=-2))

    def for_each_of(self, heads: int) -> "KeyValues":
        """With grouped queries, each head of keys and values is repeated for its group."""
        group = heads // self.values.shape[1]
        return self if group == 1 else jax.tree.map(lambda array: jnp.repeat(array, group, axis=1), self)

    @classmethod
    def zeros(cls, batch: int, heads: int, length: int, d_head: int, dtype: DTypeLike) -> "KeyValues":
        return cls(jnp.zeros((batch, heads, d_head, length), dtype), jnp.zeros((batch, heads, length, d_head), dtype))


def _write_rows(old: Array, new: Array, start: Int[Array, "batch"], axis: int) -> Array:
    write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=axis))
    if len(old) == 1:  # XLA would copy the whole array to write one slice, so each head gets its own.
        return write(old[0], new[0].astype(old.dtype), jnp.repeat(start, old.shape[1]))[None]
    return write(old, new.astype(old.dtype), start)


class DecodingCache(struct.PyTreeNode):
    """Passed to `Transformer.decode_step` and returned by it.

    Every array has the batch axis first, so `jax.tree.map(lambda x: x[rows], cache)` picks rows.

    Attributes:
        position: How many steps each row has taken.
        history: For each beam, the entries of `past` that it may see.
        past: Each layer's self-attention keys and values; entry `step * beams + beam`.
        memory: Each layer's keys and values of the encoder's output.
        memory_mask: The real source tokens.

    With a user's blocks, `past` and `memory` hold their inputs instead; see `cached_inputs.py`.
    """

    position: Int[Array, "batch"]
    history: Bool[Array, "batch beams entries"]
    past: tuple[KeyValues, ...]
    memory: tuple[KeyValues | None, ...]
    memory_mask: DenseMask | None

    @classmethod
    def empty(
        cls,
        config: TransformerConfig,
        dtype: DTypeLike,
        batch: int,
        length: int,
        beams: int,
        memory: list[KeyValues | None],
        memory_mask: DenseMask | None,
        of_inputs: bool = False,
    ) -> "DecodingCache":
        if length > config.max_len:
            raise InputError(f"a cache of {length} tokens is longer than max_len ({config.max_len})")
        heads, width = (
            (1, config.d_model) if of_inputs else (config.num_kv_heads or config.num_heads, config.head_width)
        )
        shape = (batch, heads, length * beams, width)
        return cls(
            position=jnp.zeros(batch, jnp.int32),
            history=jnp.zeros((batch, beams, length * beams), bool),
            past=tuple(KeyValues.zeros(*shape, dtype) for _ in memory),
            memory=tuple(memory),
            memory_mask=memory_mask,
        )

    @property
    def entry_positions(self) -> Int[Array, "entries"]:
        _, beams, entries = self.history.shape
        return jnp.arange(entries) // beams

    def follow(self, parents: Int[Array, "batch beams"]) -> "DecodingCache":
        """The cache in which each beam continues the history of its parent, a beam of the same row."""
        return self.replace(history=jnp.take_along_axis(self.history, parents[..., None], axis=1))

    def after(self, kept: list[KeyValues], lengths: Int[Array, "batch"]) -> "DecodingCache":
        """An empty cache of one beam, once each row has taken the first `lengths` of each layer's `kept` entries."""
        past = tuple(old.write(new, self.position) for old, new in zip(self.past, kept, strict=True))
        return self.replace(position=lengths, history=self.entry_positions < lengths[:, None, None], past=past)

    def begin_step(self, batch: int, beams: int) -> "DecodingCache":
        """The cache in which each beam may also see the entry that it is about to write."""
        if self.history.shape[:2] != (batch, beams):
            raise InputError(f"the cache is for [batch, beams] = {list(self.history.shape[:2])}, not {[batch, beams]}")
        own_entry = self.position[:, None] * beams + jnp.arange(beams)
        return self.replace(history=self.history | (jnp.arange(self.history.shape[2]) == own_entry[..., None]))
