"""A training run's folder: reading its checkpoints, locking it, and writing to it without losing anyone's files.

A run's checkpoint has the parts `params` and `opt_state`; `average`, `frozen`, `best` and `loss_scale` if the run uses
them; and the JSON record `run`, which holds the config, the tokenizer and the progress.

With several hosts, all must call the functions that use `hosts` or read a `Checkpoint`.
"""

import base64
import contextlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import filelock
import jax
import numpy as np
import yaml
from etils import epath
from flax.traverse_util import flatten_dict

from transformer_jax.checkpoints import model_folder, store
from transformer_jax.checkpoints.checksums import is_damage
from transformer_jax.checkpoints.description import Bundle, describe, rebuild
from transformer_jax.checkpoints.migrate import FORMAT_VERSION, check_version, upgrade_run_record
from transformer_jax.checkpoints.run_layout import (
    CHECKPOINTS,
    MODEL,
    RECORD,
    RUN_MARKER,
    checkpoint_dir_of,
    has_run_steps,
    has_trained_weights,
    read_marker,
)
from transformer_jax.checkpoints.store import Checkpoint, DamagedCheckpoint
from transformer_jax.checkpoints.tensor_files import HOW_TO_REPAIR, read_json
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import FILE_NAME
from transformer_jax.errors import InputError
from transformer_jax.files import PathLike, as_path, clear_listing_cache, is_remote, write_atomically
from transformer_jax.model.variants.encoders import encoder_of, is_encoder_weight
from transformer_jax.model.variants.lora import combine
from transformer_jax.progress import log
from transformer_jax.runtime import hosts

Result = TypeVar("Result")

METRICS, OWNER_FILE = "metrics.jsonl", "transformer-jax-owner.json"
_CONFIG = "config.yaml"


# The run record, and the model in a checkpoint.


def new_record(bundle: Bundle, **entries: Any) -> dict:
    files = bundle.tokenizer.files() if bundle.tokenizer else {}
    return {
        "format_version": FORMAT_VERSION,
        "description": describe(bundle.model, bundle.tokenizer, bundle.decoding),
        "tokenizer_files": {name: base64.b64encode(content).decode() for name, content in files.items()},
        **entries,
    }


def read_record(checkpoint: Checkpoint) -> dict:
    _require_record(checkpoint)
    record = checkpoint.read_json(RECORD)
    check_version(record, str(checkpoint.path))
    return upgrade_run_record(record)


def bundle_of(record: dict, origin: str) -> Bundle:
    """The record's model and tokenizer, without variables."""
    return rebuild(record["description"], lambda name: base64.b64decode(record["tokenizer_files"][name]), origin)


def read_model(path: PathLike, step: int | None = None, encoder_only: bool = False) -> Bundle:
    """The run's best model, or the model at `step`, with NumPy weights. They are the EMA, if the run kept one."""
    return _read_weights(*_open_step(path, step), encoder_only)[0]


class LoraRun(NamedTuple):
    """A run's merged model, the factors and other weights that it trained, by path, and its settings for them."""

    bundle: Bundle
    trained: dict[str, np.ndarray]
    rank: int
    alpha: float
    init_from: str


def read_lora_run(path: PathLike, step: int | None = None) -> LoraRun:
    """As `read_model`. Only checkpoints hold the factors; in a model folder they are merged."""
    if not has_trained_weights(as_path(path)):
        raise InputError(f"{path} is not a run; only a run's checkpoints hold LoRA factors that are not yet merged")
    checkpoint, record, part = _open_step(path, step)
    training = record["config"]["training"]
    if not (lora := training.get("lora")):
        raise InputError(f"{path} was trained without training.lora, so it has no adapter")
    bundle, trained = _read_weights(checkpoint, record, part)
    return LoraRun(bundle, flatten_dict(trained, sep="/"), lora["rank"], lora["alpha"], training["init_from"])


def _open_step(path: PathLike, step: int | None) -> tuple[Checkpoint, dict, str]:
    """The checkpoint, its record, and the name of the part that holds the model's trained weights."""
    directory = checkpoint_dir_of(path)
    if (as_path(path) / model_folder.WEIGHTS).exists() and not store.saved_steps(directory):
        raise InputError(f"{path} has weights but no {model_folder.CONFIG}; {HOW_TO_REPAIR}")
    checkpoint = Checkpoint(directory, step)
    record = read_record(checkpoint)
    latest = "average" if checkpoint.has("average") else "params"
    return checkpoint, record, "best" if step is None and record["progress"]["best_is_model"] else latest


