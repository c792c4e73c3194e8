"""The folders of numbered checkpoints: finding, replacing and removing them, so that a kill at any moment loses none.

On a disk, Orbax writes a step under a temporary name and renames it. On GCS, which cannot rename, it writes the step in
place and adds a commit file. A folder that holds anything but a checkpoint's parts is the user's, and is left alone.
"""

import concurrent.futures
import re
from collections.abc import Collection

from etils import epath
from orbax.checkpoint import step as orbax_steps

from transformer_jax.errors import InputError
from transformer_jax.files import PathLike, as_path, is_remote

METADATA = "_CHECKPOINT_METADATA"  # Orbax's JSON, which names the parts and holds our checksums.
RUN_PARTS = ("params", "opt_state", "average", "frozen", "best", "loss_scale", "run")

_COMMIT_FILE, _TEMPORARY = "commit_success.txt", orbax_steps.TMP_DIR_SUFFIX
_ORBAX_FILES = {METADATA, _COMMIT_FILE, "orbax.checkpoint"}
# An overwrite is written as `replacing-N`. From the moment that it is finished, that folder is step N.
_NAME = re.compile(rf"(?:replacing-|replaced-)?(0|[1-9][0-9]*)(?:{re.escape(_TEMPORARY)})?")


def absolute(directory: PathLike) -> epath.Path:
    path = as_path(directory)
    return path if is_remote(path) else epath.Path(path.absolute())


def require_supported(directory: PathLike) -> None:
    if is_remote(directory) and not str(as_path(directory)).startswith("gs://"):
        raise InputError(f"Orbax cannot keep checkpoints in {directory}; give a local path or a gs:// one")


def saved_steps(directory: PathLike) -> list[int]:
    """The steps whose saving was completed, in rising order."""
    root = absolute(directory)
    numbers = _numbers(root)
    with concurrent.futures.ThreadPoolExecutor() as threads:  # In a bucket, each look is a request.
        folders = list(threads.map(lambda step: folder_of(root, step), numbers))
    return [step for step, folder in zip(numbers, folders, strict=True) if folder]


def folder_of(root: epath.Path, step: int) -> epath.Path | None:
    names = (f"replacing-{step}", str(step), f"replaced-{step}")
    return next((root / name for name in names if _is_finished(root / name)), None)


def place_to_write(root: epath.Path, step: int, parts: Collection[str]) -> epath.Path:
    """Where a new checkpoint of `step` goes, cleared of what a killed save left. Call `settle` once it is written."""
    settle(root, step, parts)
    place = root / (f"replacing-{step}" if _is_finished(root / str(step)) else str(step))
    if _is_taken(place):
        raise InputError(f"{place} is not a checkpoint, and step {step} would replace it; move it away")
    place.rmtree(missing_ok=True)  # It is empty.
    return place


def settle(root: epath.Path, step: int, parts: Collection[str]) -> None:
    """Finishes an overwrite of `step`, and removes what is left of unfinished saves of `parts` and of deletions."""
    usual, current = root / str(step), folder_of(root, step)
    for name in (f"replacing-{step}", f"replaced-{step}", str(step)):
        for folder in (root / f"{name}{_TEMPORARY}", root / name):
            if folder != current and (_is_finished(folder) or _has_only(folder, parts)):
                remove(folder)
    if current and current != usual:
        move(current, usual)


def settle_all(root: epath.Path, parts: Collection[str], only_overwrites: bool = False) -> None:
    for step in _numbers(root, "replac" if only_overwrites else ""):
        settle(root, step, parts)


def foreign_numbers(root: epath.Path, parts: Collection[str]) -> list[int]:
    """Those that a step cannot take, because a file or a folder of the user's has that name."""
    folders = {step: root / str(step) for step in _numbers(root)}
    return [n for n, path in folders.items() if _is_taken(path) and not (_is_finished(path) or _has_only(path, parts))]


def remove(folder: epath.Path) -> None:
    """It stops being a step first, so that a kill leaves no half checkpoint."""
    (folder / _COMMIT_FILE).unlink(missing_ok=True)
    if orbax_steps.is_path_finalized(folder):
        temporary = folder.parent / f"{folder.name}{_TEMPORARY}"
        temporary.rmtree(missing_ok=True)
        folder = folder.rename(temporary)
    folder.rmtree(missing_ok=True)


def move(folder: epath.Path, place: epath.Path) -> None:
    if not is_remote(folder):
        folder.rename(place)
        return
    files = [parent.relative_to(folder) / name for parent, _, names in folder.walk() for name in names]
    for file in sorted(files, key=lambda file: str(file) == _COMMIT_FILE):
        (place / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).copy(place / file)
    remove(folder)


def _numbers(root: epath.Path, prefix: str = "") -> list[int]:
    return sorted(
        {int(found[1]) for name in _names(root) if name.startswith(prefix) and (found := _NAME.fullmatch(name))}
    )


def _names(folder: epath.Path) -> set[str]:
    return {path.name for path in folder.iterdir()} if folder.is_dir() else set()


def _is_taken(path: epath.Path) -> bool:
    return path.is_file() or bool(_names(path))


def _is_finished(folder: epath.Path) -> bool:
    """A checkpoint that has lost some of its files counts, so that it is found to be damaged."""
    names = _names(folder)
    is_a_checkpoint = names & _ORBAX_FILES or (names and names <= {*RUN_PARTS, "state"})
    return bool(is_a_checkpoint) and orbax_steps.is_path_finalized(folder)


def _has_only(folder: epath.Path, parts: Collection[str]) -> bool:
    names = {name.removesuffix(_TEMPORARY) for name in _names(folder)}
    return bool(names) and names <= {*parts, *_ORBAX_FILES}
