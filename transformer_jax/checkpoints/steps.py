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
from transformer_jax.files import PathLike, as_path, forget_listings, is_remote

METADATA = "_CHECKPOINT_METADATA"  # Orbax's JSON, which names the parts and holds our checksums.
RUN_PARTS = ("params", "opt_state", "average", "frozen", "best", "loss_scale", "run")

_COMMIT_FILE, _TEMPORARY = "commit_success.txt", orbax_steps.TMP_DIR_SUFFIX
_ORBAX_FILES = {METADATA, _COMMIT_FILE, "orbax.checkpoint"}
# An overwrite is written as `replacing-N`. From the moment that it is finished, that folder is step N.
_OF_OVERWRITES = ("replacing-", "replaced-")
_NAME = re.compile(rf"(?:{'|'.join(_OF_OVERWRITES)})?(0|[1-9][0-9]*)(?:{re.escape(_TEMPORARY)})?")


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
    return next((root / name for name in _names_for(step) if _is_finished(root / name)), None)


def last_folder(root: epath.Path) -> epath.Path | None:
    return next(filter(None, (folder_of(root, step) for step in reversed(_numbers(root)))), None)


def place_to_write(root: epath.Path, step: int, parts: Collection[str]) -> epath.Path:
    """Where a new checkpoint of `step` goes, cleared of what a killed save left. Call `recover` once it is written."""
    recover(root, step, parts)
    place = root / (f"replacing-{step}" if _is_finished(root / str(step)) else str(step))
    if place.is_file() or _names(place):
        raise InputError(f"{place} is not a checkpoint, and step {step} would replace it; move it away")
    if place.is_dir():
        place.rmdir()
    return place


def recover(root: epath.Path, step: int, parts: Collection[str]) -> None:
    """Finishes an overwrite of `step`, and removes what is left of unfinished saves of `parts` and of deletions."""
    finished = [root / name for name in _names_for(step) if _is_finished(root / name)]
    for name in _names_for(step):
        for folder in (root / f"{name}{_TEMPORARY}", root / name):
            if folder in finished[1:] or (folder not in finished and _is_unfinished(folder, parts)):
                remove(folder)
    if finished and finished[0].name != str(step):
        move(finished[0], root / str(step))


def recover_all(root: epath.Path, parts: Collection[str], only_overwrites: bool = False) -> None:
    for step in _numbers(root, _OF_OVERWRITES if only_overwrites else ""):
        recover(root, step, parts)


def other_steps(root: epath.Path, known: Collection[int]) -> list[int]:
    return [step for step in _numbers(root) if step not in known and folder_of(root, step)]


def foreign_numbers(root: epath.Path, parts: Collection[str]) -> list[int]:
    """Those that a step cannot take, because a file or a folder of the user's has that name."""

    def is_foreign(path: epath.Path) -> bool:
        return bool(path.is_file() or _names(path)) and not (_is_finished(path) or _is_unfinished(path, parts))

    return [step for step in _numbers(root) if is_foreign(root / str(step))]


def remove(folder: epath.Path) -> None:
    """It stops being a step first, so that a kill leaves no half checkpoint."""
    (folder / _COMMIT_FILE).unlink(missing_ok=True)
    if _is_finished(folder):
        temporary = folder.parent / f"{folder.name}{_TEMPORARY}"
        temporary.rmtree(missing_ok=True)
        folder = folder.rename(temporary)
    folder.rmtree(missing_ok=True)


def move(folder: epath.Path, place: epath.Path) -> None:
    if is_remote(folder):
        _copy(folder, place)
        remove(folder)
    else:
        folder.rename(place)


def _copy(folder: epath.Path, place: epath.Path) -> None:
    place.mkdir(exist_ok=True)
    for name in sorted(_names(folder), key=lambda name: name == _COMMIT_FILE):
        if (folder / name).is_dir():
            _copy(folder / name, place / name)
        else:
            (folder / name).copy(place / name)


def _names_for(step: int) -> tuple[str, ...]:
    """The first of these that is finished holds the step. Version 0.2.0 gave the last to the step being replaced."""
    return f"replacing-{step}", str(step), f"replaced-{step}"


def _numbers(root: epath.Path, prefix: str | tuple[str, ...] = "") -> list[int]:
    matches = (_NAME.fullmatch(name) for name in _names(root) if name.startswith(prefix))
    return sorted({int(match[1]) for match in matches if match})


def _names(folder: epath.Path) -> set[str]:
    """A listing that fails must raise. `is_dir` would say no, and a sound step would seem to be missing."""
    forget_listings(folder)
    try:
        # A bucket may list the folder's own placeholder.
        return {path.name for path in folder.iterdir() if path != folder}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def _is_finished(folder: epath.Path) -> bool:
    """On a disk, a checkpoint that has lost some of its files counts, so that it is found to be damaged."""
    names = _names(folder)
    if folder.name.endswith(_TEMPORARY) or not (names & _ORBAX_FILES or (names and names <= {*RUN_PARTS, "state"})):
        return False
    return _COMMIT_FILE in names or orbax_steps.is_path_finalized(folder)


def _is_unfinished(folder: epath.Path, parts: Collection[str]) -> bool:
    names = {name.removesuffix(_TEMPORARY) for name in _names(folder)}
    return bool(names) and names <= {*parts, *_ORBAX_FILES} and not _is_finished(folder)