def _read_weights(checkpoint: Checkpoint, record: dict, part: str, encoder_only: bool = False) -> tuple[Bundle, dict]:
    """The model with its trained and frozen weights combined, and the trained weights alone."""
    parts, origin = [part, "frozen"] if checkpoint.has("frozen") else [part], str(checkpoint.path)
    bundle = bundle_of(record, origin)
    if encoder_only:
        bundle = bundle._replace(model=encoder_of(bundle.model))
        trees = {name: checkpoint.read_subset(name, is_encoder_weight) for name in parts}
    else:
        trees = checkpoint.read_to_host(parts)
    weights = flatten_dict(combine(trees[part], trees.get("frozen")), sep="/")
    return model_folder.with_weights(bundle, weights, origin), trees[part]


def average_checkpoints(path: PathLike, last: int | None = None) -> tuple[Bundle, list[int]]:
    """Averages the weights of the `last` checkpoints, or of all. Also returns their steps."""
    steps = store.saved_steps(checkpoint_dir_of(path))
    if not steps or (last is not None and not 1 <= last <= len(steps)):
        raise InputError(f"{path} has {len(steps)} checkpoints, so it cannot average {last or 'any'}")
    steps, total = steps[-(last or 0) :], None
    for step in steps:
        bundle = read_model(path, step)
        term = jax.tree.map(lambda weight: weight.astype(np.float64) / len(steps), bundle.variables)
        total = term if total is None else jax.tree.map(np.add, total, term)
    return bundle._replace(variables=jax.tree.map(lambda weight: weight.astype(np.float32), total)), steps


def _require_record(checkpoint: Checkpoint) -> None:
    if checkpoint.has(RECORD):
        return
    fix = "use restore_state to read what save_state wrote, and give a run a checkpoint.dir of its own"
    if has_run_steps(checkpoint.path.parent):
        fix = "move that step to another folder, where restore_state can read it"
    raise InputError(f"{checkpoint.path} is not a training run's checkpoint; {fix}")


# Damaged checkpoints and models.


def from_latest_intact_step(directory: str, use: Callable[[int | None], Result]) -> tuple[Result, dict[int, str]]:
    """Returns `use(step)` for the latest step that is not damaged, or `use(None)` if there are no steps.

    The second result says what is wrong with each later step. All hosts choose the same step.
    """
    steps = store.saved_steps(directory)
    damaged: dict[int, str] = {}
    if any(other != steps for other in hosts.all_gather(steps)):
        raise InputError(f"the processes see different checkpoints in {directory}; all must share that folder")
    for step in reversed(steps):
        try:
            return use(step), damaged
        except DamagedCheckpoint as error:
            damaged[step] = error.problem
    if damaged:
        raise InputError(
            f"{damaged[steps[-1]]}, and no earlier checkpoint is intact; restore one from a copy, or choose a new "
            "output_dir (training.init_from can start it from this run's model)"
        )
    return use(None), damaged


def latest_intact_record(directory: str) -> dict:
    return from_latest_intact_step(directory, lambda step: read_record(Checkpoint(directory, step)))[0]


def set_aside_steps(checkpoint_dir: str, damaged: dict[int, str]) -> None:
    """Renames the `damaged` steps, and any others that cannot be opened, to `damaged-STEP`.

    It refuses a checkpoint that no run wrote, because the trainer would delete it once it is old.
    """
    root, damaged = store.absolute_path(checkpoint_dir), dict(damaged)
    for step in sorted(set(store.saved_steps(root)) - damaged.keys()):
        try:
            _require_record(Checkpoint(root, step))
        except DamagedCheckpoint as error:
            damaged[step] = error.problem

    def set_aside() -> None:
        for step, problem in damaged.items():
            store.recover_step(root, step, store.RUN_PARTS)
            _set_aside(root / str(step), problem)

    hosts.run_on_leader(set_aside)


def set_aside_a_damaged_model(folder: Path) -> None:
    def set_aside() -> None:
        try:
            if (folder / MODEL).exists():
                model_folder.read_model_folder(folder / MODEL)
        except InputError as error:
            if not is_damage(error):
                raise OSError(str(error)) from error
            _set_aside(store.absolute_path(folder / MODEL), str(error).removesuffix(f"; {HOW_TO_REPAIR}"))

    hosts.run_on_leader(set_aside)


