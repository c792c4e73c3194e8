"""Lines of UTF-8 text, from one file or from several whose lines correspond."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar

from transformer_jax.data.readers.compression import open_bytes
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote

Pair = tuple[str, str]  # A source and its target.
Item = TypeVar("Item")

MAX_LINE_BYTES = 1_000_000
_ITEMS_PER_CHUNK, _CHARACTERS_PER_CHUNK = 20_000, 4_000_000
SAVE_AS_UTF8 = 'save the file as UTF-8, and a spreadsheet as "CSV UTF-8"'


def read_lines(path: AnyPath) -> Iterator[str]:
    """Streams the lines of a file, without their line endings. The file may be compressed or remote."""
    path = local_or_remote(path)
    with open_bytes(path) as file:
        yield from decode_lines(file, str(path))


def decode_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """Only LF or CRLF ends a line. Any other separator could shift one side of a corpus against the other."""
    for number, raw in enumerate(iter(functools.partial(stream.readline, MAX_LINE_BYTES + 1), b""), start=1):
        if len(raw) > MAX_LINE_BYTES:
            raise InputError(
                f"{name}, line {number}: longer than {MAX_LINE_BYTES:,} bytes; only LF or CRLF ends a line"
            )
        try:
            # Files joined with `cat` or `paste` can have a byte order mark at the start of any line or cell.
            line = raw.decode().replace("\ufeff", "")
        except UnicodeDecodeError as error:
            raise InputError(f"{name}, line {number}: not valid UTF-8; {SAVE_AS_UTF8}") from error
        if "\0" in line:
            raise InputError(f"{name}, line {number}: a NUL, as in UTF-16 or a binary or damaged file; {SAVE_AS_UTF8}")
        if number == 1 and not line.endswith("\n") and "\r" in line.rstrip("\r"):
            raise InputError(f"{name} has CRs and no LF, and a CR alone does not end a line; save it with LF or CRLF")
        if line:
            yield line.removesuffix("\n").removesuffix("\r")


def in_chunks(items: Iterable[Item], characters_in: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Lists of consecutive items that take little memory, whether the items are sentences or whole documents."""
    chunk, characters = [], 0
    for item in items:
        chunk.append(item)
        characters += characters_in(item)
        if len(chunk) == _ITEMS_PER_CHUNK or characters >= _CHARACTERS_PER_CHUNK:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def read_line_pairs(source: AnyPath, target: AnyPath) -> Iterator[Pair]:
    """Streams the lines of two files side by side, and raises at the end if their lengths differ."""
    source_size = target_size = 0
    for left, right in itertools.zip_longest(read_lines(source), read_lines(target)):
        source_size, target_size = source_size + (left is not None), target_size + (right is not None)
        if source_size == target_size:
            yield left, right
    _require_aligned(source, source_size, target, target_size)


def read_aligned(source: AnyPath, *targets: AnyPath) -> list[list[str]]:
    """Reads files of equal length into memory. Each is read only once, so it may be a pipe."""
    sides = [list(read_lines(path)) for path in (source, *targets)]
    for target, lines in zip(targets, sides[1:], strict=True):
        _require_aligned(source, len(sides[0]), target, len(lines))
    return sides


def _require_aligned(source: AnyPath, source_size: int, target: AnyPath, target_size: int) -> None:
    if source_size != target_size:
        raise InputError(
            f"{source} has {source_size} lines but {target} has {target_size}; "
            "line n of one must translate line n of the other"
        )
    if source_size == 0:
        raise InputError(f"{source} and {target} are empty")
