"""From a batcher's plan to arrays on the devices, ahead of the step that needs them."""

import collections
import concurrent.futures
import dataclasses
import math
from collections.abc import Generator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.batching.batches import Batch, Batcher, Plan, Position, top_up
from transformer_jax.data.batching.packing import BatchShape
from transformer_jax.runtime import sharding

_PREFETCH = 16


class Delivery(NamedTuple):
    batch: Batch
    after: Position
    source_tokens: int
    target_tokens: int


@dataclasses.dataclass(frozen=True)
class Feed:
    """Lays each batch out as `[micro_batches, rows, length]`, with empty rows where the devices need them."""

    batcher: Batcher
    mesh: Mesh
    micro_batch_tokens: int | None = None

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

    def abstract_batch(self, shape: BatchShape) -> Batch:
        (_, source, target), rows = shape, (self.micro_batches(shape), self.rows_in_a_micro_batch(shape))
        sizes = [(*rows, length) for length in (source, target, target, source, target)]
        placement = sharding.batch_sharding(self.mesh, row_axis=1)
        return Batch(*(jax.ShapeDtypeStruct(size, np.int32, sharding=placement) for size in sizes))  # type: ignore[arg-type]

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

        arrays = [
            jax.make_array_from_callback(like.shape, like.sharding, lambda index, field=field: shard(field, index))  # type: ignore[attr-defined, misc]
            for field, like in enumerate(self.abstract_batch(plan.shape))
        ]
        return Batch(*arrays)  # type: ignore[arg-type]

    def stream(self, start: Position) -> Generator[Delivery, None, None]:
        """Batches for ever, made in another thread."""
        plans = self.batcher.plan(start)

        def deliver() -> Delivery:
            plan = next(plans)
            return Delivery(self.place(plan), plan.after, *self.batcher.count_tokens(plan.pairs))

        worker = concurrent.futures.ThreadPoolExecutor(1)
        try:
            coming = collections.deque(worker.submit(deliver) for _ in range(_PREFETCH))
            while True:
                coming.append(worker.submit(deliver))
                yield coming.popleft().result()
        finally:
            worker.shutdown(cancel_futures=True)
