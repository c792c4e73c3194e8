"""The KV cache, with which each new token costs only one position's work.

Layers have no code for decoding. The decoder's ordinary `__call__` runs on the newest token, and each attention module
reads and writes its keys and values in a Flax collection. The mask tells it to do so.

In beam search, the beams of a batch row lie along the query axis of one attention call, so they share the source's keys
and values. Each step appends one entry for each beam to the row's cache. The cache is never reordered: a mask says
which entries belong to each beam's history.

Not every decoder can be cached that way, so there are three strategies. The fastest that gives the result of the full
forward pass is taken:

- "keys": attention modules cache their keys and values.
- "inputs": a custom attention block without `MultiHeadAttention` has its inputs cached, and projects them at each step.
- "recompute": the decoder's inputs are cached, and each step runs the whole decoder over each beam's history.
"""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from transformer_jax import registry
from transformer_jax.errors import InputError
from transformer_jax.ops.attention_kernels import Heads
from transformer_jax.ops.layer_stack import unstack_layers
from transformer_jax.ops.masks import DenseMask, Mask, NotCacheable
from transformer_jax.progress import log

Strategy = Literal["keys", "inputs", "recompute"]

_PAST, _MEMORY = "cache", "cross_cache"  # Flax collections, of self-attention and of cross-attention.
_CHECKED_DISTANCE = 1024  # A block that mixes only positions further apart than this goes unnoticed.
_SOWN = ("attention", "intermediates")


class KeyValues(struct.PyTreeNode):
    """One attention module's cache. Keys are stored as `Kᵀ`, which a CPU multiplies much faster."""

    transposed_keys: Float[Array, "batch heads d_head entries"]
    values: Float[Array, "batch heads entries d_head"]

    @classmethod
    def of_inputs(cls, x: Float[Array, "batch length d_model"]) -> "KeyValues":
        """Stores inputs as one head's keys and values, so that the decoding engine can treat every cache alike."""
        return cls(x[:, None].mT, x[:, None])

    def write(self, new: "KeyValues", position: Int[Array, "batch"]) -> "KeyValues":
        """A copy in which `new`, an entry for each beam, is stored at each row's `position`."""
        start = position * new.values.shape[2]
        keys = _write_rows(self.transposed_keys, new.transposed_keys, start, axis=-1)
        return KeyValues(keys, _write_rows(self.values, new.values, start, axis=-2))

    def padded_to(self, length: int, beams: int) -> "KeyValues":
        """Pads with zeros to `length` positions, and repeats each position for every beam."""

        def pad(heads: Heads) -> Heads:
            return jnp.pad(heads, [(0, 0), (0, 0), (0, length - heads.shape[2]), (0, 0)]).repeat(beams, axis=2)

        return KeyValues(pad(self.transposed_keys.mT).mT, pad(self.values))


def _write_rows(old: Array, new: Array, start: Int[Array, "batch"], axis: int) -> Array:
    write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=axis))
    if old.shape[0] == 1:  # XLA would copy the whole array to write one slice, so each head gets a slice.
        return write(old[0], new[0].astype(old.dtype), jnp.repeat(start, old.shape[1]))[None]
    return write(old, new.astype(old.dtype), start)


