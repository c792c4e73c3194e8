"""The compiled programs of the slot decoder: encode, admit, decode and resize."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.search import advance
from transformer_jax.decoding.state import Constraints, Hypotheses, SearchState, initial_state, where_sentences
from transformer_jax.model.cache import DecodingCache, KeyValues
from transformer_jax.model.transformer import Transformer
from transformer_jax.ops.products import true_precision
from transformer_jax.runtime import sharding

Memories = tuple[tuple[KeyValues, ...], ...]  # For each model, for each layer.


@dataclasses.dataclass(frozen=True)
class Program:
    """All that the compiled code depends on besides shapes. Equal programs share their compilations."""

    models: tuple[Transformer, ...]
    options: DecodingOptions
    eos_id: int
    mesh: Mesh | None

    def apply(self, variables: tuple, method: Any, *arguments: Sequence) -> list[Any]:
        """`method` of each model. Each of `arguments` has a value for each model."""
        results = []
        for model, own, *values in zip(self.models, variables, *arguments, strict=True):
            with true_precision(model.dtype):
                results.append(model.apply(own, *values, method=method))
        return results


class Slots(NamedTuple):
    """A fixed number of sentences in progress, each at its own step. An empty slot counts as done."""

    search: SearchState
    caches: tuple[DecodingCache, ...]


class NewRequests(NamedTuple):
    """The first `size` entries say which slot gets the source at which place of the packed rows."""

    size: Int[Array, ""]
    slots: Int[Array, "slots"]
    rows: Int[Array, "slots"]
    starts: Int[Array, "slots"]
    lengths: Int[Array, "slots"]


@functools.partial(jax.jit, static_argnums=0)
def encode(program: Program, variables: tuple, src: Array, segments: Array) -> Memories:
    """Every decoder layer's keys and values of packed sources."""

    def project(model: Transformer) -> tuple:
        return model.init_cache(model.encode(src, src_segments=segments), 1).memory

    return sharding.split_rows(tuple(program.apply(sharding.gathered(variables, program.mesh), project)), program.mesh)


@functools.partial(jax.jit, static_argnums=0)
def empty_slots(program: Program, memories: Memories, constraints: Constraints) -> Slots:
    count, length = constraints.prefix.shape
    beams = program.options.width

    def zeros(memory: tuple[KeyValues, ...], entries: int) -> tuple[KeyValues, ...]:
        _, heads, _, width = memory[0].values.shape
        return tuple(KeyValues.zeros(count, heads, entries, width, layer.values.dtype) for layer in memory)

    caches = tuple(
        DecodingCache(
            position=jnp.zeros(count, jnp.int32),
            history=jnp.zeros((count, beams, length * beams), bool),
            past=zeros(memory, length * beams),
            memory=zeros(memory, length),
            memory_mask=jnp.zeros((count, 1, 1, length), bool),
        )
        for memory in memories
    )
    return _placed(program, Slots(_fresh(program, constraints)._replace(done=jnp.ones(count, bool)), caches))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def admit(program: Program, slots: Slots, memories: Memories, requests: NewRequests, constraints: Constraints) -> Slots:
    """Starts new sentences. A slot's old past stays where it is, hidden by an empty history."""
    count, length = constraints.prefix.shape

    def copy_source(index: Array, held: Memories) -> Memories:
        slot, row, tokens = (requests.slots[index], requests.rows[index], requests.starts[index] + jnp.arange(length))

        def copy(old: KeyValues, new: KeyValues) -> KeyValues:
            return KeyValues(
                old.transposed_keys.at[slot].set(new.transposed_keys[row].take(tokens, axis=-1, mode="clip")),
                old.values.at[slot].set(new.values[row].take(tokens, axis=-2, mode="clip")),
            )

        return jax.tree.map(copy, held, memories, is_leaf=lambda node: isinstance(node, KeyValues))

    held = jax.lax.fori_loop(0, requests.size, copy_source, tuple(cache.memory for cache in slots.caches))
    targets = jnp.where(jnp.arange(count) < requests.size, requests.slots, count)
    lengths = jnp.zeros(count, jnp.int32).at[targets].set(requests.lengths, mode="drop")
    renew: Any = functools.partial(where_sentences, lengths > 0)
    caches = tuple(
        cache.replace(
            history=renew(jnp.zeros_like(cache.history), cache.history),
            memory=memory,
            memory_mask=renew(jnp.arange(length) < lengths[:, None, None, None], cache.memory_mask),
        )
        for cache, memory in zip(slots.caches, held, strict=True)
    )
    return _placed(program, Slots(jax.tree.map(renew, _fresh(program, constraints), slots.search), caches))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    program: Program,
    variables: tuple,
    slots: Slots,
    constraints: Constraints,
    banned: Bool[Array, "vocab"],
    until_busy: Array,
) -> Slots:
    """Takes steps until only `until_busy` slots are busy, or one has filled its cache."""
    variables = sharding.gathered(variables, program.mesh)

    def goes_on(slots: Slots) -> Array:
        busy = ~slots.search.done
        return (busy.sum() > until_busy) & ~(busy & (slots.search.step >= constraints.prefix.shape[1])).any()

    def take_step(slots: Slots) -> Slots:
        def step(model: Transformer, cache: DecodingCache) -> tuple:
            return model.decode_step(slots.search.last_tokens, _at(cache, slots.search))

        outputs = program.apply(variables, step, slots.caches)
        log_probs = mean_probability([logits for logits, _ in outputs])
        search, parents = advance(slots.search, log_probs, constraints, program.options, program.eos_id, banned)
        return Slots(search, tuple(cache.follow(parents) for _, cache in outputs))

    return _placed(program, jax.lax.while_loop(goes_on, take_step, slots))