def _set_aside(path: epath.Path, problem: str) -> None:
    names = (f"damaged-{path.name}" + f"-{number}" * (number > 1) for number in itertools.count(1))
    destination = next(path.parent / name for name in names if not (path.parent / name).exists())
    store.move_folder(path, destination)
    log.warning("%s; it is set aside as %s", problem, destination)


# Locking the folder, and refusing to replace files that the run did not write.


@contextlib.contextmanager
def lock_run(folder: Path, checkpoint_dir: str) -> Iterator[None]:
    """Keeps other trainers out of the run folder, and out of its checkpoint directory if that is local."""
    store.require_orbax_support(checkpoint_dir)
    with contextlib.ExitStack() as locks:

        def acquire() -> None:
            require_usable(folder, checkpoint_dir)
            is_new = not folder.exists()
            locks.enter_context(_lock(folder / ".lock", folder))
            if is_new:
                locks.callback(_remove_if_unused, folder)
            if not is_remote(checkpoint_dir):
                directory = Path(_resolve(checkpoint_dir))
                locks.enter_context(_lock(directory.with_name(f".{directory.name}.lock"), directory))

        hosts.run_on_leader(acquire)
        yield


def require_usable(folder: Path, checkpoint_dir: str | None = None) -> None:
    """`folder` must be a run already, or have none of the files that a run writes."""
    if folder.is_file():
        raise InputError(f"output_dir {folder} is a file")
    # Checkpoints inside the folder prove that it is a run. Checkpoints elsewhere do so only beside a damaged marker.
    root = checkpoint_dir if checkpoint_dir and (folder / RUN_MARKER).exists() else folder / CHECKPOINTS
    if not (read_marker(folder) or has_run_steps(as_path(root))):
        _refuse_to_replace(folder, (RUN_MARKER, _CONFIG, METRICS, MODEL, FILE_NAME))


def refuse_to_replace_a_model(folder: Path, checkpoint_dir: str) -> None:
    """For a run without checkpoints. A model is written only after a checkpoint, so they must have gone missing."""
    if hosts.broadcast_flag((folder / MODEL).exists()):
        raise InputError(
            f"{folder} has a trained model, but {checkpoint_dir} has no checkpoint to resume from; "
            "set checkpoint.dir to where they are, or choose a new output_dir"
        )


def refuse_taken_step_numbers(checkpoint_dir: str, step: int, max_steps: int) -> None:
    """Checks every future step, because a signal can make the run save at any of them."""
    root = store.absolute_path(checkpoint_dir)
    if taken := [number for number in store.blocked_steps(root, store.RUN_PARTS) if step < number <= max_steps]:
        raise InputError(
            f"{root / str(taken[0])} is not a checkpoint, and the run may save that step there; move it away"
        )


def _refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    if taken := [name for name in names if (folder / name).exists()]:
        raise InputError(f"output_dir {folder} is not a run, and training would replace its {taken[0]}; choose another")


def _remove_if_unused(folder: Path) -> None:
    if folder.is_dir() and all(path.name.endswith(".lock") for path in folder.iterdir()):
        shutil.rmtree(folder)


def _lock(path: Path, guarded: Path) -> contextlib.AbstractContextManager:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The system releases the lock when its holder dies, so a killed run never blocks the next one.
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"another trainer is running in {guarded}; stop it, or choose another folder") from error
    except OSError as error:
        raise InputError(f"cannot write to {guarded}: {error.strerror}") from error


# Which run owns a checkpoint directory, so that no run deletes the steps of another. The owner is the run that saved
# the latest step (`saved_by` is its folder), unless another run has since taken over and left an owner file.


def refuse_another_runs_checkpoints(folder: Path, checkpoint_dir: str, saved_by: str) -> None:
    def refuse() -> None:
        owner = _owner(checkpoint_dir, saved_by)
        is_another_run = owner.is_dir() and not _is_same_folder(owner, folder)
        if is_another_run and _resolve(checkpoint_dir_of(owner)) == _resolve(checkpoint_dir):
            raise InputError(
                f"{checkpoint_dir} holds the checkpoints of the run {owner}; resume that run in its own folder, "
                f"or give {folder} its own checkpoint.dir (a copy of that one, to continue from there)"
            )

    hosts.run_on_leader(refuse)


