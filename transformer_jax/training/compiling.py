"""Compiling a run's step for each shape of its batches, in micro-batches that fit the devices."""

import dataclasses
import math
from typing import Any

import jax

from transformer_jax.data.batching.batches import Batch
from transformer_jax.model.transformer import Transformer
from transformer_jax.progress import log
from transformer_jax.runtime import hosts, memory, sharding
from transformer_jax.runtime.allocator import ask_for_huge_pages
from transformer_jax.runtime.compiling import compiler_options
from transformer_jax.tasks.feeds import Feed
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
    step: Any, model: Transformer, like: TrainState, feed: Feed, share: float | None = None
) -> tuple[CompiledStep, Feed]:
    """`step` of `make_train_step`, ready for states such as `like`, and the feed whose batches it takes.

    With a `share`, micro-batches shrink until they take at most that much of the memory which the state,
    a gradient and the sum of the gradients leave.
    """
    fixed, available = memory.bytes_on_a_device((like, like.params, like.params)), memory.bytes_available()
    room = share * (available - fixed) if share and available else math.inf
    programs: dict[tuple[int, ...], Any] = {}
    for shape in feed.batcher.shapes:
        batch, rows = feed.abstract_batch(shape), feed.rows_in_a_micro_batch(shape) // sharding.batch_devices(feed.mesh)
        may_shrink = share is not None and rows > 1
        try:
            program = programs[batch.tgt.shape] = step.lower(like, batch).compile(compiler_options(model))
            part_that_fits = room / max(1, memory.bytes_needed(program) - fixed)
        except jax.errors.JaxRuntimeError as error:  # A compiler may refuse what cannot fit.
            if not (may_shrink and memory.is_exhaustion(error)):
                raise
            part_that_fits = 0.5
        # Not all of a step shrinks with its rows, so aim a little lower. All hosts must take the same size.
        fitting = -hosts.largest(-(rows if part_that_fits >= 1 else max(1, math.floor(0.9 * part_that_fits * rows))))
        if may_shrink and fitting < rows:
            tokens = fitting * shape.target_length
            log.info("%d slots at once do not fit a device; trying up to %d", rows * shape.target_length, tokens)
            return compile_step(step, model, like, dataclasses.replace(feed, micro_batch_tokens=tokens), share)
        memory.check_memory(memory.bytes_needed(program))

    compiled = CompiledStep(programs)
    if jax.default_backend() == "cpu":
        # Other arrays come to lie between one step's buffers and the next's, so the heap outgrows one step.
        ask_for_huge_pages(3 * compiled.bytes_needed)
    return compiled, feed
