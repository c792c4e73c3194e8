"""What a training run's checkpoint holds, and how to get a model out of it.

Its parts are the trees `params`, `opt_state` and, where the run has them, `average`, `frozen` and
`best`; and the JSON record `run`, with the config, the tokenizer and the run's progress.
"""

import base64
import os
from typing import Any

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from transformer_jax.checkpoints.description import FORMAT_VERSION, Bundle, check_version, describe, rebuild
from transformer_jax.checkpoints.model_folder import with_weights
from transformer_jax.checkpoints.store import Checkpoint, saved_steps
from transformer_jax.checkpoints.tensor_files import read_json
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike
from transformer_jax.model.variants.lora import combine

RECORD = "run"
RUN_MARKER = "run.json"


def checkpoints_of(path: PathLike) -> str:
    """Where the checkpoints are, given a run folder or that place itself."""
    folder = epath.Path(os.fspath(path))
    if (folder / RUN_MARKER).exists():
        marker = read_json(folder / RUN_MARKER)
        check_version(marker, str(folder / RUN_MARKER))
        if marker.get("checkpoints"):
            return marker["checkpoints"]
    return str(folder / "checkpoints" if (folder / "checkpoints").exists() else folder)


def new_record(bundle: Bundle, **entries: Any) -> dict:
    files = bundle.tokenizer.files() if bundle.tokenizer else {}
    return {
        "format_version": FORMAT_VERSION,
        "description": describe(bundle.model, bundle.tokenizer, bundle.decoding),
        "tokenizer_files": {name: base64.b64encode(content).decode() for name, content in files.items()},
        **entries,
    }


def read_record(checkpoint: Checkpoint) -> dict:
    if not checkpoint.has(RECORD):
        raise InputError(
            f"{checkpoint.path} is not a training run's checkpoint; restore_state reads those of save_state"
        )
    record = checkpoint.read_json(RECORD)
    check_version(record, str(checkpoint.path))
    return record


def bundle_of(record: dict, origin: str) -> Bundle:
    """The record's model and tokenizer, still without variables."""
    return rebuild(record["description"], lambda name: base64.b64decode(record["tokenizer_files"][name]), origin)


def read_model(path: PathLike, step: int | None = None) -> Bundle:
    """The weights at `step`, averaged if that was on; with no step, the run's model. As NumPy arrays."""
    checkpoint = Checkpoint(checkpoints_of(path), step)
    record = read_record(checkpoint)
    current = "average" if checkpoint.has("average") else "params"
    chosen = "best" if step is None and record["progress"]["best_is_model"] else current
    parts = [part for part in (chosen, "frozen") if checkpoint.has(part)]
    like = {
        part: jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), checkpoint.shapes(part)) for part in parts
    }
    trees = checkpoint.read_trees(like)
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
