"""Reading and writing numbered checkpoints with Orbax, on a disk or in a bucket."""

import concurrent.futures
import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from transformer_jax.checkpoints import steps
from transformer_jax.checkpoints.checksums import Checksums, checksums, dtype_of, first_difference, is_key, path_name
from transformer_jax.checkpoints.damage import describe_error, is_damage
from transformer_jax.checkpoints.run_layout import CHECKPOINTS, RECORD, is_run
from transformer_jax.checkpoints.shapes import check_tensors, shapes_by_path
from transformer_jax.checkpoints.steps import METADATA, RUN_PARTS, saved_steps
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.ops.scanned_weights import stack_layers_like, unstack_layers
from transformer_jax.runtime import hosts
from transformer_jax.runtime.axis_types import with_devices

Tree = TypeVar("Tree")


class DamagedCheckpoint(InputError):
    """`fault` is the message without its mend."""

    def __init__(self, fault: str, mend: str = "") -> None:
        super().__init__(fault + mend)
        self.fault = fault


def save_state(directory: PathLike, step: int, state: Any, *, overwrite: bool = False) -> None:
    """Writes any tree of arrays as checkpoint `step`, whole or not at all. With several hosts, all must call it."""
    root, step = steps.absolute(directory), int(step)
    if step < 0:
        raise InputError(f"step must not be negative, but is {step}")
    steps.require_supported(directory)
    if hosts.on_the_leader(lambda: _is_of_a_run(root)):
        raise InputError(f"{directory} holds the checkpoints of a training run; choose another folder")
    if hosts.leader_says(bool(steps.folder_of(root, step))):
        if not overwrite:
            raise InputError(f"{directory} already has step {step}; pass overwrite=True to replace it")
        with contextlib.suppress(DamagedCheckpoint):
            if not Checkpoint(root, step).has("state"):
                raise InputError(f"save_state did not write step {step} of {directory}; choose another folder")
    # Orbax refuses NumPy's scalars, and cannot read Python's truth values back.
    state = jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, np.generic | bool) else leaf, state)
    response = _start_saving(root, step, {"state": {"tree": state}})
    with _writing(root, step):
        response.result()
    hosts.on_the_leader(lambda: steps.recover_all(root, ["state"], only_overwrites=True))


def _is_of_a_run(root: epath.Path) -> bool:
    """The two kinds of steps never mix, so the last one tells. In a bucket, each look at another is a request."""
    last = steps.last_folder(root)
    return (last / RECORD).is_dir() if last else root.name == CHECKPOINTS and is_run(root.parent)


def restore_state(directory: PathLike, like: Tree, step: int | None = None) -> Tree:
    """The latest checkpoint, or that of `step`, with the structure, dtypes and shardings of `like`.

    `like` may hold `jax.ShapeDtypeStruct`s, may lie on other devices than the saved tree did, and may have
    its layers scanned or unrolled, whichever that tree had. A damaged checkpoint is refused.
    """
    checkpoint, tree = Checkpoint(directory, step), {"tree": with_devices(like)}
    _require_same_loss_scaling(checkpoint, tree)
    return checkpoint.read_trees({"state": tree})["state"]["tree"]


