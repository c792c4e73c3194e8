"""Numbered Orbax checkpoints, on a disk or in a bucket. Killing the process at any moment loses no finished step.

A checkpoint is a folder named after its step, and consists of named parts: pytrees of arrays, or JSON. On a disk, Orbax
writes it under a temporary name and renames it. GCS cannot rename, so there Orbax writes in place and then adds a
commit file. A folder that holds anything else belongs to the user, and is never touched.
"""

import concurrent.futures
import contextlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from orbax.checkpoint import step as orbax_step
from orbax.checkpoint import v1 as ocp

from transformer_jax.checkpoints.checksums import (
    Checksums,
    checksums,
    describe_error,
    dtype_of,
    first_difference,
    is_damage,
    is_prng_key,
    path_name,
)
from transformer_jax.checkpoints.run_layout import CHECKPOINTS, ORBAX_METADATA, RECORD, is_run
from transformer_jax.checkpoints.shapes import check_tensors, shapes_by_path
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike, as_path, clear_listing_cache, is_remote
from transformer_jax.ops.layer_stack import stack_layers_like, unstack_layers
from transformer_jax.runtime import hosts
from transformer_jax.runtime.mesh import with_concrete_mesh

Tree = TypeVar("Tree")

RUN_PARTS = ("params", "opt_state", "average", "frozen", "best", "loss_scale", RECORD)
_STATE = "state"  # The only part that `save_state` writes.
_COMMIT_FILE, _TEMPORARY = "commit_success.txt", orbax_step.TMP_DIR_SUFFIX
_ORBAX_FILES = {ORBAX_METADATA, _COMMIT_FILE, "orbax.checkpoint"}
# Overwriting step N first writes `replacing-N`. As soon as that folder is finished, it counts as step N.
_REPLACING = "replacing-"
_STEP_NAME = re.compile(rf"(?:{_REPLACING})?(0|[1-9][0-9]*)(?:{re.escape(_TEMPORARY)})?")


def save_state(directory: PathLike, step: int, state: Any, *, overwrite: bool = False) -> None:
    """Atomically saves any pytree of arrays as checkpoint `step`. With several hosts, all must call this."""
    root, step = absolute_path(directory), int(step)
    if step < 0:
        raise InputError(f"step must not be negative, but is {step}")
    require_orbax_support(directory)
    if hosts.run_on_leader(lambda: _belongs_to_a_run(root)):
        raise InputError(f"{directory} holds the checkpoints of a training run; choose another folder")
    if hosts.broadcast_flag(bool(_step_folder(root, step))):
        if not overwrite:
            raise InputError(f"{directory} already has step {step}; pass overwrite=True to replace it")
        with contextlib.suppress(DamagedCheckpoint):
            if not Checkpoint(root, step).has(_STATE):
                raise InputError(f"save_state did not write step {step} of {directory}; choose another folder")
    # Orbax rejects NumPy scalars, and cannot read Python bools back.
    state = jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.generic | bool) else leaf, state)
    response = _start_saving(root, step, {_STATE: {"tree": state}})
    with _explain_write_errors(root, step):
        response.result()
    hosts.run_on_leader(lambda: recover_steps(root, [_STATE], prefix=_REPLACING))


def restore_state(directory: PathLike, like: Tree, *, step: int | None = None) -> Tree:
    """Restores the latest checkpoint, or that of `step`, with the structure, dtypes and shardings of `like`.

    `like` may hold arrays or `jax.ShapeDtypeStruct`s. It may be on other devices than the saved tree was, and its
    layers may be scanned or unrolled, however they were saved. A damaged checkpoint raises an `InputError`.
    """
    checkpoint, tree = Checkpoint(directory, step), {"tree": with_concrete_mesh(like)}
    _require_same_loss_scaling(checkpoint, tree)
    return checkpoint.read_trees({_STATE: tree})[_STATE]["tree"]


def _belongs_to_a_run(root: epath.Path) -> bool:
    """The steps of `train` and `save_state` never mix, so the latest step decides. That saves requests to a bucket."""
    latest = next(filter(None, (_step_folder(root, step) for step in reversed(_step_numbers(root)))), None)
    return (latest / RECORD).is_dir() if latest else root.name == CHECKPOINTS and is_run(root.parent)


