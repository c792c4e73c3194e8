"""Compiling a run's step for each shape of its batches."""

import dataclasses
import platform
from typing import Any

import jax
import jax.numpy as jnp

from transformer_jax.data.batches import Batch
from transformer_jax.model.transformer import Transformer
from transformer_jax.runtime.allocator import ask_for_huge_pages
from transformer_jax.runtime.memory import bytes_needed, check_memory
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
        return max(map(bytes_needed, self.programs.values()))


def compile_step(step: Any, model: Transformer, like: TrainState, feed: Feed) -> CompiledStep:
    """`step` of `make_train_step`, ready for every batch of `feed` and for states such as `like`."""
    programs = {}
    for batch in map(feed.abstract_batch, feed.batcher.shapes):
        program = programs[batch.tgt.shape] = step.lower(like, batch).compile(compiler_options(model))
        check_memory(bytes_needed(program))
    compiled = CompiledStep(programs)
    if jax.default_backend() == "cpu":
        # Other arrays come to lie between one step's buffers and the next's, so the heap outgrows one step.
        ask_for_huge_pages(3 * compiled.bytes_needed)
    return compiled


def compiler_options(model: Transformer) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if jax.default_backend() != "cpu":
        return options
    if model.remat:
        # The default order recomputes every layer early, so rematerialisation would save nothing.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if model.dtype == jnp.float32 and platform.machine() == "x86_64":
        # Leaves products to Eigen, whose small ones are faster and run beside other work.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    return {name: value for name, value in options.items() if _is_accepted(name, value)}


def _is_accepted(name: str, value: str) -> bool:
    """XLA's options come and go between versions."""
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
