"""Claiming a run folder and writing to it, so that no second trainer, stranger's file or damage gets in the way."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock
import yaml
from etils import epath

from transformer_jax.checkpoints import model_folder, steps
from transformer_jax.checkpoints.damage import is_damage
from transformer_jax.checkpoints.description import Bundle
from transformer_jax.checkpoints.migrate import FORMAT_VERSION
from transformer_jax.checkpoints.run_checkpoints import read_marker, require_record
from transformer_jax.checkpoints.run_layout import CHECKPOINTS, MODEL, RUN_MARKER, has_run_steps
from transformer_jax.checkpoints.steps import saved_steps
from transformer_jax.checkpoints.store import Checkpoint, DamagedCheckpoint
from transformer_jax.checkpoints.tensor_files import MEND
from transformer_jax.data.tokenizers.learned import FILE_NAME
from transformer_jax.errors import InputError
from transformer_jax.files import as_path, is_remote, write_whole
from transformer_jax.progress import log
from transformer_jax.runtime import hosts

METRICS = "metrics.jsonl"
_CONFIG = "config.yaml"


@contextlib.contextmanager
def claimed(folder: Path, checkpoint_dir: str) -> Iterator[None]:
    """With several hosts, all must call it."""
    steps.require_supported(checkpoint_dir)
    with contextlib.ExitStack() as locks:

        def claim() -> None:
            require_usable(folder, checkpoint_dir)
            is_new = not folder.exists()
            locks.enter_context(_lock(folder / ".lock", folder))
            if is_new:
                locks.callback(_remove_if_unused, folder)
            if not is_remote(checkpoint_dir):
                store = Path(checkpoint_dir).expanduser().resolve()
                locks.enter_context(_lock(store.with_name(f".{store.name}.lock"), store))

        hosts.on_the_leader(claim)
        yield


def require_usable(folder: Path, checkpoint_dir: str | None = None) -> None:
    if folder.is_file():
        raise InputError(f"output_dir {folder} is a file")
    # Checkpoints stand in for a marker that is lost; those from elsewhere, only for one that is damaged.
    root = checkpoint_dir if checkpoint_dir and (folder / RUN_MARKER).exists() else folder / CHECKPOINTS
    if read_marker(folder) or has_run_steps(as_path(root)):
        return
    _refuse_to_replace(folder, (RUN_MARKER, _CONFIG, METRICS, MODEL, FILE_NAME))


def _refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    if taken := [name for name in names if (folder / name).exists()]:
        raise InputError(f"output_dir {folder} is not a run, and training would replace its {taken[0]}; choose another")


def _remove_if_unused(folder: Path) -> None:
    if folder.is_dir() and all(path.name.endswith(".lock") for path in folder.iterdir()):
        shutil.rmtree(folder)


def _lock(path: Path, guarded: Path) -> contextlib.AbstractContextManager:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The system releases the lock when its holder dies, so a killed run never blocks the next.
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"another trainer is running in {guarded}; stop it, or choose another folder") from error
    except OSError as error:
        raise InputError(f"cannot write to {guarded}: {error.strerror}") from error


def refuse_to_replace_a_model(folder: Path, checkpoint_dir: str) -> None:
    """For a run that found no checkpoint. A model is written only after one, so they must have gone missing."""
    if hosts.leader_says((folder / MODEL).exists()):
        raise InputError(
            f"{folder} has a trained model, but {checkpoint_dir} has no checkpoint to resume from; "
            "set checkpoint.dir to where they are, or choose a new output_dir"
        )


def refuse_taken_step_numbers(checkpoint_dir: str, step: int, max_steps: int) -> None:
    """A signal can make the run save at any step."""
    root = steps.absolute(checkpoint_dir)
    if taken := [number for number in steps.foreign_numbers(root, steps.RUN_PARTS) if step < number <= max_steps]:
        raise InputError(
            f"{root / str(taken[0])} is not a checkpoint, and the run may save that step there; move it away"
        )


def write_setup(folder: Path, settings: dict, files: Mapping[str, bytes]) -> None:
    """Writes what does not change during a run: the resolved config, and `files` such as the tokenizer's."""
    if not ((folder / RUN_MARKER).exists() or has_run_steps(folder / CHECKPOINTS)):
        _refuse_to_replace(folder, (name for name in files if not _holds(folder / name, files[name])))
    marker = {"format_version": FORMAT_VERSION, "checkpoints": settings["checkpoint"]["dir"]}
    write_whole(folder / RUN_MARKER, json.dumps(marker).encode())
    write_whole(folder / _CONFIG, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())
    for name, content in files.items():
        if "/" in name and (folder / name).parent.is_symlink():  # It may point at any folder.
            (folder / name).parent.unlink()
        write_whole(folder / name, content)


def has_whole_setup(folder: Path, files: Mapping[str, bytes]) -> bool:
    try:
        has_config = isinstance(yaml.safe_load((folder / _CONFIG).read_bytes()), dict)
        return has_config and bool(read_marker(folder)) and all(_holds(folder / name, files[name]) for name in files)
    except (FileNotFoundError, yaml.YAMLError):
        return False


def _holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.read_bytes() == content


def has_model_files(folder: Path) -> bool:
    return hosts.leader_says(all((folder / MODEL / n).exists() for n in (model_folder.CONFIG, model_folder.WEIGHTS)))


def save_model(folder: Path, bundle: Bundle) -> None:
    """With several hosts, all must call it, and all fail if the first does."""
    if not hosts.on_the_leader(lambda: model_folder.is_replaceable(folder / MODEL)):
        set_aside_a_damaged_model(folder)
    failure = None
    try:
        model_folder.save(folder / MODEL, *bundle)
    except (InputError, OSError) as error:
        failure = error
    if reason := hosts.any_reason(str(failure) if failure else None):
        raise OSError(f"cannot write {folder / MODEL}: {reason}") from failure


def set_aside_a_damaged_model(folder: Path) -> None:
    def set_aside() -> None:
        try:
            if (folder / MODEL).exists():
                model_folder.read_model_folder(folder / MODEL)
        except InputError as error:
            if not is_damage(error):
                raise OSError(str(error)) from error
            _set_aside(steps.absolute(folder / MODEL), str(error).removesuffix(f"; {MEND}"))

    hosts.on_the_leader(set_aside)


def set_aside_steps(checkpoint_dir: str, faults: dict[int, str]) -> None:
    """Those with `faults`, and those that cannot be opened. Every host must call it.

    It refuses checkpoints that no run wrote, which would be deleted as they grow old.
    """
    root, faults = steps.absolute(checkpoint_dir), dict(faults)
    for step in sorted(set(saved_steps(root)) - faults.keys()):
        try:
            require_record(Checkpoint(root, step))
        except DamagedCheckpoint as error:
            faults[step] = error.fault

    def set_aside() -> None:
        for step, fault in faults.items():
            steps.recover(root, step, steps.RUN_PARTS)
            _set_aside(root / str(step), fault)

    hosts.on_the_leader(set_aside)


def _set_aside(path: epath.Path, fault: str) -> None:
    names = (f"damaged-{path.name}" + f"-{number}" * (number > 1) for number in itertools.count(1))
    place = next(path.parent / name for name in names if not (path.parent / name).exists())
    steps.move(path, place)
    log.warning("%s; it is set aside as %s", fault, place)
