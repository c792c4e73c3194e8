"""Reading the file of `--glossary`, which has no config keys to describe its layout.

The first row is a pair of terms unless it has the usual column names, so a header is never guessed.
"""

import contextlib
import dataclasses
import re
import warnings

from transformer_jax.data.readers.columns import LayoutError
from transformer_jax.data.readers.spreadsheets import QUOTED_CELL, SOURCE_NAME, TARGET_NAME
from transformer_jax.data.readers.tables import Table
from transformer_jax.data.readers.text import Pair, read_lines
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote

_EXPECTED_LAYOUT = (
    "a glossary has a source term and a target term in each row, with a tab between them (or a comma, in a .csv); "
    "with more columns, name those two source and target"
)
_LIKELY_HEADER = re.compile(r"(english|en([-_]\w+)?)\t.*|.*\t(english|en([-_]\w+)?|translation)", re.IGNORECASE)


def read_glossary(path: AnyPath) -> dict[str, str]:
    entries: dict[str, str] = {}
    path = local_or_remote(path)
    for source, target in _without_header(path, _tab_separated_pairs(path) or _table_pairs(path)):
        if not (source and target):
            raise InputError(f"{path}: the term {source or target!r} has no counterpart; add one, or remove its row")
        if entries.setdefault(source, target) != target:
            raise InputError(f"{path}: {source!r} has two target terms, {entries[source]!r} and {target!r}; keep one")
    if not entries:
        warnings.warn(f"the glossary {path} has no terms", stacklevel=2)
    return entries


def _tab_separated_pairs(path: AnyPath) -> list[Pair]:
    """The pairs if every line has exactly one tab, whatever the extension; otherwise nothing. This works on a pipe."""
    try:
        rows = [[cell.strip() for cell in line.strip().split("\t")] for line in read_lines(path) if line.strip()]
    except InputError:
        if path.is_file():  # It may be a workbook. If it is not, `Table` reports the error.
            return []
        raise
    if any(len(row) != 2 for row in rows):
        if not path.is_file():
            raise InputError(f"{path} can be read only once, so each line needs one tab; or pass a file")
        return []
    if _has_spreadsheet_quotes(rows):
        rows = [[cell[1:-1].replace('""', '"').strip() if '"' in cell else cell for cell in row] for row in rows]
    return [(source, target) for source, target in rows]


def _has_spreadsheet_quotes(rows: list[list[str]]) -> bool:
    """A spreadsheet quotes all cells, or the cells that need it. Quotes around a plain target term alone are text."""
    quoted = [(side, cell) for row in rows for side, cell in enumerate(row) if '"' in cell]
    is_well_formed = all(QUOTED_CELL.fullmatch(cell) for _, cell in quoted)
    return is_well_formed and any(side == 0 or re.search('[",;]', cell[1:-1]) for side, cell in quoted)


def _table_pairs(path: AnyPath) -> list[Pair]:
    table = Table(path)
    table = dataclasses.replace(table, quoted=True) if table.accepts("quoted") else table
    try:
        return list(dataclasses.replace(table, header=False) if table.accepts("header") else table)
    except InputError as error:
        if table.accepts("header"):  # There may be more than two columns, with a header that names them.
            with contextlib.suppress(InputError):
                return list(dataclasses.replace(table, columns=("source", "target")))
        if isinstance(error, LayoutError):
            raise InputError(f"{error.problem}; {_EXPECTED_LAYOUT}") from error
        raise


def _without_header(path: AnyPath, pairs: list[Pair]) -> list[Pair]:
    first, second = header = pairs[0] if pairs else ("", "")
    if SOURCE_NAME.fullmatch(first) and TARGET_NAME.fullmatch(second):
        return [pair for pair in pairs if pair != header]
    if TARGET_NAME.fullmatch(first) and SOURCE_NAME.fullmatch(second):
        return [(pair[1], pair[0]) for pair in pairs if pair != header]
    if _LIKELY_HEADER.fullmatch(f"{first}\t{second}"):
        raise InputError(
            f"{path}: the first row, {first!r} and {second!r}, may be a header or a pair of terms; "
            "start the file with a header that names the columns source and target"
        )
    return pairs
