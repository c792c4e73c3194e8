"""The data loader: from any iterable of batches to sharded arrays on the devices, ahead of the step."""

import base64
import collections
import concurrent.futures
import contextlib
import itertools
import json
import math
import numbers
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.batching.batches import GlobalBatch
from transformer_jax.errors import InputError
from transformer_jax.runtime import hosts, sharding
from transformer_jax.training.loss import MicroBatches, has_tokens, micro_batch_shape, row_axis, segments_of

_MIN_PREFETCH, _MAX_PREFETCH, _MAX_PREFETCH_BYTES = 2, 16, 2**27
_SECONDS_TO_WAIT_FOR_THE_ITERATOR = 10
_MAX_PADDING = 1 / 8  # More rows of zeros would cost what parallel micro-batches gain.


class LoadedBatch(NamedTuple):
    """A sharded batch, with what the trainer needs to split it again and to resume after it.

    Attributes:
        batch: The arrays on the devices.
        source: The batch as the iterator gave it.
        micro_batch_size: The size that `batch` was split for.
        source_ratio: Source tokens per target token in this host's rows, without padding.
        state: The iterator's state after this batch, if it has one.
    """

    batch: Any
    source: Any
    micro_batch_size: int | None
    source_ratio: float
    state: dict[str, str] | None
    epoch: int | None


class DataLoader:
    """Reads batches in another thread, splits them into micro-batches, and shards their rows over the mesh.

    Args:
        position: Where to continue, from `position_after`.
        micro_batch_size: As `training.micro_batch_tokens`. It may be changed at any time.
        parallel: As `training.parallel_micro_batches`.
        starts_at_position: True if `batches` already starts at the right step, so that it needs no `set_state`.
    """

    def __init__(
        self,
        batches: Iterable,
        mesh: Mesh,
        position: dict | None = None,
        micro_batch_size: int | None = None,
        *,
        parallel: int = 1,
        starts_at_position: bool = False,
    ) -> None:
        self.mesh, self.micro_batch_size, self.parallel = mesh, micro_batch_size, parallel
        self._iterator: Any = iterate(batches, "batches")
        self._has_state = hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state")
        self.example_batches = [copy_batch(batch) for batch in getattr(self._iterator, "example_batches", ())]
        if position is not None:
            self._restore(position, starts_at_position)

    @property
    def row_lengths(self) -> list[tuple[int, int]]:
        """The source and target length of each example batch. Empty if the iterator declares no shapes."""
        rows = [_sample(batch) for batch in self.example_batches]
        sides = [(segments_of(row, "src"), segments_of(row)) for row in rows if has_tokens(row)]
        return [((target if source is None else source).shape[-1], target.shape[-1]) for source, target in sides]

    def stream(self, limit: int | None = None) -> Generator[LoadedBatch, None, None]:
        """Up to `limit` batches. The iterator is never read beyond that. Closing the generator ends its thread."""
        with contextlib.closing(_prefetch(itertools.islice(self._read(), limit))) as batches:
            for loaded in _until_any_host_ends(batches, self.mesh) if jax.process_count() > 1 else batches:
                yield self.refresh(loaded)

    def refresh(self, loaded: LoadedBatch) -> LoadedBatch:
        """Splits a batch again if `micro_batch_size` has changed since it was loaded."""
        if loaded.micro_batch_size == self.micro_batch_size:
            return loaded
        return self._load(loaded.source, loaded.state, loaded.epoch)

    def position_after(self, loaded: LoadedBatch) -> dict:
        """The data position to resume from after this batch, as JSON. With several hosts, all must call it."""
        if isinstance(loaded.source, GlobalBatch):
            return {"global": loaded.state}
        return {"iterators": hosts.all_gather(loaded.state)}

    def _restore(self, position: dict, starts_at_position: bool) -> None:
        states = [position["global"]] * jax.process_count() if "global" in position else position["iterators"]
        if self._has_state and None not in states:
            if len(states) != jax.process_count():
                raise InputError(
                    f"the run has the positions of {len(states)} processes' batches, not {jax.process_count()}"
                )
            self._iterator.set_state(_decode_state(states[jax.process_index()]))
        elif not starts_at_position:
            lack = (
                "the run has no position for the batches"
                if self._has_state
                else "the batches have no get_state and set_state"
            )
            warnings.warn(f"{lack}, so it resumes with whichever batch comes next", stacklevel=1)

    def _read(self) -> Iterator[LoadedBatch]:
        # A `for` loop would call `__iter__` again, which rewinds some iterators.
        while (batch := next(self._iterator, None)) is not None:
            state = _encode_state(self._iterator.get_state()) if self._has_state else None
            epoch = getattr(self._iterator, "epoch", None)
            yield self._load(copy_batch(batch), state, epoch if isinstance(epoch, int) else None)

    def _load(self, source: Any, state: dict[str, str] | None, epoch: int | None) -> LoadedBatch:
        size = self.micro_batch_size
        local = _local_arrays(source, self.mesh, size, self.parallel)
        return LoadedBatch(_to_devices(local, self.mesh), source, size, _source_ratio(local), state, epoch)


