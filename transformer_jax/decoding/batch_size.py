"""How many sentences a device decodes at once: enough for full matmul throughput, and no more than its memory holds."""

import jax
import jax.numpy as jnp

from transformer_jax.decoding.buckets import FULL_LENGTH, Buckets
from transformer_jax.decoding.program import Program
from transformer_jax.decoding.weights import DecodingWeights
from transformer_jax.runtime import hosts, memory

# How many hypotheses a step should have so that its matmuls run near the device's full rate.
_ACCELERATOR_ROWS = 2048
_CPU_ROWS, _MOST_CPU_SENTENCES = 128, 64
# A wide model's matmuls are near that rate sooner.
_CPU_ROWS_IF_WIDE, _MOST_CPU_SENTENCES_IF_WIDE = 64, 32
_SHARE_OF_FREE_MEMORY = 0.9  # The allocator leaves gaps.


def efficient_slots(program: Program) -> int:
    """0 if one sentence's hypotheses are already more than enough."""
    width = program.options.width
    if jax.default_backend() != "cpu":
        return _ACCELERATOR_ROWS // width
    if program.is_wide:
        return min(_CPU_ROWS_IF_WIDE // width, _MOST_CPU_SENTENCES_IF_WIDE)
    return min(_CPU_ROWS // width, _MOST_CPU_SENTENCES)


def fitting_slots(program: Program, slots: int, free_bytes: float | None) -> int:
    """`slots`, halved until they fit. Only halves are taken, so that a little more or less memory compiles nothing."""
    while slots > 1 and free_bytes is not None and peak_bytes(program, slots) > _SHARE_OF_FREE_MEMORY * free_bytes:
        slots //= 2
    return slots


def peak_bytes(program: Program, slots: int) -> int:
    """What a search takes on a device beside the weights, at any length. `benchmarks/decoding_memory.py` checks it."""
    beams, total = program.options.width, 0
    cached_tokens = slots * FULL_LENGTH * (beams + program.has_encoder)
    source_tokens = Buckets(slots, beams).source_tokens
    for model in program.models:
        config, itemsize = model.config, jnp.dtype(model.dtype).itemsize
        of_a_token = 2 * config.num_decoder_layers * (config.num_kv_heads or config.num_heads) * config.head_width
        # A cache that grows is copied into a new one. New sources are encoded beside the old, and then rearranged.
        total += (2 * cached_tokens + 3 * source_tokens) * of_a_token * itemsize
        total += 4 * slots * beams * config.tgt_vocab_size * 4  # The float32 logits, in a few forms.
    return total


def least_free_bytes(weights: DecodingWeights) -> float | None:
    """On the fullest device that decodes. None where that is not known, as on a CPU."""
    devices = weights.mesh.local_devices if weights.mesh else weights.devices
    found = [memory.free_bytes(device) for device in devices]
    if None in found:
        return None
    least = min((free or 0) - weights.bytes_to_copy(index) for index, free in enumerate(found))
    return hosts.smallest(int(least // 2**20)) * 2**20 if weights.mesh and weights.mesh.is_multi_process else least
