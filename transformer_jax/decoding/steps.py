"""The jitted steps of continuous batching.

`encode` reads sources, `admit` puts them into free slots, `decode` generates tokens, and `move` copies slots to a batch
of another shape.

A slot is one row of the decoding batch. It holds one sentence with all its beams, and is refilled when that finishes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.decoding.options import DecodingOptions
from transformer_jax.decoding.search import advance
from transformer_jax.decoding.search_state import Constraints, SearchState, constraints_of, initial_state
from transformer_jax.decoding.slot_shapes import Shape
from transformer_jax.model.cache import DecodingCache, KeyValues, map_key_values
from transformer_jax.ops.cpu_decoding import has_column_major_logits, untransposed
from transformer_jax.ops.matmul import true_precision
from transformer_jax.runtime import sharding
from transformer_jax.runtime.precision import is_float16

_MIN_WIDE_D_MODEL = 512
# A GPU waits for the host to read a while loop's condition, but not in a loop whose trip count is known.
_STEPS_PER_CHECK = {"gpu": 4}


@dataclasses.dataclass(frozen=True)
class Program:
    """The static argument of the compiled functions: all that they depend on, apart from shapes.

    `matmul_precision` is the caller's setting of JAX's default, which other threads do not see. The decoding loop
    checks whether to return to the host once in `steps_per_check` steps. With a `memory_length`, the sources are not
    ids, but outputs of the encoder that all have this length, as Whisper's do.
    """

    models: tuple[Any, ...]
    options: DecodingOptions
    eos_id: int
    mesh: Mesh | None = None
    matmul_precision: str | None = None
    steps_per_check: int = 1
    memory_length: int | None = None

    @classmethod
    def of(cls, models: tuple, mesh: Mesh | None, options: DecodingOptions, eos_id: int) -> "Program":
        """Keeps only the options that change the compiled code. The others are passed as arrays."""
        switches = ("exact_stopping", "early_stopping", "no_repeat_ngram", "renormalize", "force_end", "score_forced")
        static = DecodingOptions(
            beam_size=options.width,
            n_best=options.width,
            temperature=1.0 if options.samples else None,
            repetition_penalty=1.0 if options.repetition_penalty == 1 else 2.0,  # Only on or off matters.
            stop_ids=options.stop_ids,
            **{name: getattr(options, name) for name in switches},
        )
        steps = _STEPS_PER_CHECK.get(jax.default_backend(), 1)
        return cls(models, static, eos_id, mesh, jax.default_matmul_precision.value, steps)

    @property
    def is_float16(self) -> bool:
        return any(map(is_float16, self.models))

    @property
    def has_encoder(self) -> bool:
        return self.models[0].has_encoder

    @property
    def max_len(self) -> int:
        return min(model.config.max_len for model in self.models)

    @property
    def is_wide(self) -> bool:
        """In a wide model, the matmuls cost far more than the host's work, and the cache is large."""
        return self.models[0].config.d_model >= _MIN_WIDE_D_MODEL

    def max_empty_slots(self, slots: int) -> int:
        """How many slots may be empty before `decode` returns to the host to have them refilled."""
        return (slots - 1) // 16 if self.is_wide else slots // 8

    def apply(self, variables: tuple, method: Any, *arguments: Sequence, **options: Any) -> list[Any]:
        """`method` of each model. Each of `arguments` has a value for each model."""
        results = []
        for model, stored, *values in zip(self.models, variables, *arguments, strict=True):
            with (
                jax.default_matmul_precision(self.matmul_precision),
                true_precision(model.execution.dtype),
                untransposed(stored) as weights,
            ):
                results.append(model.apply(weights, *values, method=method, **options))
        return results


def mean_probability(logits: list[Array], column_major: bool = False) -> Array:
    """The log of an ensemble's mean probability. `column_major` is as in `top_k`."""

    def log_softmax(x: Array) -> Array:
        # With `jax.nn.log_softmax`, XLA would fuse the output matmul into it, and run three times slower on a CPU.
        rows = x.reshape(-1, x.shape[-1])
        total = jax.nn.logsumexp(rows.T, axis=0) if column_major else jax.nn.logsumexp(x, axis=-1)
        return x - total.reshape(*x.shape[:-1], 1)

    log_probs = list(map(log_softmax, logits))
    return log_probs[0] if len(logits) == 1 else jax.nn.logsumexp(jnp.stack(log_probs), axis=0) - jnp.log(len(logits))