def resize(program: Program, slots: Slots, kept: Int[np.ndarray, "slots"], length: int) -> Slots:
    """Moves slots `kept` (-1 leaves one empty) into new ones of `length`. All layers share two small programs."""
    entries = length * program.options.width
    bare = Slots(slots.search, tuple(cache.replace(past=(), memory=()) for cache in slots.caches))
    search, caches = _resize_all_but_layers(program, bare, kept, length)
    caches = tuple(
        new.replace(
            past=tuple(_resize_layer(program.mesh, layer, kept, entries) for layer in old.past),
            memory=tuple(_resize_layer(program.mesh, layer, kept, length) for layer in old.memory),
        )
        for old, new in zip(slots.caches, caches, strict=True)
    )
    return Slots(search, caches)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _resize_all_but_layers(program: Program, slots: Slots, kept: Array, length: int) -> Slots:
    def hypotheses(old: Hypotheses) -> Hypotheses:
        return old._replace(tokens=_fit(old.tokens, length), token_scores=_fit(old.token_scores, length))

    search, caches = jax.tree.map(lambda array: array[kept], slots)
    search = search._replace(
        live=hypotheses(search.live), finished=hypotheses(search.finished), done=search.done | (kept < 0)
    )
    entries = length * program.options.width
    caches = tuple(c.replace(history=_fit(c.history, entries), memory_mask=_fit(c.memory_mask, length)) for c in caches)
    return _placed(program, Slots(search, caches))


@functools.partial(jax.jit, static_argnums=(0, 3))
def _resize_layer(mesh: Mesh | None, layer: KeyValues, kept: Array, entries: int) -> KeyValues:
    moved = KeyValues(_fit(layer.transposed_keys[kept], entries), _fit(layer.values[kept], entries, axis=-2))
    return sharding.split_rows(moved, mesh)


def _fit(array: Array, size: int, axis: int = -1) -> Array:
    """Cuts an axis to `size`, or fills it up with zeros."""
    padding = [(0, 0, 0)] * array.ndim
    padding[axis] = (0, size - array.shape[axis], 0)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), padding)


def mean_probability(logits: list[Array]) -> Array:
    """The log of an ensemble's mean probability."""
    # With `log_softmax`, XLA would fuse the output layer's product into it, and run three times slower on a CPU.
    log_probs = [own - jax.nn.logsumexp(own, axis=-1, keepdims=True) for own in logits]
    return log_probs[0] if len(logits) == 1 else jax.nn.logsumexp(jnp.stack(log_probs), axis=0) - jnp.log(len(logits))


def _at(cache: DecodingCache, search: SearchState) -> DecodingCache:
    """An idle slot is computed too. Kept at position 0, it never runs off its cache or the position table."""
    return cache.replace(position=jnp.where(search.done, 0, search.step))


def _fresh(program: Program, constraints: Constraints) -> SearchState:
    return initial_state(constraints, program.options.width, program.options.samples)


def _placed(program: Program, slots: Slots) -> Slots:
    # Every host reads the search's state, so it is replicated.
    return Slots(sharding.replicate(slots.search, program.mesh), sharding.split_rows(slots.caches, program.mesh))