def claim_checkpoints(folder: Path, checkpoint_dir: str, saved_by: str | None) -> list[int]:
    """Makes `folder` the owner, and returns the steps that it must never delete. `saved_by` is None without steps.

    If the previous owner's folder is gone, `folder` could be that run after a move, or a copy of it. It may therefore
    resume, but the existing steps are kept.
    """

    def claim() -> list[int]:
        stored = _read_owner_file(checkpoint_dir)
        if not (saved_by or stored):
            return []
        owner, inherited = _owner(checkpoint_dir, saved_by or ""), stored.get("inherited", []) if saved_by else []
        if saved_by and _is_same_folder(owner, folder):
            return inherited
        if saved_by and not owner.is_dir():
            inherited = store.saved_steps(checkpoint_dir)
            message = "%s is gone, so this run takes over %s. The steps up to %d stay there until you delete them"
            log.info(message, owner, checkpoint_dir, inherited[-1])
        content = {"folder": str(folder.resolve()), "inherited": inherited}
        write_atomically(as_path(checkpoint_dir) / OWNER_FILE, json.dumps(content).encode())
        return inherited

    return hosts.run_on_leader(claim)


def _owner(checkpoint_dir: str, saved_by: str) -> Path:
    root = Path(_resolve(checkpoint_dir))
    if not is_remote(checkpoint_dir) and root.name == CHECKPOINTS and (root.parent / RUN_MARKER).exists():
        return root.parent  # Checkpoints inside a run folder are moved and copied with it.
    return Path(_read_owner_file(checkpoint_dir).get("folder", saved_by)).expanduser()


def _read_owner_file(checkpoint_dir: str) -> dict:
    """Empty if the file is missing or damaged."""
    path = as_path(checkpoint_dir) / OWNER_FILE
    clear_listing_cache(path)
    try:
        return read_json(path)
    except InputError as error:
        if is_damage(error):
            return {}
        raise


def _is_same_folder(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _resolve(path: str) -> str:
    return str(as_path(path) if is_remote(path) else Path(path).expanduser().resolve())


# The run's other files.


def write_setup(folder: Path, settings: dict, files: Mapping[str, bytes]) -> None:
    """Writes what does not change during a run: the marker, the resolved config, and `files` such as the tokenizer."""
    if not ((folder / RUN_MARKER).exists() or has_run_steps(folder / CHECKPOINTS)):
        _refuse_to_replace(folder, (name for name in files if not _has_content(folder / name, files[name])))
    marker = {"format_version": FORMAT_VERSION, CHECKPOINTS: settings["checkpoint"]["dir"]}
    write_atomically(folder / RUN_MARKER, json.dumps(marker).encode())
    write_atomically(folder / _CONFIG, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())
    for name, content in files.items():
        if "/" in name and (folder / name).parent.is_symlink():  # The link could point at any folder.
            (folder / name).parent.unlink()
        write_atomically(folder / name, content)


def has_intact_setup(folder: Path, files: Mapping[str, bytes]) -> bool:
    try:
        has_config = isinstance(yaml.safe_load((folder / _CONFIG).read_bytes()), dict)
        return has_config and bool(read_marker(folder)) and all(_has_content(folder / n, files[n]) for n in files)
    except (FileNotFoundError, yaml.YAMLError):
        return False


def has_model_files(folder: Path) -> bool:
    names = (model_folder.CONFIG, model_folder.WEIGHTS)
    return hosts.broadcast_flag(all((folder / MODEL / name).exists() for name in names))


def save_model(folder: Path, bundle: Bundle) -> None:
    """Writes the run's `model/` folder. If that fails on one host, it raises on all of them."""
    if not hosts.run_on_leader(lambda: model_folder.is_replaceable(folder / MODEL)):
        set_aside_a_damaged_model(folder)
    failure = None
    try:
        model_folder.save(folder / MODEL, *bundle)
    except (InputError, OSError) as error:
        failure = error
    if reason := hosts.any_error(str(failure) if failure else None):
        raise OSError(f"cannot write {folder / MODEL}: {reason}") from failure


def _has_content(file: Path, content: bytes) -> bool:
    return file.is_file() and file.read_bytes() == content