# For each model, a cache whose keys and values are all `[tokens, heads, d_head]`, and which has no other arrays.
# An encoder-decoder has its sources in `memory`, and an empty `past`. A language model has its prompts in `past`.
# With a `memory_length`, there is one source, whose `memory` is laid out as in a slot.
Sources = tuple[DecodingCache, ...]

_MAX_STEPS_PER_CALL = 8  # Between calls, the host looks for new and cancelled requests.


class Slots(NamedTuple):
    """A fixed number of sentences in progress, each at its own step. An empty slot counts as done."""

    search: SearchState
    constraints: Constraints
    prompt_lengths: Int[Array, "slots"]
    caches: tuple[DecodingCache, ...]


class Layout(NamedTuple):
    """A hashable description of `Sources` for any batch size and length: its tree structure and per-token shapes."""

    structure: Any
    token: tuple[jax.ShapeDtypeStruct, ...]
    terms_shape: tuple[int, int]

    @classmethod
    def of(cls, sources: Sources, terms_shape: tuple[int, int]) -> "Layout":
        arrays, structure = jax.tree.flatten(sources)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in arrays), terms_shape)


@functools.partial(jax.jit, static_argnums=(0, 4))
def encode(program: Program, variables: tuple, ids: Array, segments: Array, tokens: int) -> Sources:
    """Encodes packed sources, or prefills one prompt in each row. The rows are joined, and padded to `tokens`."""

    def by_token(stored: KeyValues) -> KeyValues:
        def joined(heads: Float[Array, "rows heads length d_head"]) -> Array:
            rows = jnp.pad(heads.swapaxes(1, 2), [(0, 0), (0, ids.shape[1] - heads.shape[2]), (0, 0), (0, 0)])
            return jnp.pad(rows.reshape(-1, *rows.shape[2:]), [(0, tokens - ids.size), (0, 0), (0, 0)])

        return KeyValues(joined(stored.transposed_keys.mT), joined(stored.values))

    def read(model: Any) -> DecodingCache:
        if program.has_encoder:
            cache = model.init_cache(model.encode(ids, src_segments=segments), 1)
        else:
            length = min(ids.shape[1], program.max_len)
            cache = model.prefill(ids[:, :length], (segments > 0).sum(axis=1), length)
        past, memory = map_key_values(by_token, (cache.past, cache.memory))
        if program.has_encoder:
            past = jax.tree.map(lambda x: jnp.zeros((0, *x.shape[1:]), x.dtype), past)
        return cache.replace(position=None, history=None, past=past, memory=memory, memory_mask=None)

    return sharding.shard_batch(
        tuple(program.apply(sharding.all_gather_weights(variables, program.mesh), read)), program.mesh
    )


@functools.partial(jax.jit, static_argnums=0)
def project(program: Program, variables: tuple, memory: Float[Array, "length d_model"]) -> Sources:
    """In place of `encode`, for a source that the caller has encoded: its keys and values for cross-attention."""

    def read(model: Any) -> DecodingCache:
        cache = model.init_cache(memory[None], 1)
        token = map_key_values(lambda x: KeyValues(x.transposed_keys[:0, ..., 0], x.values[:0, :, 0]), cache.past)
        return cache.replace(position=None, history=None, past=token, memory_mask=None)

    sources = tuple(program.apply(sharding.all_gather_weights(variables, program.mesh), read))
    return sharding.shard_batch(sources, program.mesh)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), keep_unused=True)
