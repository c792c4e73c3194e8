"""How release 1 read files, guesses and all, for the runs that it started. Never mend this.

It refuses nothing: what it reads is used only if it has the fingerprint that the run stored.
"""

import collections
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from transformer_jax.data.readers.archives import format_of, open_bytes
from transformer_jax.data.readers.table_file import TableFile
from transformer_jax.data.readers.text import MAX_LINE_BYTES

# What a file that release 1 did not read can raise here.
FAULTS = (ValueError, LookupError, csv.Error, RecursionError)

_USUAL_NAMES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
_COULD_BE_A_NAME = re.compile(r"\w+([ -]\w+)?( \(\w+\))?")


def read_lines(path: Path) -> Iterator[str]:
    with open_bytes(path) as file:
        lines = (raw.decode().lstrip("\ufeff") for raw in iter(lambda: file.readline(MAX_LINE_BYTES), b""))
        yield from (line.removesuffix("\n").removesuffix("\r") for line in lines if line)


def read_table(file: TableFile) -> Iterator[tuple[str, str]]:
    ending = format_of(file.path)
    is_json = ending in (".jsonl", ".ndjson", ".json")
    for pair in _json_pairs(file) if is_json else _delimited_pairs(file, ending == ".csv"):
        source, target = (text.replace("\r\n", " ").replace("\n", " ").strip() for text in pair)
        yield source, target


def _delimited_pairs(file: TableFile, is_csv: bool) -> Iterator[list[str]]:
    def rows_by(separator: str) -> Iterator[list[str]]:
        lines = read_lines(file.path)
        rows: Iterator[list[str]] = (line.split(separator) for line in lines)
        if is_csv if file.quoted is None else file.quoted:
            rows = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
        return (cells for cells in rows if any(map(str.strip, cells)))

    def fit(separator: str) -> int:
        sample: list[list[str]] = []
        with contextlib.suppress(*FAULTS):
            sample.extend(itertools.islice(rows_by(separator), 100))
        return max(collections.Counter(len(cells) for cells in sample if len(cells) > 1).values(), default=0)

    rows = rows_by(file.separator or (max(",;\t|", key=fit) if is_csv else "\t"))
    sample = list(itertools.islice(rows, 100))
    header = _find_header(file, sample)
    names, body = ([], sample) if header is None else (_folded(sample[header]), sample[header + 1 :])
    if columns := file.columns or _usual_columns(names):
        places = [own - 1 if isinstance(own, int) else names.index(own.strip().casefold()) for own in columns]
    else:
        places = sorted({place for cells in [names, *body] for place, cell in enumerate(cells) if cell.strip()})
    return ([cells[place] for place in places] for cells in itertools.chain(body, rows) if _folded(cells) != names)


def _find_header(file: TableFile, sample: list[list[str]]) -> int | None:
    first = next((place for place, cells in enumerate(sample) if sum(map(bool, _folded(cells))) > 1), 0)
    if wanted := {column.strip().casefold() for column in file.columns or () if isinstance(column, str)}:
        return next((place for place, cells in enumerate(sample) if wanted <= set(_folded(cells))), first)
    names = [name for name in _folded(sample[first]) if name]
    guess = len(names) > 1 and all(map(_COULD_BE_A_NAME.fullmatch, names))
    return first if (guess if file.header is None else file.header) else None


def _json_pairs(file: TableFile) -> Iterator[list[str]]:
    for text in filter(str.strip, read_lines(file.path)):
        fields = dict(_flattened(json.loads(text)))
        columns = file.columns or _usual_columns([name.split(".")[-1] for name in fields])
        yield [_field(fields, str(column).casefold()) for column in columns]


def _field(fields: dict[str, Any], name: str) -> str:
    [value] = [fields[name]] if name in fields else [fields[path] for path in fields if path.endswith(f".{name}")]
    return "" if value is None else str(value)


def _flattened(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path.removeprefix(".").casefold(), value
        return
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value, start=1):
        yield from _flattened(inner, f"{path}.{name}")


def _usual_columns(names: list[str]) -> Sequence[str | int]:
    return next((pair for pair in _USUAL_NAMES if set(pair) <= set(names)), ())


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]