def _require_same_loss_scaling(checkpoint: "Checkpoint", like: Any) -> None:
    """A `TrainState` has a loss scale only if it was created for float16."""
    saved, wanted = (
        any(path.endswith("/loss_scale/scale") for path in shapes_by_path(tree))
        for tree in (checkpoint.shapes(_STATE), like)
    )
    if saved and not wanted:
        raise InputError(
            f"{checkpoint.path} was saved with a loss scale; pass loss_scale=True to TrainState.create for `like`. "
            "That state trains in any precision, and state.replace(loss_scale=None) drops the scale"
        )
    if wanted and not saved:
        raise InputError(
            f"{checkpoint.path} was saved without a loss scale; restore it with like=state.replace(loss_scale=None), "
            "and then add the scale with restored.replace(loss_scale=state.loss_scale)"
        )


# Reading.


class DamagedCheckpoint(InputError):
    """`problem` is the message without its suggested fix."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem = problem


class Checkpoint:
    """Reads one saved step, by default the latest, and verifies what it reads against any stored checksums.

    With several hosts, all must make the same calls, and all raise if one does.
    """

    def __init__(self, directory: PathLike, step: int | None = None) -> None:
        require_orbax_support(directory)
        root = absolute_path(directory)
        number = max(saved_steps(root), default=0) if step is None else int(step)
        if not (path := _step_folder(root, number)):
            if saved := ", ".join(map(str, saved_steps(root))):
                raise InputError(f"{directory} has no step {step}; it has {saved}")
            raise InputError(f"{directory} holds no checkpoint")
        self.step, self.path = number, path
        self._shapes: dict[str, Any] = {}
        self.parts, self.checksums = self._read(ORBAX_METADATA, self._parts_and_checksums)
        if self.checksums and sorted(self.checksums) != self.parts:
            raise self._damaged("it lists other parts than were saved")

    def has(self, part: str) -> bool:
        return part in self.parts

    def shapes(self, part: str) -> Any:
        if not self.has(part):
            raise InputError(f"{self.path} has no part {part}; it has {', '.join(self.parts)}")
        if part not in self._shapes:
            saved = self._read(part, lambda: ocp.metadata(self.path, part).metadata)
            if self.checksums and shapes_by_path(saved).keys() != self.checksums[part].keys():
                raise self._damaged(f"{part} lists other tensors than were saved")
            self._shapes[part] = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(getattr(leaf, "shape", ()), getattr(leaf, "dtype", float)), saved
            )
        return self._shapes[part]

    def read_json(self, part: str) -> Any:
        content = self._read(part, lambda: ocp.load_checkpointables(self.path, {part: None})[part])
        self._verify(part, content)
        return content

    def read_trees(self, like: dict[str, Any]) -> dict[str, Any]:
        """Reads the parts that `like` names, each with the structure, dtypes and shardings of its tree there."""
        like = jax.tree.map(_as_restore_target, like)
        unrolled = unstack_layers(like)
        for part, tree in unrolled.items():
            as_stored = jax.tree.map(
                lambda leaf: jax.eval_shape(jax.random.key_data, leaf) if is_prng_key(leaf) else leaf, tree
            )
            check_tensors(shapes_by_path(self.shapes(part)), shapes_by_path(as_stored), str(self.path / part))
        targets = self._read(
            ORBAX_METADATA, lambda: {part: self._in_saved_dtypes(part, unrolled[part]) for part in like}
        )
        trees = self._read(", ".join(like), lambda: ocp.load_checkpointables(self.path, targets))
        for part in targets:
            self._verify(part, trees[part])
        return stack_layers_like(like, jax.tree.map(_cast_like, unrolled, targets, trees))

    def read_to_host(self, parts: Sequence[str]) -> dict[str, Any]:
        shapes = {part: self.shapes(part) for part in parts}
        return self.read_trees(jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes))

    def read_subset(self, part: str, is_needed: Callable[[str], bool]) -> dict:
        """`read_to_host` for those arrays in a tree of dicts whose paths are needed."""
        shapes = flatten_dict(self.shapes(part), sep="/")
        arrays = {path: np.empty(shapes[path].shape, shapes[path].dtype) for path in filter(is_needed, shapes)}
        like = {part: unflatten_dict(arrays, sep="/")}
        tree = self._read(part, lambda: ocp.load_checkpointables(self.path, like)[part], partial=True) if arrays else {}
        self._verify(part, tree, is_needed)
        return tree

    def _parts_and_checksums(self) -> tuple[list[str], dict[str, Checksums]]:
        metadata = json.loads((self.path / ORBAX_METADATA).read_bytes())
        parts, custom = sorted(metadata["item_handlers"] or ()), metadata.get("custom_metadata")
        has_checksums = custom and {RECORD, _STATE} & set(parts)
        return parts, dict(custom["checksums"]) if has_checksums else {}

    def _in_saved_dtypes(self, part: str, like: Any) -> Any:
        """Orbax casts values to the dtypes of its target, and checksums must be verified before any cast."""

        def target(path: tuple, leaf: Any) -> Any:
            if isinstance(leaf, str) or is_prng_key(leaf):
                return leaf
            dtype, sharding = dtype_of(self.checksums[part][path_name(path)]), getattr(leaf, "sharding", None)
            if sharding and jax.dtypes.canonicalize_dtype(dtype) == dtype:
                return leaf if leaf.dtype == dtype else jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)
            has_saved_dtype = not (sharding or isinstance(leaf, bool)) and np.asarray(leaf).dtype == dtype
            return leaf if has_saved_dtype else np.empty(np.shape(leaf), dtype)

        return jax.tree.map_with_path(target, like) if self.checksums else like

    def _verify(self, part: str, tree: Any, is_needed: Callable[[str], bool] = lambda path: True) -> None:
        saved = {path: checksum for path, checksum in self.checksums.get(part, {}).items() if is_needed(path)}
        name = first_difference(checksums(tree), saved) if self.checksums else None
        if problem := hosts.any_error(name and f"{part}/{name} differs from what was saved"):
            raise self._damaged(problem)

    def _read(self, what: str, read: Callable[[], Tree], partial: bool = False) -> Tree:
        """Calls `read`, and retries once, because Orbax reports some transient failures as a missing file."""
        # Each host reads alone, because Orbax's barrier would wait for a host that has failed.
        context, failure = ocp.Context(), None
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.primary_host = jax.process_index()
        context.pytree.loading.partial_load = partial
        _silence_abandoned_orbax_tasks()
        # All hosts retry together: Orbax counts its operations, and a later save needs the same count on every host.
        for _ in range(2):
            try:
                with context:
                    result, failure = read(), None
            except Exception as error:  # Orbax and TensorStore raise many types, including plain Exception.
                failure = error
            if not (reason := hosts.any_error(describe_error(failure) if failure else None)):
                return result
        if hosts.global_max(failure is not None and not is_damage(failure)):
            raise InputError(f"cannot read the checkpoint {self.path}: {reason}; nothing was changed") from failure
        raise self._damaged(f"a file of {what} is missing, cut off or changed ({reason})") from failure

    def _damaged(self, problem: str) -> DamagedCheckpoint:
        previous = max((step for step in saved_steps(self.path.parent) if step < self.step), default=None)
        fix = "restore it from a copy" + ("" if previous is None else f", or take step {previous}")
        return DamagedCheckpoint(f"the checkpoint {self.path} is damaged: {problem}", fix)


def _as_restore_target(leaf: Any) -> Any:
    """Without a sharding, Orbax would look for the devices that the array was saved from."""
    if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is None:
        return leaf.update(sharding=jax.device_put(0, jax.local_devices()[0]).sharding)
    return np.asarray(leaf) if isinstance(leaf, np.generic) else leaf


def _cast_like(like: Any, target: Any, restored: Any) -> Any:
    if target is like:
        return restored
    if not hasattr(like, "dtype"):
        return type(like)(restored)
    cast = restored.astype(like.dtype)
    return jax.device_put(cast, like.sharding) if hasattr(like, "sharding") else cast


def _silence_abandoned_orbax_tasks() -> None:
    """When one array fails, Orbax closes its event loop, and every array still in flight prints a traceback.

    The tracebacks come from TensorStore's threads and the garbage collector at any later time, so the hook stays.
    """
    previous_hook = sys.unraisablehook

    def hook(event: Any) -> None:
        is_callback = event.object is None and repr(event.exc_value) == "RuntimeError('Event loop is closed')"
        if not (is_callback or (inspect.iscoroutine(event.object) and "/orbax/" in event.object.cr_code.co_filename)):
            previous_hook(event)

    if getattr(previous_hook, "__module__", None) != __name__:
        sys.unraisablehook = hook


# Writing.


class CheckpointWriter:
    """Saves a run's steps in the background, and keeps the latest `keep` of them.

    It deletes only the steps that existed when it was created and the steps that it has saved.
    """

    def __init__(self, directory: PathLike, keep: int) -> None:
        self._root, self._keep = absolute_path(directory), keep
        self._background = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._pending: tuple[int, concurrent.futures.Future] | None = None
        with _explain_write_errors(self._root):
            hosts.run_on_leader(lambda: recover_steps(self._root, RUN_PARTS))
            self._steps = set(saved_steps(self._root))

    def save(self, step: int, parts: dict[str, Any], also_keep: Collection[int] = ()) -> None:
        """Returns once the arrays are copied to the host, so they may be donated. An existing `step` is replaced."""
        self.wait()
        # A bucket has no locks, so a second run in the same directory shows only once it has saved a step.
        if others := hosts.run_on_leader(self._steps_of_other_runs):
            raise InputError(
                f"another run has saved step {others[0]} to {self._root}; give each its own checkpoint.dir"
            )
        with _explain_write_errors(self._root, step):
            response = _start_saving(self._root, step, parts)
        saved = sorted(self._steps | {step})
        self._steps = {*saved[-self._keep :], *(number for number in saved if number in also_keep)}
        self._pending = step, self._background.submit(self._finish, response, step, set(saved) - self._steps)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            step, future = pending
            with _explain_write_errors(self._root, step):
                future.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._background.shutdown(wait=False)
        # A save waits for every process, and after a failure some of them may be gone.
        if failure is None or jax.process_count() == 1:
            self.wait()
        if failure is None:
            hosts.barrier()  # No host may read a step before the leader has moved it into place.

    def _steps_of_other_runs(self) -> list[int]:
        unknown = (step for step in _step_numbers(self._root) if step not in self._steps)
        return [step for step in unknown if _step_folder(self._root, step)]

    def _finish(self, response: Any, step: int, outdated: set[int]) -> None:
        response.result()
        if hosts.is_leader():
            recover_step(self._root, step, RUN_PARTS)
            for folder in filter(None, (_step_folder(self._root, number) for number in outdated)):
                _remove_step(folder)


def _start_saving(root: epath.Path, step: int, parts: dict[str, Any]) -> Any:
    """Returns Orbax's future. Call `recover_step` once that is done, to finish an overwrite."""
    name = hosts.run_on_leader(lambda: _folder_to_write(root, step, parts).name)
    parts, context = unstack_layers(parts), ocp.Context()
    # On GPUs, an array's replicas can differ in their last bits, so write only the replica that the checksum covers.
    context.array.saving.use_replica_parallel = False
    # JAX caches the host copy that the checksums read. With this setting, Orbax reuses that copy.
    context.array.saving.enable_pinned_host_transfer = False
    metadata = {"checksums": {part: checksums(tree) for part, tree in parts.items()}}
    _silence_abandoned_orbax_tasks()
    with context:
        return ocp.save_checkpointables_async(root / name, parts, custom_metadata=metadata)


