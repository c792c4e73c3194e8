"""Formats whose records have named fields, which may be nested: JSON, JSON Lines and Parquet. All are streamed."""

import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from transformer_jax.data.readers.columns import Location, TableFile, choose_columns, short_list
from transformer_jax.data.readers.compression import as_plain_file, open_bytes, require_bounded_size
from transformer_jax.data.readers.text import MAX_LINE_BYTES, SAVE_AS_UTF8, Pair, read_lines

Records = Iterator[tuple[Location, Any]]

_DECODER = json.JSONDecoder(parse_float=str, parse_int=str)  # Numbers stay as they were written: 1.10 is not 1.1.
_WHITESPACE = re.compile(r"[\s\ufeff]*")
_PARQUET_BATCH_ROWS = 1024


def json_lines_pairs(file: TableFile) -> Iterator[Pair]:
    return _pairs_from_records(file, _json_lines(file), _json_fields(file))


def json_pairs(file: TableFile) -> Iterator[Pair]:
    """A `.json` file holds either one array of records, or JSON Lines."""
    records = _json_array(file) if _is_one_array(file) else _json_lines(file)
    return _pairs_from_records(file, records, _json_fields(file))


def parquet_pairs(file: TableFile) -> Iterator[Pair]:
    return _pairs_from_records(file, _parquet_rows(file), file.columns)


def _pairs_from_records(
    file: TableFile, records: Iterable[tuple[Location, Any]], columns: Sequence[str | int] | None
) -> Iterator[Pair]:
    """A field's name is its dotted path, in which the items of a list count from 1."""
    previous_names, indices = None, []
    for location, record in records:
        try:
            fields = list(_flatten(record, ""))
            if (names := [name for name, _ in fields]) != previous_names:
                default = names if names == ["1", "2"] else None  # A list of two items is a pair.
                previous_names, indices = names, choose_columns(file, location, columns or default, names)
            if not indices:
                problem = f"it is unclear which two of the fields {short_list(names)} are the pair"
                raise file.layout_error(location, problem, f"choose them with {file.key}.columns")
            yield _field_text(fields[indices[0]][1]), _field_text(fields[indices[1]][1])
        except RecursionError as error:
            raise file.error(location, "the record is nested too deeply") from error
        except (UnicodeEncodeError, UnicodeDecodeError) as error:
            raise file.error(location, f"a text is not valid Unicode ({error.reason}); fix or remove it") from error


def _flatten(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path[1:], value
        return
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value, start=1):
        yield from _flatten(inner, f"{path}.{name}")


def _field_text(value: Any) -> str:
    if isinstance(value, str):
        value.encode()  # Raises on a lone surrogate, which a JSON escape can produce.
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for a missing text.
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return value.decode() if isinstance(value, bytes) else str(value)


def _parquet_rows(file: TableFile) -> Records:
    arrow, parquet = file.import_library("pyarrow"), file.import_library("pyarrow.parquet")
    with as_plain_file(file.path) as path:
        try:
            # Without a buffer, or with pre-buffering, pyarrow reads a whole row group at once.
            with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                require_bounded_size((group.total_byte_size for group in groups), file.path)
                if len(set(names := table.schema_arrow.names)) < len(names):
                    raise file.error(None, "two columns have the same name; rename one")
                batches = table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
                rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
                yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
        except (arrow.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            reason = " ".join(str(error).split())
            raise file.error(None, f"cannot be read as Parquet ({reason}); write or fetch it again") from error


def _json_fields(file: TableFile) -> list[str]:
    """The fields of a JSON object have no order, so a column number can only mean an item of a list."""
    return [str(column) for column in file.columns or ()]


def _json_lines(file: TableFile) -> Records:
    for line, text in enumerate(read_lines(file.path), start=1):
        if text.strip():
            try:
                yield line, _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                fix = "write one record per line, or in a .json file, one array of records"
                raise file.error(line, f"not one whole JSON value ({error}); {fix}") from error


def _is_one_array(file: TableFile) -> bool:
    """In JSON Lines a record may be an array too, but then more lines follow it, or its items are not records."""
    with open_bytes(file.path) as stream:
        start = stream.read(MAX_LINE_BYTES).decode(errors="replace").replace("\ufeff", "").strip()
    if not re.match(r"\[\s*[]{[]", start):
        return False
    first_line, _, rest = start.partition("\n")
    try:
        _DECODER.decode(first_line)
    except (ValueError, RecursionError):
        return True
    return not rest


def _json_array(file: TableFile) -> Records:
    """Decodes one item at a time with `json`, because streaming parsers such as ijson reject the NaN of pandas."""
    location = "record 1"
    with open_bytes(file.path) as stream:
        try:
            scanner = _JsonScanner(io.TextIOWrapper(stream, "utf-8"))
            scanner.consume("[")
            for number in itertools.count(1):
                location = f"record {number}"
                if number == 1 and scanner.consume("]"):
                    break
                yield location, scanner.read_value()
                if scanner.consume("]"):
                    break
                if not scanner.consume(","):
                    raise file.error(location, "neither , nor ] follows it; is the file cut off?")
            if scanner.peek():
                raise file.error(location, "more follows the end of the array; give each array as a separate file")
        except UnicodeDecodeError as error:
            raise file.error(None, f"not valid UTF-8; {SAVE_AS_UTF8}") from error
        except (json.JSONDecodeError, RecursionError) as error:
            problem = f"not one whole JSON value of at most {MAX_LINE_BYTES:,} characters"
            raise file.error(location, f"{problem} ({getattr(error, 'msg', error)}); fix or remove it") from error


class _JsonScanner:
    """A position in a stream of JSON, with enough text buffered after it to hold the longest allowed record."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._buffer, self._position = stream, "", 0

    def peek(self) -> str:
        """The next character after any whitespace, or an empty string at the end."""
        while True:
            self._position = _WHITESPACE.match(self._buffer, self._position).end()  # type: ignore[union-attr]
            is_filled = len(self._buffer) - self._position > MAX_LINE_BYTES
            if is_filled or not (more := self._stream.read(MAX_LINE_BYTES)):
                return self._buffer[self._position : self._position + 1]
            self._buffer, self._position = self._buffer[self._position :] + more, 0

    def consume(self, character: str) -> bool:
        is_next = self.peek() == character
        self._position += is_next
        return is_next

    def read_value(self) -> Any:
        self.peek()
        value, self._position = _DECODER.raw_decode(self._buffer, self._position)
        return value