def _require_same_loss_scaling(checkpoint: "Checkpoint", like: Any) -> None:
    """A `TrainState` has a loss scale only if it was created for float16."""
    saved, wanted = (
        any(path.endswith("/loss_scale/scale") for path in shapes_by_path(tree))
        for tree in (checkpoint.shapes("state"), like)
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


class Checkpoint:
    """One saved step, for reading. It consists of named parts: trees of arrays, or JSON.

    What is read is compared with its checksums, unless version 0.1.0 saved it without any. With several hosts, all must
    make the same calls, and all fail if one does.
    """

    def __init__(self, directory: PathLike, step: int | None = None) -> None:
        steps.require_supported(directory)
        root = steps.absolute(directory)
        number = max(saved_steps(root), default=0) if step is None else int(step)
        if not (path := steps.folder_of(root, number)):
            if saved := ", ".join(map(str, saved_steps(root))):
                raise InputError(f"{directory} has no step {step}; it has {saved}")
            raise InputError(f"{directory} holds no checkpoint")
        self.step, self.path = number, path
        self._shapes: dict[str, Any] = {}
        self.parts, self.checksums = self._read(METADATA, self._parts_and_checksums)
        if self.checksums and sorted(self.checksums) != self.parts:
            raise self._damaged("it lists other parts than were saved")

    def _parts_and_checksums(self) -> tuple[list[str], dict[str, Checksums]]:
        metadata = json.loads((self.path / METADATA).read_bytes())
        parts, custom = sorted(metadata["item_handlers"] or ()), metadata.get("custom_metadata")
        is_ours = custom and {"run", "state"} & set(parts)
        return parts, dict(custom["checksums"]) if is_ours else {}

    def has(self, part: str) -> bool:
        return part in self.parts

    def read_json(self, part: str) -> Any:
        content = self._read(part, lambda: ocp.load_checkpointables(self.path, {part: None})[part])
        self._verify(part, content)
        return content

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

    def read_trees(self, like: dict[str, Any]) -> dict[str, Any]:
        like = jax.tree.map(_target, like)
        unrolled = unstack_layers(like)
        for part, tree in unrolled.items():
            stored = jax.tree.map(
                lambda leaf: jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf, tree
            )
            check_tensors(shapes_by_path(self.shapes(part)), shapes_by_path(stored), str(self.path / part))
        targets = self._read(METADATA, lambda: {part: self._in_saved_dtypes(part, unrolled[part]) for part in like})
        trees = self._read(", ".join(like), lambda: ocp.load_checkpointables(self.path, targets))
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

    def _read(self, what: str, read: Callable[[], Tree]) -> Tree:
        """A second try follows a failure, because Orbax reports some passing ones as a missing file."""
        # Orbax's own barrier would wait for a host that has failed.
        context, failure = ocp.Context(), None
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.primary_host = jax.process_index()
        _ignore_abandoned_work()
        # All hosts try again together. Orbax numbers its operations, and a save waits for the same number in each.
        for _ in range(2):
            try:
                with context:
                    result, failure = read(), None
            except Exception as error:  # Orbax and TensorStore raise many types, the base one too.
                failure = error
            if not (reason := hosts.any_reason(describe_error(failure) if failure else None)):
                return result
        if hosts.largest(failure is not None and not is_damage(failure)):
            raise InputError(f"cannot read the checkpoint {self.path}: {reason}; nothing was changed") from failure
        raise self._damaged(f"a file of {what} is missing, cut off or changed ({reason})") from failure

    def _damaged(self, fault: str) -> DamagedCheckpoint:
        before = max((step for step in saved_steps(self.path.parent) if step < self.step), default=None)
        mend = "; restore it from a copy" + ("" if before is None else f", or take step {before}")
        return DamagedCheckpoint(f"the checkpoint {self.path} is damaged: {fault}", mend)


class CheckpointWriter:
    """Saves a run's steps in the background, and keeps the last `keep`. A step counts only once it is whole.

    It deletes only the steps that were there when it was made, and those that it has saved.
    """

    def __init__(self, directory: PathLike, keep: int) -> None:
        self._root, self._keep = steps.absolute(directory), keep
        self._background = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._saving: tuple[int, concurrent.futures.Future] | None = None
        with _writing(self._root):
            hosts.on_the_leader(lambda: steps.recover_all(self._root, RUN_PARTS))
            self._steps = set(saved_steps(self._root))

    def save(self, step: int, parts: dict[str, Any], also_keep: Collection[int] = ()) -> None:
        """Returns once the arrays are copied, so they may be donated at once. It replaces a `step` that exists."""
        self.wait()
        # A bucket has no lock, and a run that has not saved yet has left no sign in it.
        if others := hosts.on_the_leader(lambda: steps.other_steps(self._root, self._steps)):
            raise InputError(
                f"another run has saved step {others[0]} to {self._root}; give each its own checkpoint.dir"
            )
        with _writing(self._root, step):
            response = _start_saving(self._root, step, parts)
        saved = sorted(self._steps | {step})
        self._steps = {*saved[-self._keep :], *(number for number in saved if number in also_keep)}
        self._saving = step, self._background.submit(self._finish, response, step, set(saved) - self._steps)

    def _finish(self, response: Any, step: int, outdated: set[int]) -> None:
        response.result()
        if hosts.is_leader():
            steps.recover(self._root, step, RUN_PARTS)
            for folder in filter(None, (steps.folder_of(self._root, number) for number in outdated)):
                steps.remove(folder)

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            step, future = saving
            with _writing(self._root, step):
                future.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._background.shutdown(wait=False)
        # A save waits for every process, and after a failure some may be gone.
        if failure is None or jax.process_count() == 1:
            self.wait()
        if failure is None:
            hosts.largest(0)  # No host reads a step before the leader has put it in place.


@contextlib.contextmanager
def _writing(root: epath.Path, step: int | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A full disk comes as a ValueError, or as a group of them.
        what = "a checkpoint" if step is None else f"step {step}"
        raise OSError(f"cannot save {what} to {root}: {describe_error(error)}; earlier steps are unchanged") from error


def _ignore_abandoned_work() -> None:
    """When one array fails, Orbax closes its event loop, and each array that was still under way prints a traceback.

    Those come from TensorStore's threads and the garbage collector, at any later time, so the filter stays.
    """
    report = sys.unraisablehook

    def hook(event: Any) -> None:
        is_callback = event.object is None and repr(event.exc_value) == "RuntimeError('Event loop is closed')"
        if not (is_callback or (inspect.iscoroutine(event.object) and "/orbax/" in event.object.cr_code.co_filename)):
            report(event)

    if getattr(report, "__module__", None) != __name__:
        sys.unraisablehook = hook


def _start_saving(root: epath.Path, step: int, parts: dict[str, Any]) -> Any:
    """Orbax's own overwrite would delete a checkpoint before it writes the one that replaces it."""
    name = hosts.on_the_leader(lambda: steps.place_to_write(root, step, parts).name)
    parts, context = unstack_layers(parts), ocp.Context()
    # A GPU's replicas of an array can differ in their last bits, so only the one in the checksum may be written.
    context.array.saving.use_replica_parallel = False
    # JAX keeps the host copy that the checksums read. Orbax then writes that one, and makes no second.
    context.array.saving.enable_pinned_host_transfer = False
    metadata = {"checksums": {part: checksums(tree) for part, tree in parts.items()}}
    _ignore_abandoned_work()
    with context:
        return ocp.save_checkpointables_async(root / name, parts, custom_metadata=metadata)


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
