"""What a training run's checkpoint holds, and how to get a model out of it.

Its parts are the trees `params`, `opt_state` and, where the run has them, `average`, `frozen`, `best`
and `loss_scale`; and the JSON record `run`, with the config, the tokenizer and the run's progress.
"""

import base64
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from transformer_jax.checkpoints.damage import is_damage
from transformer_jax.checkpoints.description import Bundle, describe, rebuild
from transformer_jax.checkpoints.migrate import FORMAT_VERSION, check_version, upgrade_run_record
from transformer_jax.checkpoints.model_folder import CONFIG, WEIGHTS, with_weights
from transformer_jax.checkpoints.run_layout import CHECKPOINTS, RECORD, RUN_MARKER, has_run_steps
from transformer_jax.checkpoints.steps import saved_steps
from transformer_jax.checkpoints.store import Checkpoint, DamagedCheckpoint
from transformer_jax.checkpoints.tensor_files import MEND, read_json
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike, as_path
from transformer_jax.model.variants.lora import combine
from transformer_jax.runtime import hosts

Result = TypeVar("Result")


def checkpoints_of(path: PathLike) -> str:
    """Where the checkpoints are, given a run folder or that place itself."""
    folder = as_path(path)
    marker = read_marker(folder)
    if marker and marker.get("checkpoints"):
        return marker["checkpoints"]
    if (folder / CHECKPOINTS).exists():
        return str(folder / CHECKPOINTS)
    if not marker and (folder / RUN_MARKER).exists():
        raise InputError(f"{folder / RUN_MARKER} is damaged; give the run's checkpoint.dir in place of its folder")
    return str(folder)


def read_marker(folder: Any) -> dict | None:
    """None if it is missing or damaged. It refuses a stranger's, and a newer format."""
    try:
        marker = read_json(folder / RUN_MARKER) if (folder / RUN_MARKER).exists() else None
    except InputError as error:
        if is_damage(error):
            return None
        raise
    if marker is not None:
        check_version(marker, str(folder / RUN_MARKER))
    return marker


def from_newest_sound(directory: str, use: Callable[[int | None], Result]) -> tuple[Result, dict[int, str]]:
    """`use(step)` for the last step in which it meets no damage, or `use(None)` if there is no step at all.

    Also returns the fault of each later step. With several hosts, all must call it, and all take the same step.
    """
    steps = saved_steps(directory)
    faults: dict[int, str] = {}
    if any(other != steps for other in hosts.from_each(steps)):
        raise InputError(f"the processes see different checkpoints in {directory}; all must share that folder")
    for step in reversed(steps):
        try:
            return use(step), faults
        except DamagedCheckpoint as error:
            faults[step] = error.fault
    if faults:
        raise InputError(
            f"{faults[steps[-1]]}, and no earlier one is sound; restore one from a copy, or choose a new output_dir "
            "(training.init_from can take the run's model along)"
        )
    return use(None), faults


def newest_sound_record(directory: str) -> dict:
    return from_newest_sound(directory, lambda step: read_record(Checkpoint(directory, step)))[0]


def new_record(bundle: Bundle, **entries: Any) -> dict:
    files = bundle.tokenizer.files() if bundle.tokenizer else {}
    return {
        "format_version": FORMAT_VERSION,
        "description": describe(bundle.model, bundle.tokenizer, bundle.decoding),
        "tokenizer_files": {name: base64.b64encode(content).decode() for name, content in files.items()},
        **entries,
    }


def require_record(checkpoint: Checkpoint) -> None:
    if checkpoint.has(RECORD):
        return
    fix = "restore_state reads those of save_state, and a run needs a checkpoint.dir of its own"
    if has_run_steps(checkpoint.path.parent):
        fix = "move that step to another folder, where restore_state can read it"
    raise InputError(f"{checkpoint.path} is not a training run's checkpoint; {fix}")


def read_record(checkpoint: Checkpoint) -> dict:
    require_record(checkpoint)
    record = checkpoint.read_json(RECORD)
    check_version(record, str(checkpoint.path))
    return upgrade_run_record(record)


def bundle_of(record: dict, origin: str) -> Bundle:
    """The record's model and tokenizer, still without variables."""
    return rebuild(record["description"], lambda name: base64.b64decode(record["tokenizer_files"][name]), origin)


def read_model(path: PathLike, step: int | None = None) -> Bundle:
    """The weights at `step`, averaged if that was on; with no step, the run's model. As NumPy arrays."""
    if (as_path(path) / WEIGHTS).exists() and not saved_steps(checkpoints_of(path)):
        raise InputError(f"{path} has weights but no {CONFIG}; {MEND}")
    checkpoint = Checkpoint(checkpoints_of(path), step)
    record = read_record(checkpoint)
    current = "average" if checkpoint.has("average") else "params"
    chosen = "best" if step is None and record["progress"]["best_is_model"] else current
    trees = checkpoint.read_to_host([chosen, "frozen"] if checkpoint.has("frozen") else [chosen])
    weights = flatten_dict(combine(trees[chosen], trees.get("frozen")), sep="/")
    return with_weights(bundle_of(record, str(checkpoint.path)), weights, str(checkpoint.path))


def average_checkpoints(path: PathLike, last: int | None = None) -> tuple[Bundle, list[int]]:
    """The mean of the weights in the `last` checkpoints, or in all, and the steps that it took."""
    steps = saved_steps(checkpoints_of(path))
    if not steps or (last is not None and not 1 <= last <= len(steps)):
        raise InputError(f"{path} has {len(steps)} checkpoints, so it cannot average {last or 'any'}")
    steps, total = steps[-(last or 0) :], None
    for step in steps:
        bundle = read_model(path, step)
        share = jax.tree.map(lambda weight: weight.astype(np.float64) / len(steps), bundle.variables)
        total = share if total is None else jax.tree.map(np.add, total, share)
    return bundle._replace(variables=jax.tree.map(lambda weight: weight.astype(np.float32), total)), steps
