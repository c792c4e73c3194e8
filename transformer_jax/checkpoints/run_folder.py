"""Claiming a run folder, so that neither a second trainer nor a stranger's files get in the way."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import yaml

from transformer_jax.checkpoints.description import FORMAT_VERSION, Bundle
from transformer_jax.checkpoints.run_checkpoints import RUN_MARKER, checkpoints_of
from transformer_jax.data.tokenizers.learned import FILE_NAME
from transformer_jax.errors import InputError
from transformer_jax.files import write_whole
from transformer_jax.runtime import hosts

MODEL, METRICS = "model", "metrics.jsonl"
_CONFIG = "config.yaml"


@contextlib.contextmanager
def claimed(folder: Path, checkpoint_dir: str) -> Iterator[None]:
    if not hosts.is_leader():
        yield
        return
    require_usable(folder)
    with contextlib.ExitStack() as locks:
        is_new = not folder.exists()
        locks.enter_context(_lock(folder / ".lock", folder))
        if is_new:
            locks.callback(_remove_if_unused, folder)
        if "://" not in checkpoint_dir:
            store = Path(checkpoint_dir).expanduser().resolve()
            locks.enter_context(_lock(store.with_name(f".{store.name}.lock"), store))
        yield


def require_usable(folder: Path) -> None:
    if folder.is_file():
        raise InputError(f"output_dir {folder} is a file")
    if (folder / RUN_MARKER).exists():
        checkpoints_of(folder)  # It refuses a newer format.
    elif taken := [name for name in (_CONFIG, METRICS, MODEL, FILE_NAME) if (folder / name).exists()]:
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
    marker = {"format_version": FORMAT_VERSION, "checkpoints": settings["checkpoint"]["dir"]}
    write_whole(folder / RUN_MARKER, json.dumps(marker).encode())
    write_whole(folder / _CONFIG, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())
    for name, content in (bundle.tokenizer.files() if bundle.tokenizer else {}).items():
        write_whole(folder / name, content)