def empty_slots(program: Program, layout: Layout, shape: Shape, beside: Any = None) -> Slots:
    """Empty slots on the same device as the array `beside`, because a change of device would recompile the steps."""
    (count, length), beams = shape, program.options.width

    def zeros(entries: int, token: KeyValues) -> KeyValues:
        keys, values = (jnp.zeros((count, x.shape[0], entries, x.shape[1]), x.dtype) for x in jax.tree.leaves(token))
        return KeyValues(keys.mT, values)

    def empty_memory(source: KeyValues) -> KeyValues:
        if program.memory_length:
            return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), source)
        return zeros(length, source)

    caches = tuple(
        cache.replace(
            position=jnp.zeros(count, jnp.int32),
            history=jnp.zeros((count, beams, length * beams), bool),
            past=map_key_values(functools.partial(zeros, length * beams), cache.past),
            memory=map_key_values(empty_memory, cache.memory),
            memory_mask=jnp.zeros((count, 1, 1, program.memory_length or length), bool)
            if program.has_encoder
            else None,
        )
        for cache in jax.tree.unflatten(layout.structure, layout.token)
    )
    constraints = jax.tree.map(jnp.asarray, constraints_of([], count, length, layout.terms_shape))
    search = initial_state(constraints, beams, program.options.samples)._replace(done=jnp.ones(count, bool))
    return _with_shardings(program, Slots(search, constraints, jnp.zeros(count, jnp.int32), caches))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def admit(
    program: Program, slots: Slots, sources: Sources, places: Int[Array, "3 new"], constraints: Constraints
) -> Slots:
    """Starts new sentences. `places` has each one's slot, and its offset and length in `sources`.

    A sentence whose slot index is out of bounds is dropped. A slot's old KV cache is not cleared; `history` masks it.
    """
    (targets, starts, lengths), length, beams = places, constraints.prefix.shape[1], program.options.width
    # Each prompt token is copied to every beam's cache entry, and all beams attend to the first copy.
    each = 1 if program.has_encoder else beams
    positions = jnp.arange(length * each) // each
    is_real = positions < lengths[:, None]

    def entries(by_token: KeyValues) -> KeyValues:
        tokens = jnp.where(is_real, starts[:, None] + positions, starts[:, None])
        keys, values = (x.take(tokens, axis=0, mode="clip").swapaxes(1, 2) for x in jax.tree.leaves(by_token))
        return KeyValues(keys.mT, values)

    def put(old: Any, new: Any) -> Any:
        return jax.tree.map(lambda array, rows: array.at[targets].set(rows, mode="drop"), old, new)

    def start(cache: DecodingCache, source: DecodingCache) -> DecodingCache:
        if program.memory_length:
            memory, mask, history = put((cache.memory, cache.memory_mask, cache.history), (source.memory, True, False))
            return cache.replace(history=history, memory=memory, memory_mask=mask)
        if program.has_encoder:
            mask, history = put((cache.memory_mask, cache.history), (is_real[:, None, None], False))
            memory = put(cache.memory, map_key_values(entries, source.memory))
            return cache.replace(history=history, memory=memory, memory_mask=mask)
        history = (is_real & (jnp.arange(length * beams) % beams == 0))[:, None]
        past = put(cache.past, map_key_values(entries, source.past))
        return cache.replace(history=put(cache.history, history), past=past)

    search = initial_state(constraints, beams, program.options.samples)
    started = put(slots[:3], (search, constraints, 0 if program.has_encoder else lengths))
    return _with_shardings(program, Slots(*started, tuple(map(start, slots.caches, sources))))  # type: ignore[call-arg]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    program: Program, variables: tuple, slots: Slots, banned: Bool[Array, "vocab"], held: Bool[Array, "slots"]
) -> Slots:
    """Decodes until enough sentences finish or one fills its cache. Slots where `held` is false are marked done."""
    variables, constraints = sharding.all_gather_weights(variables, program.mesh), slots.constraints
    column_major = has_column_major_logits(variables, slots.search.last_tokens.size)
    min_active = jnp.maximum(0, held.sum() - 1 - program.max_empty_slots(len(held)))

    def should_continue(carry: tuple) -> Array:
        steps, search, _ = carry
        next_check = jnp.minimum(search.step + program.steps_per_check, constraints.max_length)
        is_full = ~search.done & (slots.prompt_lengths + next_check > constraints.prefix.shape[1])
        return (steps < _MAX_STEPS_PER_CALL) & ((~search.done).sum() > min_active) & ~is_full.any()

    def take_step(carry: tuple) -> tuple:
        steps, search, caches = carry
        # An empty slot is computed too. Kept at position 0, it never runs off its cache or the position embeddings.
        position = jnp.where(search.done, 0, slots.prompt_lengths + search.step)

        def step(model: Any, cache: DecodingCache) -> tuple:
            return model.decode_step(search.last_tokens, cache.replace(position=position))

        outputs = program.apply(variables, step, caches)
        log_probs = mean_probability([logits for logits, _ in outputs], column_major)
        new, parents = advance(search, log_probs, constraints, program.options, program.eos_id, banned, column_major)
        if program.is_float16:  # The softmax spreads an overflow of any logit to all of its row.
            new = _ended_with_nan(new, ~search.done & ~jnp.isfinite(log_probs[..., program.eos_id]).all(axis=1))
        return steps + 1, new, tuple(cache.follow(parents) for _, cache in outputs)

    def take_steps(carry: tuple) -> tuple:
        return jax.lax.fori_loop(0, program.steps_per_check, lambda _, carry: take_step(carry), carry)

    search = sharding.shard_batch(slots.search._replace(done=slots.search.done | ~held), program.mesh)
    body = take_steps if program.steps_per_check > 1 else take_step
    _, search, caches = jax.lax.while_loop(should_continue, body, (0, search, slots.caches))
    return _with_shardings(program, slots._replace(search=search, caches=caches))


