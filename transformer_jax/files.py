"""Whole files. A crash or a full disk while writing leaves each one either old or new, never a part."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from transformer_jax.errors import InputError

PathLike = str | os.PathLike[str]

_PARTIAL, _LOCK = ".partial", "writer.lock"
# One slash is enough, because `pathlib.Path("gs://bucket")` folds the two.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)
_FSSPEC_PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "hf": "huggingface_hub"}


def is_remote(path: PathLike) -> bool:
    """Whether it starts with a URL scheme, supported or not."""
    return _URL.match(os.fspath(path)) is not None


def as_path(path: PathLike) -> epath.Path:
    """A local path with `~` expanded, or a remote one whose file system is installed. Contacts nothing."""
    name = os.fspath(path)
    url = _URL.match(name)
    if url and url[1] in _FSSPEC_PACKAGES:
        import fsspec  # Slow to import.

        remote = f"{url[1]}://{url[2]}"
        try:
            fsspec.get_filesystem_class(url[1])
        except ImportError as error:
            package = _FSSPEC_PACKAGES[url[1]]
            raise InputError(f"{remote} needs the package {package}; run `pip install {package}`") from error
        return epath.Path(remote)
    if url or "://" in name:
        schemes = ", ".join(f"{scheme}://" for scheme in _FSSPEC_PACKAGES)
        raise InputError(f"{name} has an unsupported URL scheme; give a local path, or one that starts with {schemes}")
    local = Path(name).expanduser()
    # epath reads the local folder /s3/data as s3://data, but not //s3/data, which is the same folder.
    return epath.Path(f"/{local.absolute()}" if is_remote(epath.Path(local.absolute())) or is_remote(local) else local)


def is_stream(path: Path) -> bool:
    """A pipe or a terminal, which can be read only once."""
    return path.is_fifo() or path.is_char_device()


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(-1 if limit is None else limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if limit is not None and len(content) > limit:
        raise InputError(f"{path} is larger than {limit:,} bytes, the limit for such a file")
    return content


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a path to build a file or folder at, and moves it into place once it is whole.

    A folder's files replace those of the same names in an existing folder, one by one, and it keeps its others. A
    file that is replaced passes its permissions on. Of several writers at once, the last to finish wins.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # An existing folder may be a mount point, into which nothing can be moved from beside it.
    with _scratch_folder(path if path.is_dir() else path.parent) as scratch:
        draft = scratch / "draft"
        yield draft
        moves = {part: path / part.name for part in sorted(draft.iterdir())} if draft.is_dir() else {draft: path}
        for part, place in moves.items():
            with part.open("rb+") as file:
                os.fsync(file.fileno())
            _copy_permissions(place, part)
        for part, place in (moves if path.exists() else {draft: path}).items():
            part.replace(place)


def write_whole(path: Path, content: bytes) -> None:
    with staged(path) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """As `staged`, for a folder that must replace nothing."""
    require_free(path)
    with staged(path) as draft:
        draft.mkdir()
        yield draft
        require_free(path)  # Another writer may have been quicker.


def require_free(folder: Path) -> None:
    if folder.is_file() or (folder.exists() and any(not path.name.startswith(_PARTIAL) for path in folder.iterdir())):
        raise InputError(f"{folder} already exists; choose a new or empty folder")


@contextlib.contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """One writer's own. It is locked while in use, so the next writer can tell what a killed one left, and clear it."""
    for lock in list(parent.glob(f"{_PARTIAL}-*/{_LOCK}")):
        with contextlib.suppress(OSError), lock.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    scratch = Path(tempfile.mkdtemp(prefix=f"{_PARTIAL}-", dir=parent))
    try:
        with (scratch / "unlocked").open("wb") as file:
            with contextlib.suppress(OSError):  # On a file system without locks, nothing is cleared.
                fcntl.flock(file, fcntl.LOCK_EX)
                (scratch / "unlocked").rename(scratch / _LOCK)
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _copy_permissions(old: Path, new: Path) -> None:
    if old.is_file():
        status = old.stat()
        # Only root may give a file away, and some file systems have no owners or modes.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
        with contextlib.suppress(OSError):
            shutil.copymode(old, new)