def iterate(batches: Any, name: str) -> Iterator:
    if isinstance(batches, dict | str) or hasattr(batches, "_fields") or not isinstance(batches, Iterable):
        raise InputError(f"{name} must be an iterator or a list of batches, not a {type(batches).__name__}")
    return iter(batches)


def copy_batch(batch: Any) -> Any:
    """Copies the arrays, because `device_put` is asynchronous and the iterator may reuse its buffers."""
    if isinstance(batch, GlobalBatch):
        return batch
    return jax.tree.map_with_path(_copy_array, batch, is_leaf=_is_list_of_values)


def place_batch(batch: Any, mesh: Mesh, micro_batch_size: int | None = None, parallel: int = 1) -> Any:
    """A result of `copy_batch` on the devices: as `MicroBatches`, if a `DataLoader` with these settings splits it."""
    return _to_devices(_local_arrays(batch, mesh, micro_batch_size, parallel), mesh)


def can_split(batch: Any) -> bool:
    """Whether the batch can be split into micro-batches: all non-scalar arrays have the same leading batch axis."""
    if isinstance(batch, GlobalBatch):
        return True
    arrays = [array for array in jax.tree.leaves(batch) if array.ndim]
    is_on_this_host = all(getattr(array, "is_fully_addressable", True) for array in arrays)
    return is_on_this_host and not row_axis(batch) and len({len(array) for array in arrays}) == 1


# Splitting and sharding one batch.


def _local_arrays(batch: Any, mesh: Mesh, micro_batch_size: int | None, parallel: int) -> Any:
    """This host's rows, grouped into micro-batches."""
    if not can_split(batch):
        return batch
    local_shards = _local_shards(mesh)
    if isinstance(batch, GlobalBatch):
        take, shards = batch.take, sharding.num_batch_shards(mesh)
        indices, parallel = _group_rows(batch, batch.rows, shards, micro_batch_size, parallel)
        if len(local_shards) < shards:
            _require_divisible(indices.shape[1], shards)
            indices = indices.reshape(len(indices), shards, -1)[:, local_shards].reshape(len(indices), -1)
    else:
        rows = micro_batch_shape(batch)[0]
        indices, parallel = _group_rows(batch, rows, len(local_shards), micro_batch_size, parallel)
        if indices.shape == (1, rows):
            return batch

        def take(rows: np.ndarray) -> Any:
            return jax.tree.map(lambda array: array[rows] if array.ndim else array, batch)

    is_real = indices.ravel() >= 0

    def pad_and_stack(array: Any) -> Any:
        if array.ndim and not is_real.all():
            array = array * is_real.reshape(-1, *[1] * (array.ndim - 1))
        return array.reshape(*indices.shape, *array.shape[1:]) if array.ndim and len(indices) > 1 else array

    arrays = jax.tree.map(pad_and_stack, take(indices.ravel().clip(min=0)))
    return MicroBatches(arrays, parallel) if len(indices) > 1 else arrays


