"""Opening a file that may be compressed or alone in a zip, with a size limit against decompression bombs."""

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
# Text compresses about tenfold. A file is refused only if it exceeds both limits, so a small one may be repetitive.
MAX_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO = 256_000_000, 100


def format_of(path: AnyPath) -> str:
    """The extension of the file's content, in lower case: `.csv` for `a.CSV.gz`, and for a zip of `b.csv`."""
    if path.suffix.lower() == ".zip":
        with _explain_read_errors(path), _open(local_or_remote(path)) as file, zipfile.ZipFile(file) as archive:
            return PurePosixPath(_only_member(archive, path).filename).suffix.lower()
    return (Path(path.stem) if _is_compressed(path) else path).suffix.lower()


@contextlib.contextmanager
def open_bytes(path: AnyPath) -> Iterator[IO[bytes]]:
    """Yields the decompressed content. Errors while opening or reading become an `InputError`."""
    with _explain_read_errors(path):
        if _is_compressed(path) and path.is_file():  # A pipe can be read only once.
            _require_bounded(path, *_size_and_time(path))
        with _open_decompressed(path) as file:
            yield file


@contextlib.contextmanager
def as_plain_file(path: AnyPath) -> Iterator[Path]:
    """For libraries that need to seek: yields `path` itself, or a local, decompressed copy."""
    if isinstance(path, Path) and not _is_compressed(path):
        with open_bytes(path):  # So that a missing file has the usual message.
            yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, f"unpacked{format_of(path)}")
        with open_bytes(path) as content, plain.open("wb") as file:
            shutil.copyfileobj(content, file)
        yield plain


def require_bounded_zip(file: Path, path: AnyPath) -> None:
    """Applies the size limit to a zip that another library will open. `file` is `path`, or its decompressed copy."""

    def sizes(archive: zipfile.ZipFile) -> Iterator[int]:
        for member in map(copy.copy, archive.infolist()):
            member.file_size = sys.maxsize  # Python stops at the size that the zip claims, but other libraries do not.
            with _open_member(archive, member, path) as stream:
                yield from _chunk_sizes(stream)

    with _explain_read_errors(path), zipfile.ZipFile(file) as archive:
        require_bounded_size(sizes(archive), path)


def require_bounded_size(sizes: Iterable[int], path: AnyPath) -> None:
    """`sizes` yields the decompressed size of each part of `path`. It is consumed only up to the limit."""
    remaining = max(MAX_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * _size_and_time(path)[0])
    for size in sizes:
        if (remaining := remaining - size) < 0:
            raise InputError(
                f"{path} decompresses to over {MAX_DECOMPRESSED_BYTES:,} bytes and {MAX_COMPRESSION_RATIO} times "
                "its size; if you trust it, save its text without compression"
            )


@contextlib.contextmanager
def _explain_read_errors(path: AnyPath) -> Iterator[None]:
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


def _is_compressed(path: AnyPath) -> bool:
    return path.suffix.lower() in (*COMPRESSIONS, ".zip")


@functools.lru_cache(maxsize=256)
def _require_bounded(path: AnyPath, *version: int) -> None:
    """Decompressing is a hundred times faster than parsing, so this check runs first, once per version of a file."""
    with _open_decompressed(path) as file:
        require_bounded_size(_chunk_sizes(file), path)


def _chunk_sizes(file: IO[bytes]) -> Iterator[int]:
    return map(len, iter(functools.partial(file.read, 2**20), b""))


@contextlib.contextmanager
def _open_decompressed(path: AnyPath) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(_open(path))
        if wrap := COMPRESSIONS.get(path.suffix.lower()):
            file = stack.enter_context(wrap(file, "rb"))
        elif path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file))
            file = stack.enter_context(_open_member(archive, _only_member(archive, path), path))
        yield file


def _only_member(archive: zipfile.ZipFile, path: AnyPath) -> zipfile.ZipInfo:
    """Ignores folders, and the hidden files that macOS adds."""
    members = [
        member
        for member in archive.infolist()
        if not (member.filename.endswith("/") or PurePosixPath(member.filename).name.startswith("."))
    ]
    if len(members) != 1:
        names = [member.filename for member in members[:5]]
        raise InputError(f"{path} holds {len(members)} files, not one ({names}); unpack it, and name the files to read")
    return members[0]


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: AnyPath) -> IO[bytes]:
    # `zipfile` decompresses the other methods without a memory limit.
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{path} has a password, or another compression than deflate; unpack it first")
    return archive.open(member)
