"""From a batcher's plan to arrays on the devices, ahead of the step that needs them."""

import collections
import concurrent.futures
import dataclasses
import functools
import itertools
import math
from collections.abc import Generator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.batching.batches import Batch, Batcher, Plan, Position, top_up
from transformer_jax.data.batching.encoded import Trainable
from transformer_jax.data.batching.packing import BatchShape
from transformer_jax.model.config import TransformerConfig
from transformer_jax.progress import log
from transformer_jax.runtime import hosts, memory, sharding
from transformer_jax.runtime.allocator import ask_for_huge_pages
from transformer_jax.runtime.compiling import CompiledStep
from transformer_jax.tasks.feed import Loaded
from transformer_jax.tasks.flops import training_flops

_PREFETCH = 16


@dataclasses.dataclass(frozen=True)
class PackedFeed:
    """Lays each batch out as `[micro_batches, rows, length]`, with empty rows where the devices need them.

    `config` serves to count the arithmetic, and `corpora` to report on them.
    """

    batcher: Batcher
    mesh: Mesh
    micro_batch_tokens: int | None = None
    config: TransformerConfig | None = None
    corpora: Sequence[Trainable] = ()

    @property
    def lengths(self) -> list[tuple[int, int]]:
        return [shape[1:] for shape in self.batcher.shapes]

    def micro_batches(self, shape: BatchShape) -> int:
        rows, _, length = shape
        if self.micro_batch_tokens is None:
            return 1
        return math.ceil(rows / (max(1, self.micro_batch_tokens // length) * sharding.batch_devices(self.mesh)))

    def rows_in_a_micro_batch(self, shape: BatchShape) -> int:
        devices = sharding.batch_devices(self.mesh)
        return math.ceil(shape.rows / self.micro_batches(shape) / devices) * devices

    @property
    def slots_in_a_micro_batch(self) -> int:
        full = self.batcher.shapes[0]
        return self.rows_in_a_micro_batch(full) * full.target_length

    def summary(self) -> dict[str, str]:
        lines: dict[str, str] = {}
        for shape in reversed(self.batcher.shapes):
            name = f"Batches {len(lines) + 1}" if len(self.batcher.shapes) > 1 else "Batches"
            sides = "" if self.batcher.decoder_only else f"{shape.source_length} source and "
            slots = f"{sides}{shape.target_length} target slots"
            lines[name] = f"{shape.rows} rows of {slots}, in {self.micro_batches(shape)} micro-batch(es)"
        return lines

    def compiled_for(self, step: CompiledStep, share: float | None) -> "PackedFeed":
        """The free memory is what the state, a gradient and the sum of the gradients leave."""
        like, available = step.like, memory.bytes_available()
        fixed = memory.bytes_on_a_device((like, like.params, like.params))
        room = share * (available - fixed) if share and available else math.inf
        programs = []
        for shape in self.batcher.shapes:
            batch, rows = (
                self.abstract_batch(shape),
                self.rows_in_a_micro_batch(shape) // sharding.batch_devices(self.mesh),
            )
            may_shrink = share is not None and rows > 1
            try:
                programs.append((batch, step.compile(batch)))
                part_that_fits = room / max(1, memory.bytes_needed(programs[-1][1]) - fixed)
            except jax.errors.JaxRuntimeError as error:  # A compiler may refuse what cannot fit.
                if not (may_shrink and memory.is_exhaustion(error)):
                    raise
                part_that_fits = 0.5
            # Not all of a step shrinks with its rows, so aim a little lower. All hosts must take the same size.
            fitting = hosts.smallest(rows if part_that_fits >= 1 else max(1, math.floor(0.9 * part_that_fits * rows)))
            if may_shrink and fitting < rows:
                tokens = fitting * shape.target_length
                log.info("%d slots at once do not fit a device; trying up to %d", rows * shape.target_length, tokens)
                return dataclasses.replace(self, micro_batch_tokens=tokens).compiled_for(step, share)
        for batch, program in programs:
            step.keep(batch, program)
        if jax.default_backend() == "cpu":
            # Other arrays come to lie between one step's buffers and the next's, so the heap outgrows one step.
            ask_for_huge_pages(3 * step.bytes_needed)
        return self

    def abstract_batch(self, shape: BatchShape) -> Batch:
        rows, placement = (
            (self.micro_batches(shape), self.rows_in_a_micro_batch(shape)),
            sharding.batch_sharding(self.mesh, 1),
        )
        source, target = (jax.ShapeDtypeStruct((*rows, length), np.int32, sharding=placement) for length in shape[1:])
        src = None if self.batcher.decoder_only else source
        return Batch(src, target, target, src, target)  # type: ignore[arg-type]

    def place(self, plan: Plan) -> Batch:
        """Builds the rows of this host's devices, and no others."""
        parts = np.array_split(plan.pairs, self.micro_batches(plan.shape))
        micro_batches = np.stack([top_up(part, self.rows_in_a_micro_batch(plan.shape)) for part in parts])
        built: dict[int | None, Batch] = {}

        def shard(field: int, index: tuple) -> np.ndarray:
            rows = index[1]
            if rows.start not in built:
                built[rows.start] = self.batcher.build(micro_batches[:, rows], plan.shape)
            return built[rows.start][field]

        def array(field: int, like: Any) -> Any:
            return (
                None
                if like is None
                else jax.make_array_from_callback(like.shape, like.sharding, functools.partial(shard, field))
            )

        return Batch(*itertools.starmap(array, enumerate(self.abstract_batch(plan.shape))))

    def one_epoch(self) -> list[Batch]:
        batches = []
        for plan in self.batcher.plan():
            batches.append(self.place(plan))
            if plan.after.epoch:
                break
        return batches

    def to_save(self, position: Position) -> list[int]:
        return list(position)

    def stream(self, saved_position: Sequence[int] | None) -> Generator[Loaded, None, None]:
        """Batches for ever, made in another thread."""
        plans = self.batcher.plan(Position(*saved_position or ()))

        def load() -> Loaded:
            plan = next(plans)
            flops = training_flops(self.config, *self.batcher.count_tokens(plan.pairs)) if self.config else None
            return Loaded(self.place(plan), plan.after, plan.after.epoch, flops)

        worker = concurrent.futures.ThreadPoolExecutor(1)
        try:
            coming = collections.deque(worker.submit(load) for _ in range(_PREFETCH))
            while True:
                coming.append(worker.submit(load))
                yield coming.popleft().result()
        finally:
            worker.shutdown(cancel_futures=True)
