"""Numbered checkpoints in a folder, local or remote. This is the only module that talks to Orbax."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import step as step_folders
from orbax.checkpoint import v1 as ocp

from transformer_jax.checkpoints.checksums import Checksums, checksums, dtype_of, first_difference, is_key, path_name
from transformer_jax.checkpoints.shapes import check_tensors, shapes_by_path
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.ops.scanned_weights import stack_layers_like, unstack_layers
from transformer_jax.runtime import hosts
from transformer_jax.runtime.axis_types import with_devices

Tree = TypeVar("Tree")

_METADATA = "_CHECKPOINT_METADATA"  # Orbax's JSON, which names the parts and holds our checksums.
_NOT_THE_FILES_FAULT = re.compile(
    "RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|Too many open files"
)


class DamagedCheckpoint(InputError):
    """`fault` is the message without its mend."""

    def __init__(self, fault: str, mend: str = "") -> None:
        super().__init__(fault + mend)
        self.fault = fault


def save_state(directory: PathLike, step: int, state: Any, *, overwrite: bool = False) -> None:
    """Writes any tree of arrays as checkpoint `step`, whole or not at all. With several hosts, all must call it."""
    folder = _absolute(directory) / str(int(step))
    if int(step) < 0:
        raise InputError(f"step must not be negative, but is {step}")
    if folder.exists() and not overwrite:
        raise InputError(f"{directory} already has step {step}; pass overwrite=True to replace it")
    # Orbax refuses NumPy's scalars, and cannot read Python's truth values back.
    state = jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.generic | bool) else leaf, state)
    parts = {"state": {"tree": unstack_layers(state)}}
    _write(folder, parts, _custom_metadata(parts))


def restore_state(directory: PathLike, like: Tree, step: int | None = None) -> Tree:
    """The latest checkpoint, or that of `step`, with the structure, dtypes and shardings of `like`.

    `like` may hold `jax.ShapeDtypeStruct`s, may lie on other devices than the saved tree did, and may have
    its layers scanned or unrolled, whichever that tree had. A damaged checkpoint is refused.
    """
    return Checkpoint(directory, step).read_trees({"state": {"tree": with_devices(like)}})["state"]["tree"]


def saved_steps(directory: PathLike) -> list[int]:
    """The steps whose saving was completed, in rising order."""
    folder = _absolute(directory)
    if not folder.is_dir():
        return []
    # The same call of Orbax's v1 also reads each step's metadata, and fails for all if that of one is damaged.
    return sorted(found.step for found in step_folders.standard_name_format().find_all(folder))


class Checkpoint:
    """One saved step, for reading. It consists of named parts: trees of arrays, or JSON.

    What is read is compared with its checksums, unless release 1 saved it without any. With several hosts, all must
    make the same calls, and all fail if one does.
    """

    def __init__(self, directory: PathLike, step: int | None = None) -> None:
        steps = saved_steps(directory)
        if not steps:
            left = next(_absolute(directory).glob("replaced-*"), None) if _absolute(directory).is_dir() else None
            hint = f"; an overwrite was cut short, so rename {left.name} to its number" if left else ""
            raise InputError(f"{directory} holds no checkpoint{hint}")
        if step is not None and step not in steps:
            raise InputError(f"{directory} has no step {step}; it has {', '.join(map(str, steps))}")
        self.step = steps[-1] if step is None else int(step)
        self.path = _absolute(directory) / str(self.step)
        self._step_before = max((other for other in steps if other < self.step), default=None)
        self._shapes: dict[str, Any] = {}
        with self._reading(_METADATA):
            ocp.path.step.standard_name_format().find_step(self.path.parent, self.step)  # As a writer will.
            metadata = json.loads((self.path / _METADATA).read_bytes())
            self.parts, ours = sorted(metadata["item_handlers"]), metadata["custom_metadata"]
            self.checksums: dict[str, Checksums] = dict(ours["checksums"]) if ours else {}
        if self.checksums and sorted(self.checksums) != self.parts:
            raise self._damaged("it lists other parts than were saved")

    def has(self, part: str) -> bool:
        return part in self.parts

    def read_json(self, part: str) -> Any:
        with self._reading(part):
            content = ocp.load_checkpointables(self.path, {part: None})[part]
        self._verify(part, content)
        return content

    def shapes(self, part: str) -> Any:
        if not self.has(part):
            raise InputError(f"{self.path} has no part {part}; it has {', '.join(self.parts)}")
        if part not in self._shapes:
            with self._reading(part):
                saved = ocp.metadata(self.path, part).metadata
            if self.checksums and shapes_by_path(saved).keys() != self.checksums[part].keys():
                raise self._damaged(f"{part} lists other tensors than were saved")
            self._shapes[part] = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(getattr(leaf, "shape", ()), getattr(leaf, "dtype", float)), saved
            )
        return self._shapes[part]

    def read_trees(self, like: dict[str, Any]) -> dict[str, Any]:
        like = jax.tree.map(_target, like)
        unrolled = unstack_layers(like)
        for part, tree in unrolled.items():
            stored = jax.tree.map(
                lambda leaf: jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf, tree
            )
            check_tensors(shapes_by_path(self.shapes(part)), shapes_by_path(stored), str(self.path / part))
        with self._reading(", ".join(like)):
            targets = {part: self._in_saved_dtypes(part, tree) for part, tree in unrolled.items()}
            trees = ocp.load_checkpointables(self.path, targets)
        for part in targets:
            self._verify(part, trees[part])
        return stack_layers_like(like, jax.tree.map(_cast, unrolled, targets, trees))

    def read_to_host(self, parts: Sequence[str]) -> dict[str, Any]:
        shapes = {part: self.shapes(part) for part in parts}
        return self.read_trees(jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes))

    def _in_saved_dtypes(self, part: str, like: Any) -> Any:
        """Orbax would cast the values before they could be compared."""

        def target(path: tuple, leaf: Any) -> Any:
            if isinstance(leaf, str) or is_key(leaf):
                return leaf
            dtype, sharding = dtype_of(self.checksums[part][path_name(path)]), getattr(leaf, "sharding", None)
            if sharding and jax.dtypes.canonicalize_dtype(dtype) == dtype:
                return leaf if leaf.dtype == dtype else jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)
            fits = not (sharding or isinstance(leaf, bool)) and np.asarray(leaf).dtype == dtype
            return leaf if fits else np.empty(np.shape(leaf), dtype)

        return jax.tree.map_with_path(target, like) if self.checksums else like

    def _verify(self, part: str, tree: Any) -> None:
        name = first_difference(checksums(tree), self.checksums[part]) if self.checksums else None
        if fault := hosts.any_reason(name and f"{part}/{name} differs from what was saved"):
            raise self._damaged(fault)

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        # Orbax's own barrier would wait for a host that has failed.
        context, failure = ocp.Context(), None
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.primary_host = jax.process_index()
        try:
            with context:
                yield
        except Exception as error:  # Orbax and TensorStore report damage with many types, the base one too.
            failure = error
        if reason := hosts.any_reason(_first_line(failure) if failure else None):
            if hosts.largest(
                isinstance(failure, MemoryError | PermissionError) or bool(_NOT_THE_FILES_FAULT.search(reason))
            ):
                raise InputError(f"cannot read the checkpoint {self.path}: {reason}") from failure
            raise self._damaged(f"a file of {what} is missing, cut off or changed ({reason})") from failure

    def _damaged(self, fault: str) -> DamagedCheckpoint:
        before = self._step_before
        mend = "; restore it from a copy" + ("" if before is None else f", or take step {before}")
        return DamagedCheckpoint(f"the checkpoint {self.path} is damaged: {fault}", mend)


class CheckpointWriter:
    """Saves in the background and keeps the last `keep` steps. A step counts only once it is whole."""

    def __init__(self, directory: PathLike, keep: int) -> None:
        self._directory = _absolute(directory)
        policy = ocp.training.preservation_policies.LatestN(keep)
        with self._writing():
            self._checkpointer = ocp.training.Checkpointer(
                self._directory, context=_saving_context(), preservation_policy=policy, cleanup_tmp_directories=True
            )

    def save(self, step: int, parts: dict[str, Any], overwrite: bool = False) -> None:
        """Returns once the arrays are copied, so they may be donated at once."""
        parts = unstack_layers(parts)
        metadata = _custom_metadata(parts)
        with self._writing():
            if overwrite:
                self._checkpointer.wait()
                _write(self._directory / str(step), parts, metadata)
            else:
                self._checkpointer.save_checkpointables_async(step, parts, force=True, custom_metadata=metadata)

    def wait(self) -> None:
        with self._writing():
            self._checkpointer.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        # Closing waits for every process, and after a failure some may be gone.
        if failure is None or jax.process_count() == 1:
            with self._writing():
                self._checkpointer.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A full disk comes as a ValueError, or as a group of them.
            raise OSError(f"cannot write a checkpoint to {self._directory}: {_first_line(error)}") from error


def _write(folder: epath.Path, parts: dict[str, Any], metadata: dict) -> None:
    """Orbax would delete a checkpoint before it writes the one that replaces it."""
    new, old = (folder.parent / f"{age}-{folder.name}" for age in ("replacing", "replaced"))
    replaces = hosts.leader_says(folder.exists())
    with _saving_context():
        ocp.save_checkpointables(new if replaces else folder, parts, overwrite=replaces, custom_metadata=metadata)
    if replaces and hosts.is_leader():
        old.rmtree(missing_ok=True)
        folder.rename(old)
        new.rename(folder)
        old.rmtree()
    hosts.largest(0)  # No host reads it before it is in place.


def _absolute(directory: PathLike) -> epath.Path:
    name = os.fspath(directory)
    return epath.Path(name if "://" in name else Path(name).expanduser().absolute())


def _custom_metadata(parts: dict[str, Any]) -> dict:
    return {"checksums": {part: checksums(tree) for part, tree in parts.items()}}


def _saving_context() -> Any:
    """A GPU's replicas of an array can differ in their last bits, so only the one that is summed may be written."""
    context = ocp.Context()
    context.array.saving.use_replica_parallel = False
    return context


def _target(leaf: Any) -> Any:
    """Without a sharding, Orbax would look for the devices that the array was saved from."""
    if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is None:
        return leaf.update(sharding=jax.device_put(0, jax.local_devices()[0]).sharding)
    return np.asarray(leaf) if isinstance(leaf, np.generic) else leaf


def _cast(like: Any, target: Any, leaf: Any) -> Any:
    if target is like:
        return leaf
    if not hasattr(like, "dtype"):
        return type(like)(leaf)
    return (
        jax.device_put(leaf.astype(like.dtype), like.sharding) if hasattr(like, "sharding") else leaf.astype(like.dtype)
    )


def _first_line(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).partition("\n")[0].partition(" [")[0][:300] or type(error).__name__
