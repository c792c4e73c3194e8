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

from transformer_jax import sharding
from transformer_jax.data.batches import Batch, Batcher, Position, top_up

_PREFETCH = 16


class Delivery(NamedTuple):
    batch: Batch
    after: Position
    source_tokens: int
    target_tokens: int


@dataclasses.dataclass(frozen=True)
class Feed:
    """Lays each batch out as `[passes, rows, length]`, with empty rows where the devices need them."""

    batcher: Batcher
    mesh: Mesh
    micro_batch_tokens: int | None = None

    @property
    def passes(self) -> int:
        rows, _, length = self.batcher.shape
        if self.micro_batch_tokens is None:
            return 1
        return math.ceil(rows / (max(1, self.micro_batch_tokens // length) * sharding.batch_devices(self.mesh)))

    @property
    def rows_in_a_pass(self) -> int:
        devices = sharding.batch_devices(self.mesh)
        return math.ceil(self.batcher.shape.rows / self.passes / devices) * devices

    def abstract_batch(self) -> Batch:
        _, source, target = self.batcher.shape
        shapes = [(self.passes, self.rows_in_a_pass, length) for length in (source, target, target, source, target)]
        placement = sharding.batch_sharding(self.mesh, row_axis=1)
        return Batch(*(jax.ShapeDtypeStruct(shape, np.int32, sharding=placement) for shape in shapes))  # type: ignore[arg-type]

    def place(self, pairs: np.ndarray) -> Batch:
        """Builds the rows of this host's devices, and no others."""
        passes = np.stack([top_up(part, self.rows_in_a_pass) for part in np.array_split(pairs, self.passes)])
        built: dict[int | None, Batch] = {}

        def shard(field: int, index: tuple) -> np.ndarray:
            rows = index[1]
            if rows.start not in built:
                built[rows.start] = self.batcher.build(passes[:, rows])
            return built[rows.start][field]

        arrays = [
            jax.make_array_from_callback(like.shape, like.sharding, lambda index, field=field: shard(field, index))  # type: ignore[attr-defined, misc]
            for field, like in enumerate(self.abstract_batch())
        ]
        return Batch(*arrays)  # type: ignore[arg-type]

    def stream(self, start: Position) -> Generator[Delivery, None, None]:
        """Batches for ever, made in another thread."""
        plan = self.batcher.plan(start)

        def deliver() -> Delivery:
            pairs, after = next(plan)
            return Delivery(self.place(pairs), after, *self.batcher.count_tokens(pairs))

        worker = concurrent.futures.ThreadPoolExecutor(1)
        try:
            coming = collections.deque(worker.submit(deliver) for _ in range(_PREFETCH))
            while True:
                coming.append(worker.submit(deliver))
                yield coming.popleft().result()
        finally:
            worker.shutdown(cancel_futures=True)