def _group_rows(
    batch: Any, rows: int, shards: int, micro_batch_size: int | None, parallel: int
) -> tuple[np.ndarray, int]:
    """Row indices of shape `[micro_batches, rows]`, with -1 for a row of zeros; and how many can be computed at once.

    Only a `GlobalBatch` with `tgt_segments` is padded, as its documentation says. Any other batch is split into equal
    parts, because a loss that averages over rows would count the padding.
    """
    if not micro_batch_size and parallel == 1 and rows % shards == 0:
        return np.arange(rows)[None], 1
    sample = _sample(batch)
    length = micro_batch_shape(sample)[1]
    can_pad = isinstance(batch, GlobalBatch) and has_tokens(sample)
    shards = 1 if rows % shards and not can_pad else shards  # Rows that do not divide are replicated.
    at_once = max(1, micro_batch_size // length) if micro_batch_size else parallel * rows  # On each device.
    parallel = parallel if parallel <= at_once else 1
    passes = math.ceil(rows / (at_once // parallel * parallel * shards))
    if not can_pad:
        passes = next(n for n in itertools.count(passes) if rows // shards % n == 0)
        parallel = 1 if rows // shards // passes % parallel else parallel
        return np.arange(rows).reshape(passes * parallel, -1), parallel
    if -(in_a_pass := math.ceil(rows / passes)) % parallel > _MAX_PADDING * in_a_pass:
        parallel = 1
    parts = np.array_split(np.arange(rows), passes * parallel)
    width = math.ceil(len(parts[0]) / shards) * shards
    return np.stack([np.pad(part, (0, width - len(part)), constant_values=-1) for part in parts]), parallel


def _to_devices(batch: Any, mesh: Mesh) -> Any:
    axis, shards = row_axis(batch), len(_local_shards(mesh))

    def put(array: Any) -> jax.Array:
        target = sharding.batch_sharding(mesh, axis) if array.ndim > axis else sharding.replicated(mesh)
        is_local = jax.process_count() > 1 and getattr(array, "is_fully_addressable", True)
        if is_local:
            _require_divisible(array.shape[axis] if array.ndim > axis else 0, shards)
            return jax.make_array_from_process_local_data(target, array)
        if array.ndim > axis and (rows := array.shape[axis]) % (devices := sharding.num_batch_shards(mesh)):
            warnings.warn(f"{rows} rows cannot be split over {devices} devices, so each takes them all", stacklevel=1)
            target = sharding.replicated(mesh)
        return jax.device_put(array, target)

    return jax.tree.map(put, batch)


def _local_shards(mesh: Mesh) -> list[int]:
    """Which of a batch's shards are on this host's devices."""
    indices = sharding.batch_sharding(mesh).addressable_devices_indices_map((sharding.num_batch_shards(mesh),))
    return sorted({index[0].start or 0 for index in indices.values() if index})


def _require_divisible(rows: int, devices: int) -> None:
    if rows % devices:
        raise InputError(f"{rows} rows cannot be split over {devices} devices; pad or drop some")


def _sample(batch: Any) -> Any:
    """A tree of arrays with the batch's fields and lengths."""
    return batch.take(np.zeros(1, int)) if isinstance(batch, GlobalBatch) else batch


def _source_ratio(batch: Any) -> float:
    """Source tokens per target token. Device arrays are not copied to the host, so their padding is counted too."""
    source, target = (
        0 if segments is None else np.count_nonzero(segments) if isinstance(segments, np.ndarray) else segments.size
        for segments in (segments_of(batch, "src"), segments_of(batch))
    )
    return float(source / max(1, target))


def _is_list_of_values(node: Any) -> bool:
    """Such a list becomes one array. As a pytree, each number would be a leaf."""
    if not (isinstance(node, list) and node):
        return False
    return isinstance(node[0], numbers.Number | str) or _is_list_of_values(node[0])


def _copy_array(path: tuple, value: Any) -> Any:
    name = f"batch{jax.tree_util.keystr(path)}"
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value).copy()
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths; pad them") from error
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
        raise InputError(f"{name} holds text or objects, and a batch can hold only numbers")
    return array


# Reading ahead.


def _prefetch(batches: Iterator[LoadedBatch]) -> Generator[LoadedBatch, None, None]:
    worker = concurrent.futures.ThreadPoolExecutor(1, "data loader")
    pending = collections.deque([worker.submit(next, batches, None)])
    is_exiting = sys.is_finalizing  # Python may clear the modules before it closes a generator that is still open.
    try:
        while loaded := pending[0].result():
            pending.popleft()
            size = sum(array.nbytes for array in jax.tree.leaves(loaded.batch))
            while len(pending) < np.clip(_MAX_PREFETCH_BYTES // max(1, size), _MIN_PREFETCH, _MAX_PREFETCH):
                pending.append(worker.submit(next, batches, None))
            yield loaded
    finally:
        if not is_exiting():
            running = [future for future in pending if not future.cancel()]
            # An iterator that waits for data that never comes must not keep the run from ending.
            worker.shutdown(wait=not concurrent.futures.wait(running, _SECONDS_TO_WAIT_FOR_THE_ITERATOR).not_done)


def _until_any_host_ends(batches: Iterator[LoadedBatch], mesh: Mesh) -> Iterator[LoadedBatch]:
    """Ends on all hosts when any runs out of batches. They check one step ahead, so the devices never wait."""
    any_has_ended = hosts.delayed_global_max(mesh)
    current = next(batches, None)
    any_has_ended(current is None)
    while True:
        following = next(batches, None)
        if any_has_ended(following is None) or current is None:  # The answer is about `current`.
            return
        yield current
        current = following


def _encode_state(state: Any) -> dict[str, str]:
    """Serializes the state at once, because the iterator may later mutate the object that it returned."""
    if isinstance(state, bytes):
        return {"bytes": base64.b64encode(state).decode()}
    try:
        return {"json": json.dumps(state, default=np.generic.item)}
    except TypeError as error:
        raise InputError(f"the batches' get_state must give bytes or what JSON can hold, not {state!r:.80}") from error


def _decode_state(state: dict[str, str]) -> Any:
    return base64.b64decode(state["bytes"]) if "bytes" in state else json.loads(state["json"])
