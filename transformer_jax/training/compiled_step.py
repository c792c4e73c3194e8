"""The step as the trainer runs it: compiled ahead of time for each batch shape, and on a CPU in several threads."""

import concurrent.futures
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding

from transformer_jax.model.base import Model
from transformer_jax.progress import log
from transformer_jax.runtime import memory
from transformer_jax.runtime.compiling import compile_copies, compiler_options
from transformer_jax.runtime.mesh import explicit_mesh_of
from transformer_jax.training.loss import Metrics, num_micro_batches, parallel_micro_batches
from transformer_jax.training.state import TrainState
from transformer_jax.training.step import Gradient, TrainStep, zero_if_empty

_MANY_SHAPES = 16
_LARGE_CONSTANTS = 2**20  # Bytes.


class StepProgram(NamedTuple):
    """`run(state, batch, teacher)` for one batch shape, and its peak memory on each device."""

    run: Callable[[TrainState, Any, Any], tuple[TrainState, Metrics]]
    bytes_needed: int


class CompiledStep:
    """A step that is compiled ahead of time for each batch shape, so that its memory is known before it runs.

    Attributes:
        like: The shapes and shardings of the state.
    """

    def __init__(self, step: TrainStep, model: Model, like: TrainState, teacher: Any = None) -> None:
        self.like, self.teacher, self._step, self._model = like, teacher, step, model
        self._programs: dict[tuple, StepProgram] = {}
        self._updates: dict[Any, jax.stages.Compiled] = {}  # Batches of all shapes share these.
        self._threads = concurrent.futures.ThreadPoolExecutor(os.cpu_count(), "micro-batch")  # They start on demand.

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state.params, batch))):
            return self._step(state, batch, self.teacher)  # It becomes part of the caller's program.
        if (key := batch_signature(batch)) not in self._programs:
            self.add(batch, self.compile(batch))
        return self._programs[key].run(state, batch, self.teacher)

    def has_program_for(self, batch: Any) -> bool:
        return batch_signature(batch) in self._programs

    def compile(self, batch: Any) -> StepProgram:
        mesh = cast(NamedSharding, self.like.step.sharding).mesh
        is_one_cpu = jax.default_backend() == "cpu" and mesh.size == 1 and not explicit_mesh_of(self.like, mesh)
        # A loss scale retries all micro-batches together, in a loop on the device.
        if is_one_cpu and parallel_micro_batches(batch) > 1 and self.like.loss_scale is None:
            return self._compile_for_threads(batch)
        lowered = self._lower(jax.jit(self._step, donate_argnums=0), batch, self.teacher)
        program = lowered.compile(compiler_options(self._model))
        return StepProgram(program, memory.bytes_needed(program))

    def add(self, batch: Any, program: StepProgram) -> None:
        memory.check_memory(program.bytes_needed)
        self._programs[batch_signature(batch)] = program
        if len(self._programs) == _MANY_SHAPES:
            log.warning("the batches have had %d shapes, and each is compiled; pad them to a few", _MANY_SHAPES)

    @property
    def bytes_needed(self) -> int:
        return max((program.bytes_needed for program in self._programs.values()), default=0)

    def _lower(self, function: Any, *arguments: Any) -> jax.stages.Lowered:
        traced = function.trace(self.like, *arguments)
        if (size := sum(c.nbytes for c in traced.jaxpr.consts if isinstance(c, jax.Array))) > _LARGE_CONSTANTS:
            warnings.warn(
                f"the step holds {size / 1e6:,.0f} MB of arrays as constants, which are copied to every device and "
                "slow compiling down; return them from Task.teacher, and give the loss a parameter named teacher",
                stacklevel=1,
            )
        return traced.lower()

    def _compile_for_threads(self, batch: Any) -> StepProgram:
        """A small matmul gains little from more cores, so each thread takes a micro-batch.

        The gradients are summed in the order of the micro-batches, so the result does not depend on the threads.
        """
        total, parallel = num_micro_batches(batch), parallel_micro_batches(batch)
        # With all its arguments, its memory includes the whole state.
        lowered = self._lower(jax.jit(self._step.gradient, keep_unused=True), batch, self.teacher, np.int32(0))
        options = compiler_options(self._model, in_threads=True)
        copies = compile_copies(lowered, options, min(parallel, os.cpu_count() or 1))
        gradient = copies[0]
        held = [gradient.out_info] * (parallel + (total > parallel))
        if (key := jax.tree.structure(held)) not in self._updates:
            self._updates[key] = self._lower(jax.jit(self._update, donate_argnums=0), held).compile(options)
        update = self._updates[key]

        def run(state: TrainState, batch: Any, teacher: Any) -> tuple[TrainState, Metrics]:
            def compute(index: int) -> Gradient:
                return jax.block_until_ready(copies[index % len(copies)](state, batch, teacher, np.int32(index)))

            parts: list[Gradient] = []
            for first in range(0, total, parallel):
                parts = [_sum(*parts)] if parts else []
                parts += self._threads.map(compute, range(first, first + parallel))
            return update(state, parts)

        summed = memory.bytes_per_device(gradient.out_info) * (total > parallel)
        needed = memory.bytes_needed(gradient, at_once=parallel) + summed
        return StepProgram(run, max(needed, memory.bytes_needed(update)))

    def _update(self, state: TrainState, parts: list[Gradient]) -> tuple[TrainState, Metrics]:
        return self._step.update(state, *_sum(*parts))


@functools.partial(jax.jit, donate_argnums=0, inline=True)
def _sum(first: Gradient, *others: Gradient) -> Gradient:
    return functools.reduce(optax.tree.add, map(zero_if_empty, (first, *others)))


def batch_signature(batch: Any) -> tuple:
    """Batches with equal signatures share a compiled program."""
    arrays, structure = jax.tree.flatten(batch)
    return structure, *((jax.typeof(array), getattr(array, "sharding", None)) for array in arrays)
