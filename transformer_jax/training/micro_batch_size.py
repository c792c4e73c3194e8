"""Finding the largest micro-batches that fit in memory, by compiling the step for them."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from transformer_jax.progress import log
from transformer_jax.runtime import hosts, memory, sharding
from transformer_jax.training.compiled_step import CompiledStep, StepProgram
from transformer_jax.training.loader import DataLoader, can_split, place_batch
from transformer_jax.training.loss import has_tokens, micro_batch_shape, parallel_micro_batches


def compile_to_fit(
    step: CompiledStep, loader: DataLoader, sources: Sequence[Any], memory_fraction: float, *, may_shrink: bool
) -> list[tuple[Any, StepProgram]]:
    """Each batch on the devices, with its program. It lowers `loader.micro_batch_size` until all of them fit.

    `memory_fraction` is how much of the memory that the state leaves free may go to activations.
    """
    compiled: list[tuple[Any, StepProgram]] = []
    while len(compiled) < len(sources):
        result = _compile_or_shrink(step, loader, sources[len(compiled)], memory_fraction, may_shrink)
        compiled = [*compiled, result] if result else []
    return compiled


def _compile_or_shrink(
    step: CompiledStep, loader: DataLoader, source: Any, memory_fraction: float, may_shrink: bool
) -> tuple[Any, StepProgram] | None:
    """A batch on the devices with its program; or None, after lowering the loader's micro-batch size."""
    batch, like = place_batch(source, loader.mesh, loader.micro_batch_size, loader.parallel), step.like
    total_rows, length = micro_batch_shape(batch)
    rows = parallel_micro_batches(batch) * math.ceil(total_rows / sharding.num_batch_shards(loader.mesh))
    may_shrink = may_shrink and rows > 1 and can_split(source)
    # The state, the teacher, a gradient and the sum of the gradients do not shrink with the batch.
    fixed = memory.bytes_per_device((like, step.teacher, like.params, like.params))
    available = memory.bytes_available()
    room = memory_fraction * (available - fixed) if available else math.inf
    try:
        program = step.compile(batch)
        fraction_that_fits = room / max(1, program.bytes_needed - fixed)
    except jax.errors.JaxRuntimeError as error:  # A compiler may refuse what cannot fit.
        if not (may_shrink and memory.is_out_of_memory(error)):
            raise
        fraction_that_fits = 0.5
    # Memory is not proportional to the rows, so aim a little lower. All hosts must take the same size.
    fitting = hosts.global_min(rows if fraction_that_fits >= 1 else max(1, int(0.9 * fraction_that_fits * rows)))
    if not (may_shrink and fitting < rows):
        return batch, program
    loader.micro_batch_size = fitting * length
    unit = "positions" if has_tokens(batch) else "rows"
    log.info("%d %s at once do not fit a device; trying up to %d", rows * length, unit, fitting * length)
    return None
