"""Which run a folder of checkpoints belongs to, so that no run deletes the steps of another.

It is the run that saved the last step, unless another has taken the folder over since and left an owner file there.
"""

import json
from pathlib import Path

from transformer_jax.checkpoints import steps
from transformer_jax.checkpoints.damage import is_damage
from transformer_jax.checkpoints.run_checkpoints import checkpoints_of
from transformer_jax.checkpoints.run_layout import CHECKPOINTS, RUN_MARKER
from transformer_jax.checkpoints.tensor_files import read_json
from transformer_jax.errors import InputError
from transformer_jax.files import as_path, forget_listings, is_remote, write_whole
from transformer_jax.progress import log
from transformer_jax.runtime import hosts

OWNER_FILE = "transformer-jax-owner.json"


def refuse_another_runs_checkpoints(folder: Path, checkpoint_dir: str, saved_by: str) -> None:
    """`saved_by` is the folder of the run that saved the last step. With several hosts, all must call it."""

    def refuse() -> None:
        owner = _owner(checkpoint_dir, saved_by)
        is_another = owner.is_dir() and not _is_same(owner, folder)
        if is_another and _resolved(checkpoints_of(owner)) == _resolved(checkpoint_dir):
            raise InputError(
                f"{checkpoint_dir} holds the checkpoints of the run {owner}; resume that run in its own folder, "
                f"or give {folder} its own checkpoint.dir (a copy of that one, to continue from there)"
            )

    hosts.on_the_leader(refuse)


def claim(folder: Path, checkpoint_dir: str, saved_by: str | None) -> list[int]:
    """Makes `folder` the owner, and returns the steps that it must never delete. With several hosts, all must call it.

    If the owner's folder is gone, nothing tells whether `folder` is that run after a move, or a copy of it. So it may
    resume, and the steps that it finds stay. `saved_by` is None if there is no step yet.
    """

    def write() -> list[int]:
        stored = _read_owner_file(checkpoint_dir)
        if not (saved_by or stored):
            return []
        owner, inherited = _owner(checkpoint_dir, saved_by or ""), stored.get("inherited", []) if saved_by else []
        if saved_by and _is_same(owner, folder):
            return inherited
        if saved_by and not owner.is_dir():
            inherited = steps.saved_steps(checkpoint_dir)
            message = "%s is gone, so this run takes over %s. The steps up to %d stay there until you delete them"
            log.info(message, owner, checkpoint_dir, inherited[-1])
        content = {"folder": str(folder.resolve()), "inherited": inherited}
        write_whole(as_path(checkpoint_dir) / OWNER_FILE, json.dumps(content).encode())
        return inherited

    return hosts.on_the_leader(write)


def _owner(checkpoint_dir: str, saved_by: str) -> Path:
    root = Path(_resolved(checkpoint_dir))
    if not is_remote(checkpoint_dir) and root.name == CHECKPOINTS and (root.parent / RUN_MARKER).exists():
        return root.parent  # Checkpoints inside a run are moved and copied with it.
    return Path(_read_owner_file(checkpoint_dir).get("folder", saved_by)).expanduser()


def _read_owner_file(checkpoint_dir: str) -> dict:
    path = as_path(checkpoint_dir) / OWNER_FILE
    forget_listings(path)
    try:
        return read_json(path)
    except InputError as error:
        if is_damage(error):  # Or it is missing.
            return {}
        raise


def _is_same(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _resolved(path: str) -> str:
    return str(as_path(path) if is_remote(path) else Path(path).expanduser().resolve())
