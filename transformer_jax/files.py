"""Whole files. A crash or a full disk while writing leaves either the old contents or the new, never a part."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformer_jax.errors import InputError

PathLike = str | os.PathLike[str]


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

    A folder's files replace those of the same names in an existing folder, which keeps its others.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # An existing folder may be a mount point, into which nothing can be moved from beside it.
    draft = path / ".partial" if path.is_dir() else path.with_name(f".partial-{path.name}")
    _remove(draft)
    try:
        yield draft
        parts = sorted(draft.iterdir()) if draft.is_dir() else [draft]
        for part in parts:
            with part.open("rb+") as file:
                os.fsync(file.fileno())
        if draft.is_dir() and path.exists():
            for part in parts:
                part.replace(path / part.name)
        else:
            draft.replace(path)
    finally:
        _remove(draft)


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


def require_free(folder: Path) -> None:
    if folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise InputError(f"{folder} already exists; choose a new or empty folder")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
