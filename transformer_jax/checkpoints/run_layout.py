"""Telling a training run's folders from others by their files, without importing Orbax."""

from pathlib import Path

from transformer_jax.checkpoints.tensor_files import read_json
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath

RUN_MARKER, CHECKPOINTS, MODEL = "run.json", "checkpoints", "model"
RECORD = "run"  # The part of a checkpoint that `train` writes and `save_state` does not.
_ORBAX_METADATA = "_CHECKPOINT_METADATA"


def is_run(folder: AnyPath) -> bool:
    return "format_version" in _marker(folder) or has_run_steps(folder / CHECKPOINTS)


def has_trained_weights(folder: AnyPath) -> bool:
    """Whether it is a run that has saved something, or a run's checkpoints."""
    if is_run(folder):
        return (
            (folder / MODEL).exists() or bool(_marker(folder).get(CHECKPOINTS)) or has_run_steps(folder / CHECKPOINTS)
        )
    return has_run_steps(folder)


def require_outside_runs(folder: AnyPath) -> None:
    """A model there would hide the run's newer weights, or be deleted with an old checkpoint."""
    real = folder.resolve() if isinstance(folder, Path) else folder
    places = [place for place in (real, *real.parents) if isinstance(place, Path) or len(place.parts) > 3]  # No bucket.
    in_checkpoints = any(
        (place.name == CHECKPOINTS and is_run(place.parent)) or (place.name.isdigit() and has_run_steps(place.parent))
        for place in places
    )
    if in_checkpoints or has_run_steps(real):
        raise InputError(f"{folder} is among a training run's checkpoints; save the model to another folder")
    if is_run(real):
        raise InputError(f"{folder} is a training run; save the model to another folder, such as {folder / 'final'}")


def _marker(folder: AnyPath) -> dict:
    try:
        return read_json(folder / RUN_MARKER)
    except InputError:
        return {}


def has_run_steps(folder: AnyPath) -> bool:
    try:
        steps = (step for step in (folder.iterdir() if folder.is_dir() else ()) if step.name.isdigit())
        return any((step / RECORD).is_dir() and (step / _ORBAX_METADATA).exists() for step in steps)
    except PermissionError:  # Such as a cluster's /scratch, with a numbered folder for each user's job.
        return False