def _ended_with_nan(search: SearchState, failed: Bool[Array, "slots"]) -> SearchState:
    scores = jnp.where(failed[:, None], jnp.nan, search.finished.scores)
    return search._replace(done=search.done | failed, finished=search.finished._replace(scores=scores))


def move(program: Program, layout: Layout, slots: Slots, new: Slots, kept: list[int], used: int, tile: Shape) -> Slots:
    """Copies the first `used` positions of the slots listed in `kept` to the start of `new`, a `tile` at a time."""
    rows, length = tile
    for first in range(0, len(kept), rows):
        old_rows, new_rows = np.zeros(rows, np.int32), np.full(rows, len(new.search.done), np.int32)
        part = kept[first : first + rows]
        old_rows[: len(part)], new_rows[: len(part)] = part, range(first, first + len(part))
        for index in np.arange(-(-used // length), dtype=np.int32):
            new = _put_tile(program, new, _take_tile(program, layout, length, slots, old_rows, index), new_rows, index)
    return new


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _take_tile(program: Program, layout: Layout, length: int, slots: Slots, rows: Array, index: Array) -> Slots:
    def take(whole: Array, tile: Any) -> Array:
        def of_row(row: Array) -> Array:
            return jax.lax.dynamic_slice(whole, (row, *_tile_offset(whole, tile, index)), (1, *tile.shape[1:]))[0]

        return jax.vmap(of_row)(rows)

    like = empty_slots.eval_shape(program, layout, (len(rows), length))
    return _with_shardings(program, jax.tree.map(take, slots, like))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _put_tile(program: Program, slots: Slots, tile: Slots, rows: Array, index: Array) -> Slots:
    def put(whole: Array, tile: Array) -> Array:
        corners = jnp.stack(jnp.broadcast_arrays(rows, *_tile_offset(whole, tile, index)), axis=-1)
        axes = jax.lax.ScatterDimensionNumbers(tuple(range(1, tile.ndim)), (0,), tuple(range(tile.ndim)))
        return jax.lax.scatter(whole, corners, tile, axes, mode="drop")

    return _with_shardings(program, jax.tree.map(put, slots, tile))


def _tile_offset(whole: Array, tile: Any, index: Array) -> list[Array]:
    """Where a tile begins within a slot. Only the axis that runs along the positions is shorter in a tile."""
    sizes = zip(whole.shape[1:], tile.shape[1:], strict=True)
    return [index * (0 if size == in_tile else in_tile) for size, in_tile in sizes]


def _with_shardings(program: Program, slots: Slots) -> Slots:
    # Every host reads the search's state, so it is replicated.
    return Slots(*sharding.replicate(slots[:3], program.mesh), sharding.shard_batch(slots.caches, program.mesh))  # type: ignore[call-arg]
