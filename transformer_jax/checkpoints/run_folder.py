"""Claiming a run folder and writing to it, so that no second trainer, stranger's file or damage gets in the way."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import yaml
from etils import epath

from transformer_jax.checkpoints import model_folder
from transformer_jax.checkpoints.description import FORMAT_VERSION, Bundle
from transformer_jax.checkpoints.run_checkpoints import RUN_MARKER, read_marker
from transformer_jax.checkpoints.store import Checkpoint, DamagedCheckpoint, saved_steps
from transformer_jax.checkpoints.tensor_files import MEND
from transformer_jax.data.tokenizers.learned import FILE_NAME
from transformer_jax.errors import InputError
from transformer_jax.files import write_whole
from transformer_jax.progress import log
from transformer_jax.runtime import hosts

MODEL, METRICS = "model", "metrics.jsonl"
_CONFIG = "config.yaml"


@contextlib.contextmanager
def claimed(folder: Path, checkpoint_dir: str) -> Iterator[None]:
    if not hosts.is_leader():
        yield
        return
    require_usable(folder, checkpoint_dir)
    with contextlib.ExitStack() as locks:
        is_new = not folder.exists()
        locks.enter_context(_lock(folder / ".lock", folder))
        if is_new:
            locks.callback(_remove_if_unused, folder)
        if "://" not in checkpoint_dir:
            store = Path(checkpoint_dir).expanduser().resolve()
            locks.enter_context(_lock(store.with_name(f".{store.name}.lock"), store))
        yield


def require_usable(folder: Path, checkpoint_dir: str | None = None) -> None:
    if folder.is_file():
        raise InputError(f"output_dir {folder} is a file")
    # Checkpoints stand in for a marker that is lost; those from elsewhere, only for one that is damaged.
    own = checkpoint_dir if checkpoint_dir and (folder / RUN_MARKER).exists() else folder / "checkpoints"
    if read_marker(folder) or saved_steps(own):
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


def write_setup(folder: Path, settings: dict, bundle: Bundle) -> None:
    """Writes what does not change during a run: the resolved config and the tokenizer."""
    if not hosts.is_leader():
        return
    files = bundle.tokenizer.files() if bundle.tokenizer else {}
    if not ((folder / RUN_MARKER).exists() or saved_steps(folder / "checkpoints")):
        _refuse_to_replace(folder, (name for name in files if not _holds(folder / name, files[name])))
    marker = {"format_version": FORMAT_VERSION, "checkpoints": settings["checkpoint"]["dir"]}
    write_whole(folder / RUN_MARKER, json.dumps(marker).encode())
    write_whole(folder / _CONFIG, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())
    for name, content in files.items():
        write_whole(folder / name, content)


def has_whole_setup(folder: Path, bundle: Bundle) -> bool:
    files = bundle.tokenizer.files() if bundle.tokenizer else {}
    try:
        has_config = isinstance(yaml.safe_load((folder / _CONFIG).read_bytes()), dict)
        return has_config and bool(read_marker(folder)) and all(_holds(folder / name, files[name]) for name in files)
    except (OSError, yaml.YAMLError):
        return False


def _holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.read_bytes() == content


def has_model_files(folder: Path) -> bool:
    return hosts.leader_says(all((folder / MODEL / n).exists() for n in (model_folder.CONFIG, model_folder.WEIGHTS)))


def save_model(folder: Path, bundle: Bundle) -> None:
    """With several hosts, all must call it, and all fail if the first does."""
    with _together():
        if hosts.is_leader() and not model_folder.is_replaceable(folder / MODEL):
            _set_aside(folder / MODEL, f"{folder / MODEL} is not a whole model folder")
    with _together():
        model_folder.save(folder / MODEL, *bundle)


def set_aside_a_damaged_model(folder: Path) -> None:
    with _together():
        try:
            if hosts.is_leader() and (folder / MODEL).exists():
                model_folder.read_model_folder(folder / MODEL)
        except InputError as error:
            _set_aside(folder / MODEL, str(error).removesuffix(f"; {MEND}"))


def set_aside_steps(checkpoint_dir: str, faults: dict[int, str]) -> None:
    """Those with `faults`, and those that cannot be opened: all would block saves. Every host must call it."""
    for step in sorted(set(saved_steps(checkpoint_dir)) - faults.keys()):
        try:
            Checkpoint(checkpoint_dir, step)
        except DamagedCheckpoint as error:
            faults = faults | {step: error.fault}
    with _together():
        for step, fault in faults.items() if hosts.is_leader() else ():
            _set_aside(epath.Path(checkpoint_dir).expanduser() / str(step), fault)


def _set_aside(path: Any, fault: str) -> None:
    names = (f"damaged-{path.name}" + f"-{number}" * (number > 1) for number in itertools.count(1))
    place = next(path.parent / name for name in names if not (path.parent / name).exists())
    path.rename(place)
    log.warning("%s; it is set aside as %s", fault, place)


@contextlib.contextmanager
def _together() -> Iterator[None]:
    """Every host waits for the others at its end, and fails if one could not write."""
    failure = None
    try:
        yield
    except OSError as error:
        failure = error
    if reason := hosts.any_reason(str(failure) if failure else None):
        raise failure or OSError(f"cannot write to the run: {reason}")
