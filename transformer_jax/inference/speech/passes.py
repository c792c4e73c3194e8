"""The passes over a window beside the search: the encoder, the first token, and the attention for timestamps."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from transformer_jax.decoding.engine import count_workers
from transformer_jax.decoding.steps import Program
from transformer_jax.decoding.weights import DecodingWeights
from transformer_jax.inference.speech.word_times import token_frame_scores
from transformer_jax.model.variants.whisper import Whisper
from transformer_jax.runtime import sharding

_ACCELERATOR_ROWS = 8  # On a CPU, one window already fills the matmuls.


def for_each_row(weights: DecodingWeights, function: Callable, rows: Sequence[tuple]) -> list[np.ndarray]:
    """Applies one of the passes below to tuples of arrays, in batches of one shape, on all devices at once."""
    size = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_ROWS
    size *= sharding.num_batch_shards(weights.mesh) if weights.mesh else 1
    batches, workers = [rows[start : start + size] for start in range(0, len(rows), size)], count_workers(weights)
    precision = jax.default_matmul_precision.value  # Other threads do not see it.

    def run(worker: int) -> list[list]:
        outputs = []
        for batch in batches[worker::workers]:
            arrays = map(np.stack, zip(*batch, *[batch[0]] * (size - len(batch)), strict=True))
            with jax.default_matmul_precision(precision):
                results = weights.full_pass(function, *arrays, device=worker % len(weights.devices))
            outputs.append(list(results[: len(batch)]))
        return outputs

    with concurrent.futures.ThreadPoolExecutor(workers, "speech") as threads:
        by_worker = list(threads.map(run, range(workers)))
    return [row for index in range(len(batches)) for row in by_worker[index % workers][index // workers]]


@functools.partial(jax.jit, static_argnums=0)
def encode(program: Program, variables: tuple, samples: Array) -> Array:
    # Search steps use plain attention, but the encoder's 1,500 positions gain from a fused kernel.
    backend = "blocks" if jax.default_backend() == "cpu" else "auto"
    fused = dataclasses.replace(program, models=(program.models[0].clone(attention_backend=backend),))
    return _apply(fused, variables, lambda model, samples: model.encode(model.features(samples)), samples)


@functools.partial(jax.jit, static_argnums=0)
def first_token(program: Program, variables: tuple, memory: Array, start: Array) -> Array:
    """The probabilities of the token after `start`, which is a language or says that there is no speech."""
    return _apply(program, variables, lambda model, x: jax.nn.softmax(model.decode(start[:, None], x)[:, 0]), memory)


@functools.partial(jax.jit, static_argnums=0)
def align(program: Program, variables: tuple, memory: Array, ids: Array, is_timed: Array) -> Array:
    """`token_frame_scores` for the token that follows each of `ids`."""

    def run(model: Whisper, memory: Array) -> Array:
        unbound, weights = model.unbind()
        _, sown = unbound.apply(weights, ids, memory, method="hidden_states", mutable="attention")
        layers = sown["attention"]["decoder"]
        heads = [layers[f"layers_{layer}"]["cross_attention"]["weights"][0][:, h] for layer, h in model.timing_heads]
        return token_frame_scores([head.astype(jnp.float32) for head in heads], is_timed)

    return _apply(program, variables, run, memory)


def _apply(program: Program, variables: tuple, method: Callable, batch: Array) -> Any:
    gathered = sharding.all_gather_weights(variables, program.mesh)
    [outputs] = program.apply(gathered, method, [sharding.shard_batch(batch, program.mesh)])
    return sharding.replicate(outputs, program.mesh)
