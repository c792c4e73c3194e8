"""Lines of UTF-8 text, in plain or compressed files."""

import bz2
import contextlib
import functools
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from transformer_jax.errors import InputError

MAX_LINE_BYTES = 1_000_000
COMPRESSIONS: dict[str, Callable[[IO[bytes], str], Any]] = {
    ".gz": lambda file, mode: gzip.GzipFile("", mode, fileobj=file, mtime=0),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def read_lines(path: Path) -> Iterator[str]:
    """The file's lines, without their endings."""
    try:
        with path.open("rb") as raw, through_compression(raw, path, "rb") as file:
            yield from decode_lines(file, str(path))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def decode_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """Only LF or CRLF ends a line: any other separator would shift one side of a corpus against the other."""
    for number, raw in enumerate(iter(functools.partial(stream.readline, MAX_LINE_BYTES + 1), b""), start=1):
        if len(raw) > MAX_LINE_BYTES:
            raise InputError(
                f"{name}, line {number}: longer than {MAX_LINE_BYTES:,} bytes; only LF or CRLF ends a line"
            )
        try:
            # Files joined with `cat` have a byte order mark at the start of any line.
            line = raw.decode().lstrip("\ufeff")
        except UnicodeDecodeError as error:
            mend = 'save the file as UTF-8, and a spreadsheet as "CSV UTF-8"'
            raise InputError(f"{name}, line {number}: not valid UTF-8; {mend}") from error
        if line:
            yield line.removesuffix("\n").removesuffix("\r")


def encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def through_compression(file: IO[bytes], path: Path, mode: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    """`file`, read or written through the compression that the end of `path` names, if any."""
    wrap = COMPRESSIONS.get(path.suffix.lower())
    return wrap(file, mode) if wrap else contextlib.nullcontext(file)
