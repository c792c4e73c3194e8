"""Lines of UTF-8 text, in plain or gzipped files."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from transformer_jax.errors import InputError


def read_lines(path: Path) -> Iterator[str]:
    """The file's lines, without their endings. A name that ends in `.gz` is gzipped."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            yield from decode_lines(file, str(path))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def decode_lines(stream: Iterable[bytes], name: str) -> Iterator[str]:
    """Only LF or CRLF ends a line: any other separator would shift one side of a corpus against the other."""
    for number, raw in enumerate(stream, start=1):
        try:
            # Files joined with `cat` have a byte order mark at the start of any line.
            line = raw.decode().lstrip("\ufeff")
        except UnicodeDecodeError as error:
            raise InputError(f"{name}, line {number}: not valid UTF-8; save the file as UTF-8") from error
        if line:
            yield line.removesuffix("\n").removesuffix("\r")


def encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
