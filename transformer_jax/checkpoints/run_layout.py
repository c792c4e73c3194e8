"""The names in a run folder, and how to recognize a run by its files.

This is separate from `run_folder` so that loading and saving a model need not import Orbax, which is slow.
"""

from pathlib import Path

from transformer_jax.checkpoints.checksums import is_damage
from transformer_jax.checkpoints.migrate import check_version
from transformer_jax.checkpoints.tensor_files import read_json
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, PathLike, as_path

RUN_MARKER, CHECKPOINTS, MODEL = "run.json", "checkpoints", "model"
RECORD = "run"  # The JSON part of a checkpoint. `train` writes it, and `save_state` does not.
ORBAX_METADATA = "_CHECKPOINT_METADATA"  # In each checkpoint. It lists the parts, and holds our checksums.


def is_run(folder: AnyPath) -> bool:
    return "format_version" in _unchecked_marker(folder) or has_run_steps(folder / CHECKPOINTS)


def has_run_steps(folder: AnyPath) -> bool:
    """Whether `folder` directly contains a checkpoint that `train` wrote."""
    try:
        steps = (step for step in (folder.iterdir() if folder.is_dir() else ()) if step.name.isdigit())
        return any((step / RECORD).is_dir() and (step / ORBAX_METADATA).exists() for step in steps)
    except PermissionError:  # For example a cluster's /scratch, with a numbered folder for each user's job.
        return False


def has_trained_weights(folder: AnyPath) -> bool:
    """Whether `folder` is a run that has saved something, or a run's checkpoint directory."""
    if not is_run(folder):
        return has_run_steps(folder)
    has_external_checkpoints = bool(_unchecked_marker(folder).get(CHECKPOINTS))
    return (folder / MODEL).exists() or has_external_checkpoints or has_run_steps(folder / CHECKPOINTS)


def checkpoint_dir_of(path: PathLike) -> str:
    """The checkpoint directory of a run folder. Given a checkpoint directory, it returns that."""
    folder = as_path(path)
    marker = read_marker(folder)
    if marker and marker.get(CHECKPOINTS):
        return marker[CHECKPOINTS]
    if (folder / CHECKPOINTS).exists():
        return str(folder / CHECKPOINTS)
    if not marker and (folder / RUN_MARKER).exists():
        raise InputError(f"{folder / RUN_MARKER} is damaged; give the run's checkpoint.dir in place of its folder")
    return str(folder)


def read_marker(folder: AnyPath) -> dict | None:
    """The contents of `run.json`, or None if it is missing or damaged. Another tool's or a newer format is refused."""
    if not (folder / RUN_MARKER).exists():
        return None
    try:
        marker = read_json(folder / RUN_MARKER)
    except InputError as error:
        if is_damage(error):
            return None
        raise
    check_version(marker, str(folder / RUN_MARKER))
    return marker


def require_outside_runs(folder: AnyPath) -> None:
    """A model saved in a run would hide the run's newer weights, or be deleted with an old checkpoint."""
    real = folder.resolve() if isinstance(folder, Path) else folder
    # The first three parts of a remote path are its scheme and its bucket.
    ancestors = [path for path in (real, *real.parents) if isinstance(path, Path) or len(path.parts) > 3]
    in_checkpoints = any(
        (path.name == CHECKPOINTS and is_run(path.parent)) or (path.name.isdigit() and has_run_steps(path.parent))
        for path in ancestors
    )
    if in_checkpoints or has_run_steps(real):
        raise InputError(f"{folder} is among a training run's checkpoints; save the model to another folder")
    if is_run(real):
        raise InputError(f"{folder} is a training run; save the model to another folder, such as {folder / 'final'}")


def _unchecked_marker(folder: AnyPath) -> dict:
    try:
        return read_json(folder / RUN_MARKER)
    except InputError:
        return {}
