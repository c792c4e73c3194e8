"""The step as the trainer runs it: compiled ahead of time for each batch shape."""

import warnings
from typing import Any

import jax

from transformer_jax.model.base import Model
from transformer_jax.progress import log
from transformer_jax.runtime import memory
from transformer_jax.runtime.compiling import compiler_options
from transformer_jax.training.loss import Metrics
from transformer_jax.training.state import TrainState
from transformer_jax.training.step import TrainStep

_MANY_SHAPES = 16
_LARGE_CONSTANTS = 2**20  # Bytes.


class CompiledStep:
    """A step that is compiled ahead of time for each batch shape, so that its memory is known before it runs.

    Attributes:
        like: The shapes and shardings of the state.
    """

    def __init__(self, step: TrainStep, model: Model, like: TrainState, teacher: Any = None) -> None:
        self.like, self.teacher, self._step = like, teacher, step
        self._jitted, self._options = jax.jit(step, donate_argnums=0), compiler_options(model)
        self._programs: dict[tuple, jax.stages.Compiled] = {}

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state.params, batch))):
            return self._step(state, batch, self.teacher)  # It becomes part of the caller's program.
        if (key := batch_signature(batch)) not in self._programs:
            self.add(batch, self.compile(batch))
        return self._programs[key](state, batch, self.teacher)

    def has_program_for(self, batch: Any) -> bool:
        return batch_signature(batch) in self._programs

    def compile(self, batch: Any) -> jax.stages.Compiled:
        traced = self._jitted.trace(self.like, batch, self.teacher)
        if (size := sum(c.nbytes for c in traced.jaxpr.consts if isinstance(c, jax.Array))) > _LARGE_CONSTANTS:
            warnings.warn(
                f"the step holds {size / 1e6:,.0f} MB of arrays as constants, which are copied to every device and "
                "slow compiling down; return them from Task.teacher, and give the loss a parameter named teacher",
                stacklevel=1,
            )
        return traced.lower().compile(self._options)

    def add(self, batch: Any, program: jax.stages.Compiled) -> None:
        memory.check_memory(memory.bytes_needed(program))
        self._programs[batch_signature(batch)] = program
        if len(self._programs) == _MANY_SHAPES:
            log.warning("the batches have had %d shapes, and each is compiled; pad them to a few", _MANY_SHAPES)

    @property
    def bytes_needed(self) -> int:
        return max(map(memory.bytes_needed, self._programs.values()), default=0)


def batch_signature(batch: Any) -> tuple:
    """Batches with equal signatures share a compiled program."""
    arrays, structure = jax.tree.flatten(batch)
    return structure, *((jax.typeof(array), getattr(array, "sharding", None)) for array in arrays)
