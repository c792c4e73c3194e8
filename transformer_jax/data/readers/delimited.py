"""CSV and TSV."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator

from transformer_jax.data.readers.grids import SAMPLE_ROWS, grid_pairs, usual_width
from transformer_jax.data.readers.headers import Row, filled
from transformer_jax.data.readers.table_file import TableFile
from transformer_jax.data.readers.text import read_lines
from transformer_jax.errors import InputError

_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'"([^"]|"")*"')


def csv_pairs(file: TableFile) -> Iterator[tuple[str, str]]:
    quoted = file.quoted is not False
    rows = _rows(file, file.separator or _find_separator(file, quoted), quoted)
    return grid_pairs(file, rows, f"set {file.key}.separator")


def tsv_pairs(file: TableFile) -> Iterator[tuple[str, str]]:
    rows = _rows(file, file.separator or "\t", bool(file.quoted))
    mend = f"set {file.key}.separator, or if this is no TSV, end its name as its format does, such as .csv or .tmx"
    return grid_pairs(file, _with_plain_quotes(file, rows) if file.quoted is None else rows, mend)


def _rows(file: TableFile, separator: str, quoted: bool) -> Iterator[Row]:
    """All but the empty ones."""
    lines = read_lines(file.path)
    plain = enumerate((line.split(separator) for line in lines), start=1)
    return (row for row in (_quoted_rows(file, lines, separator) if quoted else plain) if any(map(str.strip, row[1])))


def _quoted_rows(file: TableFile, lines: Iterator[str], separator: str) -> Iterator[Row]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        problem = str(error).split(" - ")[0]
        if problem.startswith("new-line"):
            raise file.fault(start, "a CR alone does not end a line; save the file with LF or CRLF") from error
        if problem.startswith("field larger"):
            problem = f"a cell has over {csv.field_size_limit():,} characters; shorten it, or close its quote"
        raise file.fault(start, f"{problem}; if its quotes are text, set {file.key}.quoted=false") from error


def _with_plain_quotes(file: TableFile, rows: Iterator[Row]) -> Iterator[Row]:
    """The rows of a TSV, which is refused at its end if all its quotes are as a spreadsheet would add them.

    A spreadsheet encloses whole cells and doubles the quotes inside. It encloses either all text, or just the cells
    that have a quote or its country's list separator.
    """
    first, enclosed, doubled, all_text, marks = None, 0, False, True, {",", ";"}
    for number, (line, cells) in enumerate(rows):
        yield line, cells
        for cell in filled(cells):
            if '"' not in cell:
                all_text = all_text and (number == 0 or not any(map(str.isalpha, cell)))
            elif _QUOTED.fullmatch(cell):
                first, enclosed, doubled = first or line, enclosed + 1, doubled or '""' in cell[1:-1]
            else:
                yield from rows
                return
            marks = marks and {mark for mark in marks if (mark in cell) == ('"' in cell)}
    if first and (doubled or marks or (all_text and enclosed > 2)):
        raise file.fault(first, f"a spreadsheet may have added the quotes; set {file.key}.quoted to true or false")


def _find_separator(file: TableFile, quoted: bool) -> str:
    """The one that gives the most rows one number of cells, two at least."""
    counts = {}
    for separator in _SEPARATORS:
        sample: list[Row] = []
        with contextlib.suppress(InputError):  # The real reading reports it.
            sample.extend(itertools.islice(_rows(file, separator, quoted), SAMPLE_ROWS))
        width = usual_width([row for row in sample if len(row[1]) > 1])
        counts[separator] = sum(len(cells) == width for _, cells in sample)
    best = [separator for separator, count in counts.items() if count == max(counts.values())]
    if len(best) > 1 and counts[best[0]]:
        raise file.fault(None, f"{' or '.join(map(repr, best))} could be the separator; set {file.key}.separator")
    return best[0]
