"""`--glossary`: a table of pairs, with no keys to say how to read it.

Two words are a pair of terms unless they are the usual names of columns, so no row is ever guessed to be a header.
"""

import contextlib
import re
import warnings

from transformer_jax.data.readers.corpus import Pair
from transformer_jax.data.readers.headers import SOURCE_NAME, TARGET_NAME
from transformer_jax.data.readers.tables import Table
from transformer_jax.data.readers.text import read_lines
from transformer_jax.errors import InputError
from transformer_jax.files import AnyPath, local_or_remote

_KEY = "\0"  # Marks the table's advice about config keys, which a glossary does not have.
_MEND = (
    "a glossary has a source term and a target term in each row, with a tab between them (or a comma, in a .csv); "
    "with more columns, name those two source and target"
)
_RECORDS = re.compile(r"\.(json|jsonl|ndjson|parquet|pq|tmx|xlf|\w*xliff)")
_WORKBOOKS = re.compile(r"\.(xls\w?|ods)")
_MAYBE_HEADER = re.compile(r"(english|en([-_]\w+)?)\t.*|.*\t(english|en([-_]\w+)?|translation)", re.IGNORECASE)
_QUOTED = re.compile(r'"([^"]|"")*"')


def read_glossary(path: AnyPath) -> dict[str, str]:
    entries: dict[str, str] = {}
    path = local_or_remote(path)
    for source, target in _below_header(path, _plain_pairs(path) or _table_pairs(path)):
        if not (source and target):
            raise InputError(f"{path}: the term {source or target!r} has no counterpart; add one, or remove its row")
        if entries.setdefault(source, target) != target:
            raise InputError(f"{path}: {source!r} has two target terms, {entries[source]!r} and {target!r}; keep one")
    if not entries:
        warnings.warn(f"the glossary {path} has no terms", stacklevel=2)
    return entries


def _plain_pairs(path: AnyPath) -> list[Pair]:
    """If each line has one tab, it is a pair, whatever the file is called. So a pipe is read only once."""
    try:
        rows = [[cell.strip() for cell in line.strip().split("\t")] for line in read_lines(path) if line.strip()]
    except InputError:
        if path.is_file():  # It may be a workbook. If not, the table says what is wrong.
            return []
        raise
    if any(len(row) != 2 for row in rows):
        if not path.is_file():
            raise InputError(f"{path} can be read only once, so each line needs one tab; or pass a file")
        return []
    if _has_added_quotes(rows):
        rows = [[cell[1:-1].replace('""', '"').strip() if '"' in cell else cell for cell in row] for row in rows]
    return [(source, target) for source, target in rows]


def _has_added_quotes(rows: list[list[str]]) -> bool:
    """A spreadsheet quotes whole cells: all of them, or those that need it. A target alone may want its quotes."""
    quoted = [(side, cell) for row in rows for side, cell in enumerate(row) if '"' in cell]
    is_regular = all(_QUOTED.fullmatch(cell) for _, cell in quoted)
    return is_regular and any(side == 0 or re.search('[",;]', cell[1:-1]) for side, cell in quoted)


def _table_pairs(path: AnyPath) -> list[Pair]:
    endings = [suffix.lower() for suffix in path.suffixes]
    quoted = None if any(map(_WORKBOOKS.fullmatch, endings)) else True
    try:
        if any(map(_RECORDS.fullmatch, endings)):
            return list(Table(path, key=_KEY))
        return list(Table(path, header=False, quoted=quoted, key=_KEY))
    except InputError as error:
        if not any(map(_RECORDS.fullmatch, endings)):
            with contextlib.suppress(InputError):
                return list(Table(path, ("source", "target"), quoted=quoted, key=_KEY))
        raise InputError(_without_keys(str(error))) from error


def _without_keys(message: str) -> str:
    cause, *advice = message.split("; ")
    if _KEY in cause:
        cause = f"{cause.partition(': ')[0]}: it is unclear which two columns hold the terms"
    is_about_layout = _KEY in message or "separator" in message
    return "; ".join([cause, *([_MEND] if is_about_layout else advice)])


def _below_header(path: AnyPath, pairs: list[Pair]) -> list[Pair]:
    first, second = header = pairs[0] if pairs else ("", "")
    if SOURCE_NAME.fullmatch(first) and TARGET_NAME.fullmatch(second):
        return [pair for pair in pairs if pair != header]
    if TARGET_NAME.fullmatch(first) and SOURCE_NAME.fullmatch(second):
        return [(pair[1], pair[0]) for pair in pairs if pair != header]
    if _MAYBE_HEADER.fullmatch(f"{first}\t{second}"):
        raise InputError(
            f"{path}: the first row, {first!r} and {second!r}, may be a header or a pair of terms; "
            "start the file with a header that names the columns source and target"
        )
    return pairs