def _folder_to_write(root: epath.Path, step: int, parts: Collection[str]) -> epath.Path:
    """Never an existing checkpoint, because Orbax's `overwrite` would delete it before writing the new one."""
    recover_step(root, step, parts)
    folder = root / (f"{_REPLACING}{step}" if _is_finished(root / str(step)) else str(step))
    if folder.is_file() or _list_folder(folder):
        raise InputError(f"{folder} is not a checkpoint, and step {step} would replace it; move it away")
    if folder.is_dir():
        folder.rmdir()
    return folder


@contextlib.contextmanager
def _explain_write_errors(root: epath.Path, step: int | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A full disk arrives as a ValueError, or as a group of them.
        what = "a checkpoint" if step is None else f"step {step}"
        raise OSError(f"cannot save {what} to {root}: {describe_error(error)}; earlier steps are unchanged") from error


# Finding, recovering and removing the folders of steps.


def absolute_path(directory: PathLike) -> epath.Path:
    path = as_path(directory)
    return path if is_remote(path) else epath.Path(path.absolute())


def require_orbax_support(directory: PathLike) -> None:
    if is_remote(directory) and not str(as_path(directory)).startswith("gs://"):
        raise InputError(f"Orbax cannot keep checkpoints in {directory}; give a local path or a gs:// one")


def saved_steps(directory: PathLike) -> list[int]:
    """The steps that were saved completely, in ascending order."""
    root = absolute_path(directory)
    numbers = _step_numbers(root)
    with concurrent.futures.ThreadPoolExecutor() as threads:  # In a bucket, each listing is a network request.
        folders = list(threads.map(lambda step: _step_folder(root, step), numbers))
    return [step for step, folder in zip(numbers, folders, strict=True) if folder]


def blocked_steps(root: epath.Path, parts: Collection[str]) -> list[int]:
    """The steps that cannot be saved, because one of the user's files or folders has that name."""

    def is_foreign(path: epath.Path) -> bool:
        return bool(path.is_file() or _list_folder(path)) and not (_is_finished(path) or _is_unfinished(path, parts))

    return [step for step in _step_numbers(root) if is_foreign(root / str(step))]


def recover_step(root: epath.Path, step: int, parts: Collection[str]) -> None:
    """Finishes an overwrite of `step`, and removes the remains of interrupted deletions and saves of `parts`."""
    finished = [root / name for name in _folder_names(step) if _is_finished(root / name)]
    for name in _folder_names(step):
        for folder in (root / f"{name}{_TEMPORARY}", root / name):
            if folder in finished[1:] or (folder not in finished and _is_unfinished(folder, parts)):
                _remove_step(folder)
    if finished and finished[0].name != str(step):
        move_folder(finished[0], root / str(step))


def recover_steps(root: epath.Path, parts: Collection[str], prefix: str = "") -> None:
    for step in _step_numbers(root, prefix):
        recover_step(root, step, parts)


def move_folder(source: epath.Path, destination: epath.Path) -> None:
    if is_remote(source):
        _copy_folder(source, destination)
        _remove_step(source)
    else:
        source.rename(destination)


def _copy_folder(source: epath.Path, destination: epath.Path) -> None:
    destination.mkdir(exist_ok=True)
    for name in sorted(_list_folder(source), key=lambda name: name == _COMMIT_FILE):  # The commit file goes last.
        if (source / name).is_dir():
            _copy_folder(source / name, destination / name)
        else:
            (source / name).copy(destination / name)


def _remove_step(folder: epath.Path) -> None:
    """Marks the folder as unfinished before deleting it, so that a kill cannot leave half a checkpoint."""
    (folder / _COMMIT_FILE).unlink(missing_ok=True)
    if _is_finished(folder):
        temporary = folder.parent / f"{folder.name}{_TEMPORARY}"
        temporary.rmtree(missing_ok=True)
        folder = folder.rename(temporary)
    folder.rmtree(missing_ok=True)


def _step_folder(root: epath.Path, step: int) -> epath.Path | None:
    return next((root / name for name in _folder_names(step) if _is_finished(root / name)), None)


def _folder_names(step: int) -> tuple[str, ...]:
    """The first of these folders that is finished holds the step."""
    return f"{_REPLACING}{step}", str(step)


def _step_numbers(root: epath.Path, prefix: str = "") -> list[int]:
    """The numbers of all entries that are named like a step, finished or not."""
    matches = (_STEP_NAME.fullmatch(name) for name in _list_folder(root) if name.startswith(prefix))
    return sorted({int(match[1]) for match in matches if match})


def _list_folder(folder: epath.Path) -> set[str]:
    """Raises if the listing fails. `is_dir` would return False instead, and an intact step would seem missing."""
    clear_listing_cache(folder)
    try:
        # A bucket may list the folder's placeholder object.
        return {path.name for path in folder.iterdir() if path != folder}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def _is_finished(folder: epath.Path) -> bool:
    """On a disk, a checkpoint that has lost some of its files still counts, so that it gets reported as damaged."""
    names = _list_folder(folder)
    if folder.name.endswith(_TEMPORARY) or not (names & _ORBAX_FILES or (names and names <= {*RUN_PARTS, _STATE})):
        return False
    return _COMMIT_FILE in names or orbax_step.is_path_finalized(folder)


def _is_unfinished(folder: epath.Path, parts: Collection[str]) -> bool:
    names = {name.removesuffix(_TEMPORARY) for name in _list_folder(folder)}
    return bool(names) and names <= {*parts, *_ORBAX_FILES} and not _is_finished(folder)
