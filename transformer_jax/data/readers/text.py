"""Lines of UTF-8 text, in plain or compressed files."""

import functools
from collections.abc import Iterable, Iterator
from typing import IO

from transformer_jax.data.readers.archives import open_bytes
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote

MAX_LINE_BYTES = 1_000_000
SAVE_AS_UTF8 = 'save the file as UTF-8, and a spreadsheet as "CSV UTF-8"'


def read_lines(path: AnyPath) -> Iterator[str]:
    """The file's lines, without their endings."""
    path = local_or_remote(path)
    with open_bytes(path) as file:
        yield from decode_lines(file, str(path))


def decode_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """Only LF or CRLF ends a line: any other separator would shift one side of a corpus against the other."""
    for number, raw in enumerate(iter(functools.partial(stream.readline, MAX_LINE_BYTES + 1), b""), start=1):
        if len(raw) > MAX_LINE_BYTES:
            raise InputError(
                f"{name}, line {number}: longer than {MAX_LINE_BYTES:,} bytes; only LF or CRLF ends a line"
            )
        try:
            # Files joined with `cat` or `paste` have a byte order mark at the start of any line or cell.
            line = raw.decode().replace("\ufeff", "")
        except UnicodeDecodeError as error:
            raise InputError(f"{name}, line {number}: not valid UTF-8; {SAVE_AS_UTF8}") from error
        if "\0" in line:
            raise InputError(f"{name}, line {number}: a NUL, as in UTF-16 or a binary or damaged file; {SAVE_AS_UTF8}")
        if number == 1 and not line.endswith("\n") and "\r" in line.rstrip("\r"):
            raise InputError(f"{name} has CRs and no LF, and a CR alone does not end a line; save it with LF or CRLF")
        if line:
            yield line.removesuffix("\n").removesuffix("\r")


def encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
