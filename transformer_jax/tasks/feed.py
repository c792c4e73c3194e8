"""What the trainer asks of its source of batches, and the source that a user's iterator becomes."""

import base64
import dataclasses
import json
import numbers
import warnings
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax.errors import InputError
from transformer_jax.runtime import hosts, sharding
from transformer_jax.runtime.compiling import CompiledStep
from transformer_jax.tasks.loss import micro_batch_axes

_END = object()


class Loaded(NamedTuple):
    """A batch on the devices, and the position after it."""

    batch: Any
    position: Any
    epoch: int | None = None
    flops: float | None = None


class Feed(Protocol):
    @property
    def micro_batch_tokens(self) -> int | None: ...

    @property
    def slots_in_a_micro_batch(self) -> int: ...

    @property
    def lengths(self) -> Sequence[tuple[int, int]]:
        """Source and target lengths of the rows, the shortest last; none if they are not known."""

    def summary(self) -> dict[str, str]: ...

    def compiled_for(self, step: CompiledStep, share: float | None) -> "Feed":
        """Gives `step` its programs. With a `share` of the free memory, the result's micro-batches fit that."""

    def stream(self, saved_position: Any) -> Generator[Loaded, None, None]: ...

    def to_save(self, position: Any) -> Any:
        """JSON, for `stream` to start from. With several hosts, all must call it."""


@dataclasses.dataclass(frozen=True)
class IteratorFeed:
    """Any iterable of array trees. With several hosts, each has its own, which gives that host's rows.

    `starts_at_the_step` says that an iterator with no state needs none, because it was made for the run's step.
    """

    batches: Iterable
    mesh: Mesh
    starts_at_the_step: bool = False

    # The shapes are not known ahead. The slots serve validation on text.
    micro_batch_tokens, slots_in_a_micro_batch, lengths = None, 4096, ()

    def summary(self) -> dict[str, str]:
        return {}

    def compiled_for(self, step: CompiledStep, share: float | None) -> "IteratorFeed":
        return self

    def stream(self, saved_position: Any) -> Generator[Loaded, None, None]:
        """It reads nothing ahead and uses no other thread. The devices still work while the next batch is made."""
        iterator = iterate(self.batches, "batches")
        has_state = hasattr(iterator, "get_state") and hasattr(iterator, "set_state")
        if saved_position is not None:
            self._go_to(iterator, has_state, saved_position)
        while not hosts.largest((batch := next(iterator, _END)) is _END):
            yield Loaded(place(batch, self.mesh), _as_json(iterator.get_state()) if has_state else None)

    def to_save(self, position: Any) -> Any:
        return {"iterators": hosts.from_each(position)}

    def _go_to(self, iterator: Any, has_state: bool, saved_position: Any) -> None:
        states = saved_position["iterators"]
        if has_state and None not in states:
            if len(states) != jax.process_count():
                raise InputError(
                    f"the run has the positions of {len(states)} processes' batches, not {jax.process_count()}"
                )
            state = states[jax.process_index()]
            iterator.set_state(base64.b64decode(state["bytes"]) if "bytes" in state else json.loads(state["json"]))
        elif not self.starts_at_the_step:
            lack = (
                "the run has no position for the batches"
                if has_state
                else "the batches have no get_state and set_state"
            )
            warnings.warn(f"{lack}, so it resumes with whichever comes next from them", stacklevel=1)


def iterate(batches: Any, name: str) -> Any:
    if isinstance(batches, dict | str) or hasattr(batches, "_fields") or not isinstance(batches, Iterable):
        raise InputError(f"{name} must be an iterator or a list of batches, not a {type(batches).__name__}")
    return iter(batches)


def copied(batch: Any) -> Any:
    """As arrays of our own. JAX reads NumPy's memory later, and by then a loader may have filled it again."""
    return jax.tree.map_with_path(_as_array, batch, is_leaf=_is_list_of_values)


def place(batch: Any, mesh: Mesh) -> Any:
    """Splits each array's rows over the devices."""
    batch = copied(batch)
    row_axis, devices = micro_batch_axes(batch), sharding.batch_devices(mesh)

    def put(array: Any) -> jax.Array:
        if array.ndim <= row_axis:
            return jax.device_put(array, sharding.replicated(mesh))
        is_local = jax.process_count() > 1 and getattr(array, "is_fully_addressable", True)
        rows = array.shape[row_axis] * (jax.process_count() if is_local else 1)
        if rows % devices:
            if is_local:
                raise InputError(f"the hosts' {rows} rows cannot be split over {devices} devices; pad or drop some")
            warnings.warn(f"{rows} rows cannot be split over {devices} devices, so each takes them all", stacklevel=1)
            return jax.device_put(array, sharding.replicated(mesh))
        by_rows = sharding.batch_sharding(mesh, row_axis)
        return jax.make_array_from_process_local_data(by_rows, array) if is_local else jax.device_put(array, by_rows)

    return jax.tree.map(put, batch)


def _is_list_of_values(node: Any) -> bool:
    """As a tree, a list of numbers would be as many arrays."""
    return (
        isinstance(node, list)
        and bool(node)
        and (isinstance(node[0], numbers.Number | str) or _is_list_of_values(node[0]))
    )


def _as_array(path: tuple, value: Any) -> Any:
    name = f"batch{jax.tree_util.keystr(path)}"
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value).copy()
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths; pad them") from error
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
        raise InputError(f"{name} holds text or objects, and a batch can hold only numbers")
    return array


def _as_json(state: Any) -> dict[str, str]:
    """Also a copy, for the iterator may go on changing what it returned."""
    if isinstance(state, bytes):
        return {"bytes": base64.b64encode(state).decode()}
    try:
        return {"json": json.dumps(state, default=np.generic.item)}
    except TypeError as error:
        raise InputError(f"the batches' get_state must give bytes or what JSON can hold, not {state!r:.80}") from error
