"""Numbered checkpoints in a folder, local or remote. This is the only module that talks to Orbax."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from transformer_jax.checkpoints.shapes import check_tensors, shapes_by_path
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.ops.scanned_weights import stack_layers_like, unstack_layers

Tree = TypeVar("Tree")


def save_state(directory: PathLike, step: int, state: Any, *, overwrite: bool = False) -> None:
    """Writes any tree of arrays as checkpoint `step`, whole or not at all. With several hosts, all must call it."""
    folder = _absolute(directory) / str(int(step))
    if int(step) < 0:
        raise InputError(f"step must not be negative, but is {step}")
    if folder.exists() and not overwrite:
        raise InputError(f"{directory} already has step {step}; pass overwrite=True to replace it")
    # Orbax refuses NumPy's scalars.
    state = jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.generic) else leaf, state)
    ocp.save_checkpointables(folder, {"state": {"tree": unstack_layers(state)}}, overwrite=overwrite)


def restore_state(directory: PathLike, like: Tree, step: int | None = None) -> Tree:
    """The latest checkpoint, or that of `step`, with the structure, dtypes and shardings of `like`.

    `like` may hold `jax.ShapeDtypeStruct`s, may lie on other devices than the saved tree did, and may have
    its layers scanned or unrolled, whichever that tree had.
    """
    return Checkpoint(directory, step).read_trees({"state": {"tree": like}})["state"]["tree"]


def saved_steps(directory: PathLike) -> list[int]:
    """The steps whose saving was completed, in rising order."""
    folder = _absolute(directory)
    if not folder.is_dir():
        return []
    return sorted(found.step for found in ocp.path.step.standard_name_format().find_all(folder))


class Checkpoint:
    """One saved step, for reading. It consists of named parts: trees of arrays, or JSON."""

    def __init__(self, directory: PathLike, step: int | None = None) -> None:
        steps = saved_steps(directory)
        if not steps:
            raise InputError(f"{directory} holds no checkpoint")
        if step is not None and step not in steps:
            raise InputError(f"{directory} has no step {step}; it has {', '.join(map(str, steps))}")
        self.step = steps[-1] if step is None else int(step)
        self.path = _absolute(directory) / str(self.step)

    def has(self, part: str) -> bool:
        return (self.path / part).exists()

    def read_json(self, part: str) -> Any:
        with self._reading():
            return ocp.load_checkpointables(self.path, {part: None})[part]

    def shapes(self, part: str) -> Any:
        with self._reading():
            saved = ocp.metadata(self.path, part).metadata
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(getattr(leaf, "shape", ()), getattr(leaf, "dtype", float)), saved
        )

    def read_trees(self, like: dict[str, Any]) -> dict[str, Any]:
        like = jax.tree.map(_target, like)
        unrolled = unstack_layers(like)
        for part, tree in unrolled.items():
            stored = jax.tree.map(
                lambda leaf: jax.eval_shape(jax.random.key_data, leaf) if _is_key(leaf) else leaf, tree
            )
            check_tensors(shapes_by_path(self.shapes(part)), shapes_by_path(stored), str(self.path / part))
        with self._reading():
            return stack_layers_like(like, ocp.load_checkpointables(self.path, unrolled))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore report damage with many types, the base one too.
            raise InputError(f"cannot read the checkpoint {self.path}: {_first_line(error)}") from error


class CheckpointWriter:
    """Saves in the background and keeps the last `keep` steps. A step counts only once it is whole."""

    def __init__(self, directory: PathLike, keep: int) -> None:
        self._directory = _absolute(directory)
        policy = ocp.training.preservation_policies.LatestN(keep)
        with self._writing():
            self._checkpointer = ocp.training.Checkpointer(
                self._directory, preservation_policy=policy, cleanup_tmp_directories=True
            )

    def save(self, step: int, parts: dict[str, Any], again: bool = False) -> None:
        """Returns once the arrays are copied, so they may be donated at once."""
        with self._writing():
            self._checkpointer.save_checkpointables_async(step, unstack_layers(parts), force=True, overwrite=again)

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


def _absolute(directory: PathLike) -> epath.Path:
    name = os.fspath(directory)
    return epath.Path(name if "://" in name else Path(name).expanduser().absolute())


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _target(leaf: Any) -> Any:
    """Without a sharding, Orbax would look for the devices that the array was saved from."""
    if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is None:
        return leaf.update(sharding=jax.device_put(0, jax.local_devices()[0]).sharding)
    return np.asarray(leaf) if isinstance(leaf, np.generic) else leaf


def _first_line(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).partition("\n")[0].partition(" [")[0][:300]
