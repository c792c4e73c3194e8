"""JSON records: one a line, or all in one array."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from transformer_jax.data.readers.archives import open_bytes
from transformer_jax.data.readers.records import record_pairs
from transformer_jax.data.readers.table_file import Place, TableFile
from transformer_jax.data.readers.text import MAX_LINE_BYTES, SAVE_AS_UTF8, read_lines

# Numbers stay as they are written: 1.10 is not 1.1.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str)
_SPACE = re.compile(r"[\s\ufeff]*")


def json_lines_pairs(file: TableFile) -> Iterator[tuple[str, str]]:
    return record_pairs(file, _lines(file), _names(file))


def json_pairs(file: TableFile) -> Iterator[tuple[str, str]]:
    """Both forms go by the ending `.json`."""
    return record_pairs(file, _array(file) if _is_one_array(file) else _lines(file), _names(file))


def _names(file: TableFile) -> list[str]:
    """A number names an item of a list. An object's fields have no order to count in."""
    return [str(column) for column in file.columns or ()]


def _lines(file: TableFile) -> Iterator[tuple[Place, Any]]:
    for line, text in enumerate(read_lines(file.path), start=1):
        if text.strip():
            try:
                yield line, _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                mend = "write one record a line, or in a .json, one array of records"
                raise file.fault(line, f"not one whole JSON value ({error}); {mend}") from error


def _is_one_array(file: TableFile) -> bool:
    """Lines may be arrays too, but then more follows the first, or it holds no records."""
    with open_bytes(file.path) as stream:
        start = stream.read(MAX_LINE_BYTES).decode(errors="replace").replace("\ufeff", "").strip()
    if not re.match(r"\[\s*[]{[]", start):
        return False
    first, _, rest = start.partition("\n")
    try:
        _DECODER.decode(first)
    except (ValueError, RecursionError):
        return True
    return not rest


def _array(file: TableFile) -> Iterator[tuple[Place, Any]]:
    """Decodes an item at a time with `json`, since streaming parsers such as ijson refuse the NaN of pandas."""
    place = "record 1"
    with open_bytes(file.path) as stream:
        try:
            text = _Window(io.TextIOWrapper(stream, "utf-8"))
            text.take("[")
            for number in itertools.count(1):
                place = f"record {number}"
                if number == 1 and text.take("]"):
                    break
                yield place, text.value()
                if text.take("]"):
                    break
                if not text.take(","):
                    raise file.fault(place, "neither , nor ] follows it; is the file cut off?")
            if text.next_character():
                raise file.fault(place, "more follows the end of the array; give each array as a file of its own")
        except UnicodeDecodeError as error:
            raise file.fault(None, f"not valid UTF-8; {SAVE_AS_UTF8}") from error
        except (json.JSONDecodeError, RecursionError) as error:
            problem = f"not one whole JSON value of at most {MAX_LINE_BYTES:,} characters"
            raise file.fault(place, f"{problem} ({getattr(error, 'msg', error)}); mend or remove it") from error


class _Window:
    """A place in a text, with enough read ahead to hold the longest record."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._text, self._at = stream, "", 0

    def next_character(self) -> str:
        """After any white space; an empty string at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at > MAX_LINE_BYTES or not (more := self._stream.read(MAX_LINE_BYTES)):
                return self._text[self._at : self._at + 1]
            self._text, self._at = self._text[self._at :] + more, 0

    def take(self, mark: str) -> bool:
        found = self.next_character() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.next_character()
        value, self._at = _DECODER.raw_decode(self._text, self._at)
        return value
