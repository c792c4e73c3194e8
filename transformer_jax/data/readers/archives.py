"""The bytes of a file that may be compressed or alone in a zip, and the limit on how far it may inflate."""

import bz2
import contextlib
import copy
import functools
import gzip
import io
import lzma
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote, reason_of

COMPRESSIONS: dict[str, Callable[[IO[bytes], str], Any]] = {
    ".gz": lambda file, mode: gzip.GzipFile("", mode, fileobj=file, mtime=0),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# Text packs to a tenth or so. Only what passes both of these is refused, so a small file may be ever so repetitive.
MAX_INFLATED_BYTES, MAX_INFLATION = 256_000_000, 100


def format_of(path: AnyPath) -> str:
    """The ending of what the file holds, in lower case: `.csv` for `a.CSV.gz`, and for a zip of `b.csv`."""
    if path.suffix.lower() == ".zip":
        with reading(path), _open(local_or_remote(path)) as file, zipfile.ZipFile(file) as archive:
            return PurePosixPath(_only_member(archive, path).filename).suffix.lower()
    return (Path(path.stem) if _is_packed(path) else path).suffix.lower()


@contextlib.contextmanager
def open_bytes(path: AnyPath) -> Iterator[IO[bytes]]:
    with reading(path):
        if _is_packed(path) and path.is_file():  # A pipe can be read only once.
            _require_bounded(path, *_size_and_time(path))
        with _unpacked(path) as file:
            yield file


@contextlib.contextmanager
def as_plain_file(path: AnyPath) -> Iterator[Path]:
    """For libraries that seek: `path` itself, or a local, unpacked copy."""
    if isinstance(path, Path) and not _is_packed(path):
        with open_bytes(path):  # So that a missing file has the usual message.
            yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, f"unpacked{format_of(path)}")
        with open_bytes(path) as packed, plain.open("wb") as file:
            shutil.copyfileobj(packed, file)
        yield plain


def require_bounded_zip(file: Path, path: AnyPath) -> None:
    """For a zip that another library will open. `file` is `path`, or its unpacked copy."""

    def sizes(archive: zipfile.ZipFile) -> Iterator[int]:
        for member in map(copy.copy, archive.infolist()):
            member.file_size = sys.maxsize  # Python stops at the size that the zip claims, and others do not.
            with _open_member(archive, member, path) as stream:
                yield from _chunk_sizes(stream)

    with reading(path), zipfile.ZipFile(file) as archive:
        require_bounded_size(sizes(archive), path)


def require_bounded_size(sizes: Iterable[int], path: AnyPath) -> None:
    """`sizes` are those of the parts of `path` once inflated, and are taken only as far as the limit."""
    left = max(MAX_INFLATED_BYTES, MAX_INFLATION * _size_and_time(path)[0])
    for size in sizes:
        if (left := left - size) < 0:
            raise InputError(
                f"{path} inflates to over {MAX_INFLATED_BYTES:,} bytes and {MAX_INFLATION} times its size; "
                "if you trust it, save its text without compression"
            )


@contextlib.contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(f"cannot read {path}: {reason_of(error)}") from error


def _open(path: AnyPath) -> IO[bytes]:
    # The `readline` of fsspec's files takes no limit.
    return path.open("rb") if isinstance(path, Path) else io.BufferedReader(path.open("rb"), 2**20)


def _size_and_time(path: AnyPath) -> tuple[int, int]:
    if isinstance(path, Path):
        return path.stat().st_size, path.stat().st_mtime_ns
    status = path.stat()
    return status.length, status.mtime


def _is_packed(path: AnyPath) -> bool:
    return path.suffix.lower() in (*COMPRESSIONS, ".zip")


@functools.lru_cache(maxsize=256)
def _require_bounded(path: AnyPath, *version: int) -> None:
    """Inflating alone is a hundred times faster than parsing, so it goes first, once for each version of a file."""
    with _unpacked(path) as file:
        require_bounded_size(_chunk_sizes(file), path)


def _chunk_sizes(file: IO[bytes]) -> Iterator[int]:
    return map(len, iter(functools.partial(file.read, 2**20), b""))


@contextlib.contextmanager
def _unpacked(path: AnyPath) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(_open(path))
        if wrap := COMPRESSIONS.get(path.suffix.lower()):
            file = stack.enter_context(wrap(file, "rb"))
        elif path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file))
            file = stack.enter_context(_open_member(archive, _only_member(archive, path), path))
        yield file


def _only_member(archive: zipfile.ZipFile, path: AnyPath) -> zipfile.ZipInfo:
    """Folders, and the hidden files that macOS adds, do not count."""
    members = [
        member
        for member in archive.infolist()
        if not (member.filename.endswith("/") or PurePosixPath(member.filename).name.startswith("."))
    ]
    if len(members) != 1:
        names = [member.filename for member in members[:5]]
        raise InputError(f"{path} holds {len(members)} files, not one ({names}); unpack it, and name those to read")
    return members[0]


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: AnyPath) -> IO[bytes]:
    # `zipfile` inflates the other methods without a bound on the memory.
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{path} has a password, or another compression than deflate; unpack it first")
    return archive.open(member)
