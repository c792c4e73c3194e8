"""Compiling a run's step for each shape of its batches, in micro-batches that fit the devices."""

import dataclasses
import math
from typing import Any

import jax

from transformer_jax.data.batches import Batch
from transformer_jax.model.transformer import Transformer
from transformer_jax.progress import log
from transformer_jax.runtime import memory, sharding
from transformer_jax.runtime.allocator import ask_for_huge_pages
from transformer_jax.runtime.compiling import compiler_options
from transformer_jax.training.feed import Feed
from transformer_jax.training.step import TrainState


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    """A program for each shape of the batches."""

    programs: dict[tuple[int, ...], Any]

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, jax.Array]]:
        return self.programs[batch.tgt.shape](state, batch)

    @property
    def bytes_needed(self) -> int:
        return max(map(memory.bytes_needed, self.programs.values()))


def compile_step(
    step: Any, model: Transformer, like: TrainState, feed: Feed, budget: float | None = None
) -> tuple[CompiledStep, Feed]:
    """`step` of `make_train_step`, ready for states such as `like`, and the feed whose batches it takes.

    With a `budget` of bytes on each device, the feed's micro-batches shrink until the step fits it.
    """
    programs: dict[tuple[int, ...], Any] = {}
    waiting = list(feed.batcher.shapes)
    while waiting:
        shape = waiting.pop(0)
        batch, rows = feed.abstract_batch(shape), feed.rows_in_a_micro_batch(shape) // sharding.batch_devices(feed.mesh)
        may_shrink = budget is not None and rows > 1
        try:
            program = step.lower(like, batch).compile(compiler_options(model))
        except jax.errors.JaxRuntimeError as error:  # A TPU's compiler refuses what cannot fit.
            if not (may_shrink and memory.is_exhaustion(error)):
                raise
            share = 0.5
        else:
            needed, held = memory.bytes_needed(program), memory.bytes_of_arguments(program)
            if not (budget and may_shrink and needed > budget):
                memory.check_memory(needed)
                programs[batch.tgt.shape] = program
                continue
            # All but the state grows with the rows. Some of it does not, so aim a little lower.
            share = 0.9 * (budget - held) / max(1, needed - held)
        tokens = max(1, math.floor(rows * share)) * shape.target_length
        log.info("%d slots at once do not fit a device; trying up to %d", rows * shape.target_length, tokens)
        feed, programs, waiting = dataclasses.replace(feed, micro_batch_tokens=tokens), {}, list(feed.batcher.shapes)

    compiled = CompiledStep(programs)
    if jax.default_backend() == "cpu":
        # Other arrays come to lie between one step's buffers and the next's, so the heap outgrows one step.
        ask_for_huge_pages(3 * compiled.bytes_needed)
    return compiled, feed
