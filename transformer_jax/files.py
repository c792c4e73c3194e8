"""Local and remote paths, and atomic writes: after a crash or a full disk, a file is either all old or all new."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from etils import epath

from transformer_jax.errors import InputError

PathLike = str | os.PathLike[str]
AnyPath: TypeAlias = Path | epath.Path  # What `local_or_remote` returns.

_PARTIAL, _LOCK = ".partial", "writer.lock"
# One slash is enough, because `pathlib.Path("gs://bucket")` folds the two.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)
_FSSPEC_PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "hf": "huggingface_hub"}


def is_remote(path: PathLike) -> bool:
    """Whether `path` starts with a URL scheme, supported or not."""
    return _URL.match(os.fspath(path)) is not None


def as_path(path: PathLike) -> epath.Path:
    """Expands `~` in a local path, and checks that a remote path's file system is installed. Makes no request."""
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


def local_or_remote(path: PathLike) -> AnyPath:
    """Like `as_path`, but returns a local path as a `pathlib.Path`, which knows about links, pipes and permissions."""
    checked = as_path(path)
    return checked if is_remote(checked) else Path(checked)


def clear_listing_cache(path: AnyPath) -> None:
    """fsspec caches a bucket's listings forever, so it would miss what other processes have written since."""
    if is_remote(path):
        from etils.epath.backend import fsspec_backend

        fsspec_backend.fs(path).invalidate_cache()


def require_local(path: PathLike, name: str) -> None:
    if is_remote(path):
        url = _URL.sub(r"\1://\2", os.fspath(path))
        raise InputError(f"{name} must be a local path, not {url}; write to a local disk, then copy the result")


def is_stream(path: AnyPath) -> bool:
    """Whether `path` is a pipe or a terminal, which can be read only once."""
    return isinstance(path, Path) and (path.is_fifo() or path.is_char_device())


def read_bytes(path: AnyPath, limit: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(-1 if limit is None else limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {reason_of(error)}") from error
    if limit is not None and len(content) > limit:
        raise InputError(f"{path} is larger than {limit:,} bytes, the limit for such a file")
    return content


def reason_of(error: Exception) -> str:
    """The cause of a failed read or write, in words. fsspec's error for a missing file holds only the file's name."""
    if isinstance(error, FileNotFoundError):
        return os.strerror(errno.ENOENT)
    return getattr(error, "strerror", None) or str(error)


@contextlib.contextmanager
def local_file(path: AnyPath) -> Iterator[Path]:
    """Yields a local `path` itself, or a temporary download of a remote one. A memory map of it stays valid later."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(as_path(path).copy(Path(folder, path.name)))


@contextlib.contextmanager
def staged(path: AnyPath, *, follow_link: bool = False, last: str | None = None) -> Iterator[Path]:
    """Yields a temporary local path at which to build a file or folder, and moves the result to `path` on success.

    If `path` is an existing folder, its files are replaced one by one, and files with other names stay. A replaced file
    keeps its permissions. If several local processes write at once, the last to finish wins.

    Args:
        follow_link: Set this for a path that the user gave. Otherwise a link is replaced, as it could point anywhere.
        last: The name of a file to move after all others, so that an incomplete folder does not load.
    """
    path = local_or_remote(path)
    if not isinstance(path, Path):
        with _staged_upload(path, last) as draft:
            yield draft
        return
    path = path.resolve() if follow_link else path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    # An existing folder may be a mount point, and a rename cannot cross file systems.
    with _scratch_folder(path if path.is_dir() and not path.is_symlink() else path.parent) as scratch:
        draft = scratch / "draft"
        yield draft
        if draft.is_dir() and path.is_symlink():
            path.unlink()
        moves = _moves(draft, path, last)
        for source, destination in moves.items():
            with source.open("rb+") as file:
                os.fsync(file.fileno())
            _copy_permissions(destination, source)
        for source, destination in (moves if path.exists() else {draft: path}).items():
            source.replace(destination)


def write_atomically(path: AnyPath, content: bytes, *, follow_link: bool = False) -> None:
    with staged(path, follow_link=follow_link) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def new_folder(path: AnyPath, last: str | None = None) -> Iterator[Path]:
    """Like `staged`, for a folder that the user named and that must be new or empty."""
    require_free(path)
    with staged(path, follow_link=True, last=last) as draft:
        draft.mkdir()
        yield draft
        require_free(path)  # Another writer may have finished first.


def require_free(folder: AnyPath) -> None:
    folder = local_or_remote(folder)
    # A bucket lists the placeholder of an empty folder as the folder itself.
    entries = (path for path in (folder.iterdir() if folder.is_dir() else ()) if path != folder)
    if folder.is_file() or any(not path.name.startswith(_PARTIAL) for path in entries):
        raise InputError(f"{folder} already exists; choose a new or empty folder")


def _moves(draft: Path, path: AnyPath, last: str | None) -> dict[Path, AnyPath]:
    if not draft.is_dir():
        return {draft: path}
    return {
        source: path / source.name
        for source in sorted(draft.iterdir(), key=lambda source: (source.name == last, source))
    }


@contextlib.contextmanager
def _staged_upload(path: epath.Path, last: str | None) -> Iterator[Path]:
    """fsspec commits an interrupted upload as far as it got, so files are renamed only once all are uploaded."""
    if re.search(r"[*?\[]", str(path)):
        raise InputError(f"cannot write {path}: fsspec reads *, ? and [ as wildcards; choose a name without them")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "draft")
        yield draft
        uploads = {}
        try:
            for source, destination in _moves(draft, path, last).items():
                uploads[destination] = destination.parent / f"{_PARTIAL}-{uuid.uuid4().hex}"
                as_path(source).copy(uploads[destination])
        except BaseException:
            for upload in uploads.values():
                with contextlib.suppress(OSError):
                    upload.unlink()
            raise
        if last and (path / last).exists():  # Renames are slow here, and a mix of two models must not load.
            (path / last).unlink()
        for destination, upload in list(uploads.items()):
            try:
                upload.replace(destination)
            except Exception as error:  # The old model is already incomplete, so keep the uploads.
                renames = ", ".join(f"{source} to {target.name}" for target, source in uploads.items())
                raise OSError(f"cannot write {destination}: {error}; save again, or rename {renames}") from error
            del uploads[destination]


@contextlib.contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """A private folder that is locked while in use, so that the next writer can clear what a killed writer left.

    The lock file gets its name only once it is locked. With `filelock`, another writer could see it unlocked first.
    """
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
    if old.is_file() and not old.is_symlink():
        status = old.stat()
        # Only root may change a file's owner, and some file systems have no owners or modes.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
        with contextlib.suppress(OSError):
            shutil.copymode(old, new)
