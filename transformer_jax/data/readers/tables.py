"""Sentence pairs from two columns of a TSV, CSV or JSON Lines file. What is ambiguous is refused, never guessed."""

import collections
import contextlib
import csv
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from transformer_jax.data.readers.text import COMPRESSIONS, read_lines
from transformer_jax.errors import InputError

Row = tuple[int, list[str]]  # A line number, and the cells.

_SAMPLE_ROWS = 100
_SEPARATORS = ",;\t|"
_USUAL_NAMES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
_HEADER_WORDS = {*itertools.chain(*_USUAL_NAMES), "text", "sentence", "translation", "input", "english", "en"}
_COULD_BE_A_NAME = re.compile(r"\w+([ -]\w+)?( \(\w+\))?")
_QUOTED = re.compile(r'"([^"]|"")*"')


@dataclasses.dataclass(frozen=True)
class Table:
    """Iterating gives the pairs. `key` is the config's name for this file, under which messages name the mend."""

    path: Path
    columns: Sequence[str | int] | None = None
    separator: str | None = None
    header: bool | None = None
    quoted: bool | None = None
    key: str = "data.train"

    def __iter__(self) -> Iterator[tuple[str, str]]:
        pairs = self._json_pairs() if self._suffix in (".jsonl", ".ndjson", ".json") else self._delimited_pairs()
        return ((_one_line(source), _one_line(target)) for source, target in pairs)

    @property
    def _suffix(self) -> str:
        name = Path(self.path.name.lower())
        return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix

    def _fault(self, line: int | None, problem: str) -> InputError:
        return InputError(f"{self.path}{f', line {line}' if line else ''}: {problem}")

    def _delimited_pairs(self) -> Iterator[Sequence[str]]:
        rows = self._rows(self.separator or (self._find_separator() if self._is_csv else "\t"))
        sample = list(itertools.islice(rows, _SAMPLE_ROWS))
        if not sample:
            return
        header = self._find_header(sample)
        body = sample if header is None else sample[header + 1 :]
        names = [] if header is None else _folded(sample[header][1])
        width = len(names) or _usual_width(body)
        places = self._places(names, [cells for _, cells in body], width)
        rest = itertools.chain(body, rows)
        for line, cells in self._with_plain_quotes(rest, body) if self.quoted is None and not self._is_csv else rest:
            if len(cells) <= max(places) or any(map(str.strip, cells[width:])):
                raise self._fault(line, f"{len(cells)} cell(s), not {width}; is a separator missing, or in the text?")
            if _folded(cells) != names:  # Files joined with `cat` repeat the header.
                yield [cells[place] for place in places]

    def _with_plain_quotes(self, rows: Iterator[Row], sample: list[Row]) -> Iterator[Row]:
        """The rows of a TSV, which is refused at its end if all its quotes are as a spreadsheet would add them."""
        suspect = sample[0][0] if len(sample) > 1 and all(map(_QUOTED.fullmatch, _filled(sample))) else None
        surely_text = False
        for line, cells in rows:
            for cell in (cell for cell in cells if '"' in cell):
                surely_text = surely_text or not _QUOTED.fullmatch(cell)
                suspect = suspect or (line if '""' in cell[1:-1] else None)
            yield line, cells
        if suspect and not surely_text:
            raise self._fault(
                suspect, f"a spreadsheet may have added the quotes; set {self.key}.quoted to true or false"
            )

    @property
    def _is_csv(self) -> bool:
        return self._suffix == ".csv"

    def _rows(self, separator: str) -> Iterator[Row]:
        """All but the empty ones."""
        lines = read_lines(self.path)
        if self._is_csv if self.quoted is None else self.quoted:
            rows = self._quoted_rows(lines, separator)
        else:
            rows = enumerate((line.split(separator) for line in lines), start=1)
        return (row for row in rows if any(map(str.strip, row[1])))

    def _quoted_rows(self, lines: Iterator[str], separator: str) -> Iterator[Row]:
        reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            problem = str(error).split(" - ")[0]
            if problem.startswith("new-line"):
                raise self._fault(start, "a CR alone does not end a line; save the file with LF or CRLF") from error
            raise self._fault(start, f"{problem}; if its quotes are text, set {self.key}.quoted=false") from error

    def _find_separator(self) -> str:
        """The one that gives the most rows one number of cells, two at least."""
        counts = {}
        for separator in _SEPARATORS:
            sample: list[Row] = []
            with contextlib.suppress(InputError):  # The real reading reports it.
                sample.extend(itertools.islice(self._rows(separator), _SAMPLE_ROWS))
            width = _usual_width([row for row in sample if len(row[1]) > 1])
            counts[separator] = sum(len(cells) == width for _, cells in sample)
        best = [separator for separator, count in counts.items() if count == max(counts.values())]
        if len(best) > 1 and counts[best[0]]:
            raise self._fault(None, f"{' or '.join(map(repr, best))} could be the separator; set {self.key}.separator")
        return best[0]

    def _find_header(self, sample: list[Row]) -> int | None:
        """Its place among the rows. Those above it are a title."""
        if wanted := {column.strip().casefold() for column in self.columns or () if isinstance(column, str)}:
            found = next((place for place, (_, cells) in enumerate(sample) if wanted <= set(_folded(cells))), None)
            return _first_full_row(sample) if found is None else found
        place = _first_full_row(sample)
        if self.header is not None:
            return place if self.header else None
        line, cells = sample[place]
        names = [name for name in _folded(cells) if name]
        if len(names) < 2 or not all(map(_COULD_BE_A_NAME.fullmatch, names)):
            return None
        if _HEADER_WORDS & set(re.split(r"[\W_]", " ".join(names))):
            return place
        raise self._fault(line, f"{cells} may be a header or a pair; set {self.key}.header to true or false")

    def _places(self, names: list[str], body: list[list[str]], width: int) -> list[int]:
        """Where the source and the target are in a row."""
        if width < 2:
            raise self._fault(None, f"there is only one column; set {self.key}.separator")
        columns = self.columns or _usual_columns(names)
        if not columns:
            used = [
                place for place in range(width) if any("".join(c[place : place + 1]).strip() for c in [names, *body])
            ]
            if len(used) != 2:
                raise self._fault(None, f"there are {len(used)} columns; choose two, as in {self.key}.columns=[1,2]")
            return used
        places = []
        for column in columns:
            name = str(column).strip().casefold()
            if not (column <= width if isinstance(column, int) else names.count(name) == 1):
                raise self._fault(None, f"{self.key}.columns has {column!r}, not one of the {names or width} columns")
            places.append(column - 1 if isinstance(column, int) else names.index(name))
        return places

    def _json_pairs(self) -> Iterator[Sequence[str]]:
        for line, text in enumerate(read_lines(self.path), start=1):
            if not text.strip():
                continue
            try:
                fields = dict(_flattened(json.loads(text)))
                json.dumps(fields, ensure_ascii=False).encode()  # An escape can spell half a character.
            except (ValueError, RecursionError) as error:
                raise self._fault(line, f"not one whole JSON value, as each line must be ({error})") from error
            columns = self.columns or _usual_columns([name.split(".")[-1] for name in fields])
            if not columns:
                raise self._fault(line, f"choose two of the fields {list(fields)} with {self.key}.columns")
            yield [self._field(line, fields, str(column).casefold()) for column in columns]

    def _field(self, line: int, fields: dict[str, Any], name: str) -> str:
        """`name` is a dotted path, or the end of one."""
        found = [fields[name]] if name in fields else [fields[path] for path in fields if path.endswith(f".{name}")]
        if len(found) != 1:
            raise self._fault(line, f"{self.key}.columns has {name!r}, not one of the fields {list(fields)}")
        return "" if found[0] is None else str(found[0])


def _flattened(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path.removeprefix(".").casefold(), value
        return
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value, start=1):
        yield from _flattened(inner, f"{path}.{name}")


def _usual_columns(names: list[str]) -> Sequence[str | int] | None:
    return next((pair for pair in _USUAL_NAMES if set(pair) <= set(names)), None)


def _usual_width(rows: list[Row]) -> int:
    return next((width for width, _ in collections.Counter(len(cells) for _, cells in rows).most_common()), 0)


def _first_full_row(rows: list[Row]) -> int:
    return next((place for place, row in enumerate(rows) if len(_filled([row])) > 1), 0)


def _filled(rows: list[Row]) -> list[str]:
    return [cell for _, cells in rows for cell in cells if cell.strip()]


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _one_line(text: str) -> str:
    return text.replace("\r\n", " ").replace("\n", " ").strip()