def map_key_values(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    return jax.tree.map(function, tree, *others, is_leaf=lambda node: isinstance(node, KeyValues))


def cached(module: nn.Module, mask: Mask, project: Callable[[], tuple[Heads, Heads]]) -> tuple[Heads, Heads]:
    """The keys and values that an attention module attends to. `project` computes them for the current input."""
    if mask.cache is None:
        return project()
    collection, is_step = _MEMORY if mask.is_cross else _PAST, mask.position is not None
    stored: Any = module.get_variable(collection, "key_values")
    if not is_step and stored is not None:
        raise NotCacheable("one attention module is called twice")
    if not (is_step and mask.is_cross):  # The source's keys and values are computed once, before the first step.
        keys, values = project()
        stored = stored.write(KeyValues(keys.mT, values), mask.position) if is_step else KeyValues(keys.mT, values)
        module.put_variable(collection, "key_values", stored)
    return stored.transposed_keys.mT, stored.values


class DecodingCache(struct.PyTreeNode):
    """Passed to `Transformer.decode_step` and returned by it.

    Every array has the batch axis first, so `jax.tree.map(lambda x: x[rows], cache)` selects rows.

    Attributes:
        position: The number of tokens in each row's cache.
        history: For each beam, the entries of `past` that it may attend to.
        past: The keys and values of self-attention, nested like the weights. A token's entry is at the index
            `position * beams + beam`.
        memory: The keys and values of cross-attention.
        memory_mask: False on the source's padding; None without an encoder.
    """

    position: Int[Array, "batch"]
    history: Bool[Array, "batch beams entries"]
    past: dict
    memory: dict
    memory_mask: Bool[Array, "batch 1 1 source"] | None
    memory_width: int | None = struct.field(pytree_node=False)
    strategy: Strategy = struct.field(pytree_node=False)

    def follow(self, parents: Int[Array, "batch beams"]) -> "DecodingCache":
        """Reorders the beams after a search step: beam `i` of each row continues the history of beam `parents[i]`."""
        return self.replace(history=jnp.take_along_axis(self.history, parents[..., None], axis=1))

    def begin_step(self, batch: int, beams: int) -> "DecodingCache":
        """The cache in which each beam may also attend to the entry that it is about to write."""
        if self.history.shape[:2] != (batch, beams):
            raise InputError(f"the cache is for [batch, beams] = {list(self.history.shape[:2])}, not {[batch, beams]}")
        new_entry = self.position[:, None] * beams + jnp.arange(beams)
        return self.replace(history=self.history | (jnp.arange(self.history.shape[2]) == new_entry[..., None]))


def start(
    decoder: Any,
    batch: int,
    length: int,
    beams: int = 1,
    memory: Array | None = None,
    memory_mask: DenseMask | None = None,
    prompt: tuple[Float[Array, "batch length d_model"], Int[Array, "batch"]] | None = None,
    strategy: Strategy | None = None,
) -> DecodingCache:
    """A cache with room for `length` positions. `prompt` is `(embeddings, lengths)` to prefill it with."""
    if length > decoder.config.max_len:
        raise InputError(f"a cache of {length} tokens is longer than max_len ({decoder.config.max_len})")
    memory_width = None if memory is None else memory.shape[-1]
    strategy = strategy or _choose_strategy(decoder, memory_width)
    if memory is not None:
        is_real = True if memory_mask is None else jnp.asarray(memory_mask, bool)
        memory_mask = jnp.broadcast_to(is_real, (batch, 1, 1, memory.shape[1]))
    # Without a prompt, one dummy token shows which caches the layers have. Under `jit`, this is dead code.
    x, lengths = prompt or (jnp.zeros((batch, 1, decoder.config.d_model)), jnp.zeros(batch, jnp.int32))
    if strategy == "recompute":
        past = {"inputs": KeyValues.of_inputs(decoder.execution.as_activations(x))}
        sources = {} if memory is None else {"inputs": KeyValues.of_inputs(memory)}
    else:
        masks = Mask(cache=strategy), Mask(pattern=memory_mask, cache=strategy, is_cross=True)
        _, written = _unbound(decoder).apply(_weights(decoder), x, memory, *masks, mutable=[_PAST, _MEMORY])
        past, sources = written.get(_PAST, {}), written.get(_MEMORY, {})
    past = map_key_values(lambda stored: stored.padded_to(length, beams), past)
    past = past if prompt else jax.tree.map(jnp.zeros_like, past)
    entries = jnp.arange(length * beams)
    history = (entries // beams < lengths[:, None, None]) & (entries % beams == jnp.arange(beams)[:, None])
    return DecodingCache(lengths, history, past, sources, memory_mask, memory_width, strategy)


def step(decoder: Any, x: Float[Array, "batch beams d_model"], cache: DecodingCache) -> tuple[Array, DecodingCache]:
    cache = cache.begin_step(*x.shape[:2])
    output, past = (_recomputed_step if cache.strategy == "recompute" else _cached_step)(decoder, x, cache)
    return output, cache.replace(position=cache.position + 1, past=past)


def _cached_step(decoder: Any, x: Array, cache: DecodingCache) -> tuple[Array, dict]:
    mask = Mask(pattern=cache.history[:, None], cache=cache.strategy, position=cache.position)  # type: ignore[arg-type]
    memory, memory_mask = None, mask.replace(pattern=cache.memory_mask, is_cross=True)
    if cache.memory_mask is not None:  # Cross-attention reads its cache, so the memory only needs its shape.
        memory = jnp.zeros((x.shape[0], cache.memory_mask.shape[-1], cache.memory_width), x.dtype)
    variables = _weights(decoder) | {_PAST: cache.past, _MEMORY: cache.memory}
    sown = [name for name in _SOWN if decoder.is_mutable_collection(name)]
    output, written = _unbound(decoder).apply(variables, x, memory, mask, memory_mask, mutable=[_PAST, *sown])
    for collection in sown:
        for name, value in written.get(collection, {}).items():
            decoder.put_variable(collection, name, value)
    return output, written[_PAST]


def _recomputed_step(decoder: Any, x: Array, cache: DecodingCache) -> tuple[Array, dict]:
    batch, beams = x.shape[:2]
    past = cache.past["inputs"].write(KeyValues.of_inputs(x), cache.position)
    inputs, is_real = history_of_each_beam(past.values[:, 0], cache.history)
    memory, memory_mask = None, None
    if cache.memory_mask is not None:
        memory = jnp.repeat(cache.memory["inputs"].values[:, 0], beams, axis=0)
        memory_mask = Mask(key_segments=jnp.repeat(cache.memory_mask[:, 0, 0], beams, axis=0))
    output = decoder(inputs, memory, Mask(key_segments=is_real), memory_mask)
    newest = output[jnp.arange(batch * beams), jnp.repeat(cache.position, beams)]
    return newest.reshape(batch, beams, -1), {"inputs": past}


def history_of_each_beam(
    entries: Float[Array, "batch entries d_model"], history: Bool[Array, "batch beams entries"]
) -> tuple[Float[Array, "rows length d_model"], Bool[Array, "rows length"]]:
    """A row for each beam, with its entries in order and then zeros; and a mask that is false on those zeros."""
    batch, beams, count = history.shape
    by_step = history.reshape(batch, beams, count // beams, beams)
    indices = jnp.arange(count // beams) * beams + by_step.argmax(axis=-1)
    inputs, is_real = entries[jnp.arange(batch)[:, None, None], indices], by_step.any(axis=-1)
    inputs = jnp.where(is_real[..., None], inputs, 0)
    return inputs.reshape(batch * beams, *inputs.shape[2:]), is_real.reshape(batch * beams, -1)


def _unbound(decoder: Any, **changes: Any) -> Any:
    """An unbound copy of the decoder without remat or scan, because a scan could not update the caches in place."""
    execution = dataclasses.replace(decoder.execution, remat=False, scan_layers=False, **changes)
    return decoder.clone(parent=None, name=None, **vars(execution))


def _weights(decoder: Any) -> dict:
    return unstack_layers(dict(decoder.variables))


def _choose_strategy(decoder: Any, memory_width: int | None) -> Strategy:
    # Checking a strategy costs a compilation, so the built-in decoder, which the tests cover, skips the check.
    if not decoder.config.has_custom_blocks and type(decoder).__module__ == "transformer_jax.model.layers":
        return "keys"
    plain = _unbound(decoder, dtype=jnp.float32, activation_dtype=jnp.float32, attention_backend="plain")
    # The caller is usually being traced. JAX and Flax keep that state per thread, so a new thread gets concrete values.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(_fastest_correct_strategy, plain, memory_width, registry.replacements()).result()


@functools.lru_cache(maxsize=16)
def _fastest_correct_strategy(decoder: Any, memory_width: int | None, _replacements: int) -> Strategy:
    if (problem := _problem_with("keys", decoder, memory_width)) is None:
        return "keys"
    if _problem_with("inputs", decoder, memory_width) is None:
        log.info("Decoding projects all keys and values again at each step, because with a KV cache %s", problem)
        return "inputs"
    log.info("Decoding reruns the whole decoder at each step, which is slow, because with a KV cache %s", problem)
    return "recompute"


def _problem_with(strategy: Strategy, decoder: Any, memory_width: int | None) -> str | None:
    """Tries the strategy with random weights and inputs, and says what goes wrong.

    A few cached steps must equal the full forward pass. That cannot show a block that mixes distant positions, such as
    a dilated convolution. But such a block would also mix distant beams, so one step with many beams is tried too.
    """
    random, length = np.random.default_rng(0), min(6, decoder.config.max_len)
    x = random.standard_normal((2, length, 2, decoder.config.d_model), np.float32)  # There are two beams.
    memory = None if memory_width is None else random.standard_normal((2, 5, memory_width), np.float32)
    memory_mask = None if memory is None else np.arange(5) < np.reshape([5, 3], (2, 1, 1, 1))
    beams = random.standard_normal((1, min(_CHECKED_DISTANCE, decoder.config.max_len), x.shape[-1]), np.float32)
    beams[:, -1] = beams[:, 0]

    @functools.cache  # Layers share arrays, so a deep model costs no more memory than one layer.
    def draw(is_norm_scale: bool, shape: tuple[int, ...]) -> Array:
        # Small residual branches keep tokens distinct in a deep stack. No weight is zero, so every branch counts.
        size = 0.5 * shape[-2] ** -0.5 if len(shape) > 1 else 0.1 if np.prod(shape) > 1 else 1
        return jnp.asarray(is_norm_scale + size * random.standard_normal(shape), jnp.float32)

    def relative_error(variables: dict) -> Array:
        def take_step(cache: DecodingCache, newest: Array) -> tuple[DecodingCache, Array]:
            return decoder.apply(variables, newest, cache, method=step)[::-1]

        cache = decoder.apply(variables, 2, length, 2, memory, memory_mask, None, strategy, method=start)
        stepwise = jax.lax.scan(take_step, cache, jnp.swapaxes(x, 0, 1))[1].swapaxes(0, 1)
        expected = decoder.apply(variables, x[:, :, 1], memory, None, memory_mask)
        cache = decoder.apply(
            variables, 1, 1, beams.shape[1], memory if memory is None else memory[:1], strategy=strategy, method=start
        )
        [outputs] = take_step(cache, jnp.asarray(beams))[1]
        errors = abs(stepwise[:, :, 1] - expected).max(), abs(outputs[0] - outputs[-1]).max()
        return jnp.maximum(*errors) / abs(expected).max()

    try:
        shapes = jax.eval_shape(lambda: decoder.init(jax.random.key(0), x[:, :, 0], memory))["params"]
        variables = {"params": jax.tree.map_with_path(lambda path, w: draw(path[-1].key == "scale", w.shape), shapes)}
        with jax.default_matmul_precision("highest"):
            traced = jax.jit(relative_error).trace(variables)
            difference = float(traced.lower().compile()(variables))
    except NotCacheable as reason:
        return str(reason)
    except Exception as error:  # A user's block can raise anything. A real bug also raises in the full pass.
        return f"a block raises {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    tolerance = 3e-2 if "f16[" in str(traced.jaxpr) else 1e-3  # A block may compute in 16 bits by itself.
    return (
        None if difference <= tolerance else "the outputs differ from the full pass's, as when a block mixes positions"
    )
