"""Cached decoding with a user's blocks. Their keys and values are out of sight, so the cache keeps their inputs.

An attention that takes `query_positions` can be asked about the newest token alone. With any other attention, layer
or stack of a user's, each step runs the whole decoder over each beam's history.
"""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.model.blocks import call_own_attention, call_stack, is_ours, needs_context, parameters
from transformer_jax.model.cache import DecodingCache, KeyValues

Kept = Literal["keys_and_values", "attention_inputs", "decoder_inputs"]


def what_is_kept(decoder: Any) -> Kept:
    if not (is_ours(decoder) and all(map(is_ours, decoder.layers))):
        return "decoder_inputs"
    attentions = [own for layer in decoder.layers for own in (layer.self_attention, layer.cross_attention)]
    if all(map(is_ours, attentions)):
        return "keys_and_values"
    takes_one_query = all("query_positions" in parameters(own) and needs_context(own) for own in attentions)
    # These two schemes are made for queries and keys that count from 0 together.
    is_in_attention = decoder.config.positions in ("rotary", "relative")
    return "attention_inputs" if takes_one_query and not is_in_attention else "decoder_inputs"


def cached(attention: Any, is_cross: bool = False) -> Any:
    """The attention as a decoding step uses ours: `project` gives what to keep, and a call attends to what was kept."""
    return attention if is_ours(attention) else _OverInputs(attention, is_cross)


def as_entries(x: Float[Array, "batch length d_model"]) -> KeyValues:
    """Inputs in the form of one head's keys and values, so that whatever moves a cache moves them too."""
    return KeyValues(x[:, None].mT, x[:, None])


def rerun(decoder: Any, x: Float[Array, "batch beams d_model"], cache: DecodingCache) -> tuple[Array, DecodingCache]:
    """`Decoder.step`, by the full pass."""
    batch, beams = x.shape[:2]
    past = cache.past[0].write(as_entries(x), cache.position)
    history, is_real = _of_each_beam(past, cache.history)
    memory = cache.memory[0] and jnp.repeat(cache.memory[0].values[:, 0], beams, axis=0)
    memory_mask = None if cache.memory_mask is None else jnp.repeat(cache.memory_mask, beams, axis=0)
    output = call_stack(decoder, history, memory, is_real[:, None, None], memory_mask, train=False)
    newest = output[jnp.arange(batch * beams), jnp.repeat(cache.position, beams)]
    return newest.reshape(batch, beams, -1), cache.replace(position=cache.position + 1, past=(past,))


@dataclasses.dataclass(frozen=True)
class _OverInputs:
    attention: Any
    is_cross: bool

    def project(self, x: Array, position: Array | None = None) -> KeyValues:
        return as_entries(x)

    def __call__(
        self, x: Array, kept: KeyValues, mask: Array | None, position: Int[Array, "batch"], bias: None = None
    ) -> Array:
        queries, positions = x, jnp.broadcast_to(position[:, None], x.shape[:2])
        if self.is_cross:
            context = kept.values[:, 0]
        else:  # Each beam becomes a row, whose keys are in the order of the full pass.
            assert mask is not None
            context, is_real = _of_each_beam(kept, mask[:, 0])
            queries, positions, mask = x.reshape(len(context), 1, -1), positions.reshape(-1, 1), is_real[:, None, None]
        key_positions = jnp.broadcast_to(jnp.arange(context.shape[1]), context.shape[:2])
        output = call_own_attention(self.attention, queries, context, mask, positions, key_positions, self.is_cross)
        return output.reshape(x.shape)


def _of_each_beam(
    past: KeyValues, history: Bool[Array, "batch beams entries"]
) -> tuple[Float[Array, "rows length d_model"], Bool[Array, "rows length"]]:
    """A row for each beam, with its inputs in order and then zeros; and which of them it has."""
    batch, beams, entries = history.shape
    by_step = history.reshape(batch, beams, entries // beams, beams)
    own_entries = jnp.arange(entries // beams) * beams + by_step.argmax(axis=-1)
    inputs, is_real = past.values[jnp.arange(batch)[:, None, None], 0, own_entries], by_step.any(axis=-1)
    inputs = jnp.where(is_real[..., None], inputs, 0)
    return inputs.reshape(batch * beams, *inputs.shape[2:]), is_real.reshape(batch * beams, -1)
