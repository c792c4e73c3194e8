"""Formats with rows of cells: CSV, TSV, and Excel or OpenDocument workbooks.

Each format yields its non-empty rows to `_pairs_from_rows`, which finds the header and the two columns. A first row is
the header if it names a source and a target column, and a pair if it contains the end of a sentence. Any other first
row could be either, so it is refused until the config says which it is.
"""

import collections
import contextlib
import csv
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

from transformer_jax.data.readers.columns import (
    SAMPLE_ROWS,
    TableFile,
    choose_columns,
    fold,
    matching_columns,
    order_by_language,
    short_list,
)
from transformer_jax.data.readers.compression import as_plain_file, require_bounded_zip
from transformer_jax.data.readers.text import Pair, read_lines
from transformer_jax.errors import InputError

Row = tuple[int, list[str]]  # A line number and the cells.

SOURCE_NAME = re.compile(r"(source|src)([ _-]\w+){0,2}", re.IGNORECASE)
TARGET_NAME = re.compile(r"(target|tgt|trg)([ _-]\w+){0,2}", re.IGNORECASE)
QUOTED_CELL = re.compile(r'"([^"]|"")*"')
_SOURCE_HINT, _TARGET_HINT = re.compile("source|src|input|origin"), re.compile("target|tgt|trg|output|translat|referen")
# After the Latin marks come those of Chinese, Arabic, Devanagari, Armenian, Ethiopic, Burmese and Khmer.
_SENTENCE_END = re.compile(r"[.!?…](?!\w)|[\u3002\uff01\uff1f\u061f\u06d4\u0964\u0589\u1362\u104b\u17d4]")
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 10
_NUMBERED_ROWS = 10  # This many consecutive numbers show that a column is an index.


# CSV and TSV.


def csv_pairs(file: TableFile) -> Iterator[Pair]:
    quoted = file.quoted is not False
    rows = _delimited_rows(file, file.separator or _detect_separator(file, quoted), quoted)
    return _pairs_from_rows(file, rows, f"set {file.key}.separator")


def tsv_pairs(file: TableFile) -> Iterator[Pair]:
    rows = _delimited_rows(file, file.separator or "\t", bool(file.quoted))
    fix = (
        f"set {file.key}.separator, or if this is not a TSV, give it its format's extension, such as .csv or .tmx; "
        "to train on plain text, set task=denoising or task=language_model"
    )
    return _pairs_from_rows(file, _refuse_spreadsheet_quotes(file, rows) if file.quoted is None else rows, fix)


def _delimited_rows(file: TableFile, separator: str, quoted: bool) -> Iterator[Row]:
    lines = read_lines(file.path)
    plain_rows = enumerate((line.split(separator) for line in lines), start=1)
    rows = _quoted_rows(file, lines, separator) if quoted else plain_rows
    return (row for row in rows if any(map(str.strip, row[1])))


def _quoted_rows(file: TableFile, lines: Iterator[str], separator: str) -> Iterator[Row]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        problem = str(error).split(" - ")[0]
        if problem.startswith("new-line"):
            raise file.error(line, "a CR alone does not end a line; save the file with LF or CRLF") from error
        if problem.startswith("field larger"):
            problem = f"a cell has over {csv.field_size_limit():,} characters; shorten it, or close its quote"
        raise file.layout_error(line, problem, f"if its quotes are text, set {file.key}.quoted=false") from error


def _detect_separator(file: TableFile, quoted: bool) -> str:
    """The separator that splits the most rows into the same number of cells, which must be at least two."""
    scores = {}
    for separator in _SEPARATORS:
        sample: list[Row] = []
        with contextlib.suppress(InputError):  # If this separator wins, the real read reports the error.
            sample.extend(itertools.islice(_delimited_rows(file, separator, quoted), SAMPLE_ROWS))
        width = _most_common_width([row for row in sample if len(row[1]) > 1])
        scores[separator] = sum(len(cells) == width for _, cells in sample)
    best = [separator for separator, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and scores[best[0]]:
        problem = f"{' or '.join(map(repr, best))} could be the separator"
        raise file.layout_error(None, problem, f"set {file.key}.separator")
    return best[0]


def _refuse_spreadsheet_quotes(file: TableFile, rows: Iterator[Row]) -> Iterator[Row]:
    """Passes on the rows of a TSV, and raises at the end if all its quotes look as if a spreadsheet had added them.

    A spreadsheet encloses whole cells and doubles the quotes inside them. It quotes either all text cells, or exactly
    the cells that contain a quote or the locale's list separator (a comma or a semicolon).
    """
    first_line, quoted_cells, has_doubled_quotes, quotes_all_text, list_separators = None, 0, False, True, {",", ";"}
    for index, (line, cells) in enumerate(rows):
        yield line, cells
        for cell in _non_empty(cells):
            if '"' not in cell:
                quotes_all_text = quotes_all_text and (index == 0 or not any(map(str.isalpha, cell)))
            elif QUOTED_CELL.fullmatch(cell):
                first_line, quoted_cells = first_line or line, quoted_cells + 1
                has_doubled_quotes = has_doubled_quotes or '""' in cell[1:-1]
            else:  # No spreadsheet writes this cell, so the quotes are text.
                yield from rows
                return
            list_separators = list_separators and {mark for mark in list_separators if (mark in cell) == ('"' in cell)}
    if first_line and (has_doubled_quotes or list_separators or (quotes_all_text and quoted_cells > 2)):
        problem = "a spreadsheet may have added the quotes"
        raise file.layout_error(first_line, problem, f"set {file.key}.quoted to true or false")


# Workbooks. The library holds the whole sheet in memory.


def workbook_pairs(file: TableFile) -> Iterator[Pair]:
    calamine = file.import_library("python_calamine")
    with as_plain_file(file.path) as path:
        if zipfile.is_zipfile(path):  # Every format but the old `.xls` is a zip.
            require_bounded_zip(path, file.path)
        try:
            with calamine.CalamineWorkbook.from_path(path) as workbook:
                sheet = _choose_sheet(file, workbook, calamine.SheetVisibleEnum.Visible)
        except calamine.CalamineError as error:
            problem = f"cannot be read as a workbook ({error})"
            raise file.error(None, f'{problem}; save it again without a password, or as "CSV UTF-8"') from error
    if sheet and sheet.start:
        margin = [""] * sheet.start[1]  # The library omits empty columns on the left, but not empty rows at the top.
        rows = ((line, [*margin, *map(_cell_text, cells)]) for line, cells in enumerate(sheet.iter_rows(), start=1))
        non_empty_rows = (row for row in rows if any(map(str.strip, row[1])))
        yield from _pairs_from_rows(file, non_empty_rows, "put sources and targets in separate columns")


def _choose_sheet(file: TableFile, workbook: Any, visible: Any) -> Any:
    if file.sheet is not None:
        name = next((name for name in workbook.sheet_names if fold(name) == fold(file.sheet)), None)
        if name is None:
            raise file.error(None, f"{file.key}.sheet is {file.sheet!r}, not one of {short_list(workbook.sheet_names)}")
        return workbook.get_sheet_by_name(name)
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible]
    non_empty_sheets = (sheet for sheet in map(workbook.get_sheet_by_name, names) if sheet.start)
    first = next(non_empty_sheets, None)
    if next(non_empty_sheets, None):
        raise file.layout_error(None, f"it has the sheets {short_list(names)}", f"choose one with {file.key}.sheet")
    return first


def _cell_text(cell: Any) -> str:
    """A workbook stores every number as a float, and displays 15 digits of it."""
    if isinstance(cell, bool):
        return str(cell).upper()
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)


# From rows to pairs.


def _pairs_from_rows(file: TableFile, rows: Iterator[Row], fix_for_one_column: str) -> Iterator[Pair]:
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    if not sample:
        return
    header = _find_header(file, sample)
    body = sample if header is None else sample[header + 1 :]
    names = [""] * _most_common_width(body) if header is None else sample[header][1]
    if len(names) < 2:
        raise file.layout_error(None, "there is only one column", fix_for_one_column)
    columns = itertools.zip_longest(names, *(cells[: len(names)] for _, cells in body), fillvalue="")
    used = [index for index, column in enumerate(columns) if _non_empty(column)]
    chosen = choose_columns(file, None, file.columns, names)
    source, target = chosen or order_by_language(file, _only_two_columns(file, names, used, body), names)
    uniform_width = len(body[0][1]) if len(body) > 1 and len({len(cells) for _, cells in body}) == 1 else None
    header_cells, last = [fold(name) for name in _non_empty(names)], max(source, target)
    for line, cells in itertools.chain(body, rows):
        if len(cells) != len(names):
            _check_uneven_row(file, (line, cells), len(names), last, max(used, default=0), len(cells) == uniform_width)
        # Files joined with `cat` repeat the header.
        if fold(cells[last]) in header_cells and sorted(row := [*map(fold, _non_empty(cells))]) == sorted(header_cells):
            if row != header_cells:
                raise file.error(line, "the header again, in another order; give each part as a separate file")
        else:
            yield cells[source], cells[target]


def _only_two_columns(file: TableFile, names: Sequence[str], used: list[int], body: Sequence[Row]) -> list[int]:
    """With neither `columns` nor the usual names, exactly two columns may be in use, and the source must come first."""
    if len(used) != 2:
        listed = f", {short_list([names[index] for index in used])}" if any(names) else ""
        problem = f"there are {len(used)} columns{listed}"
        raise file.layout_error(None, problem, f"choose two, as in {file.key}.columns=[1,2]")
    first, second = (names[index].strip() for index in used)
    if _target_score(first) > _target_score(second):
        fix = f"say which is the source, as in {file.key}.columns=[{used[1] + 1},{used[0] + 1}]"
        raise file.layout_error(None, f"{first!r} comes before {second!r}", fix)
    row_numbers = [[str(start + row) for row in range(_NUMBERED_ROWS)] for start in range(3)]
    for index in used:  # One column of texts that was saved with its index looks like pairs.
        if ["".join(cells[index : index + 1]).strip() for _, cells in body[1 : 1 + _NUMBERED_ROWS]] in row_numbers:
            fix = f"if they are one side of the pairs, set {file.key}.columns=[{used[0] + 1},{used[1] + 1}]"
            raise file.layout_error(None, f"column {index + 1} holds row numbers", fix)
    return used


def _target_score(name: str) -> int:
    """1 for a column name that suggests targets, -1 for one that suggests sources, and otherwise 0."""
    return bool(_TARGET_HINT.search(fold(name))) - bool(_SOURCE_HINT.search(fold(name)))


def _check_uneven_row(file: TableFile, row: Row, width: int, last_chosen: int, last_used: int, is_usual: bool) -> None:
    """Refuses a row with too many or too few cells if that could have shifted other columns into the pair.

    `is_usual` means that all sampled rows have this row's width, for example because each ends in a separator.
    """
    line, cells = row
    is_short = len(cells) <= last_used
    has_open_quote = not file.quoted and any(cell.count('"') % 2 and '"' in (cell[0], cell[-1]) for cell in cells)
    may_have_shifted = _non_empty(cells[last_chosen + 1 :]) if len(cells) > width else is_short and last_chosen > 1
    does_not_fit = len(cells) <= last_chosen or _non_empty(cells[width:])
    problem = f"{len(cells)} cell(s), not {width}"
    if does_not_fit or (may_have_shifted and not is_usual) or (is_short and has_open_quote):
        fix = "is a separator missing, or in the text?"
        if has_open_quote:
            fix = f"if its quotes enclose a separator or a line break, set {file.key}.quoted=true"
        raise file.layout_error(line, problem, fix)
    if is_short and not file.columns:  # Either a note after the pair is missing, or the separator within the pair.
        fix = f"add the missing separators, or if only the last cells are missing, set {file.key}.columns"
        raise file.layout_error(line, problem, fix)
    if is_short:
        file.warn(line, f"this row, and maybe others, has under {width} cells; the last are taken to be missing")


def _find_header(file: TableFile, sample: Sequence[Row]) -> int | None:
    """The index of the header row, if there is one. Any rows above it are a title, and are skipped."""
    first = next((index for index, (_, cells) in enumerate(sample) if len(_non_empty(cells)) > 1), 0)
    if names := [column for column in file.columns or () if isinstance(column, str)]:
        if file.header is False:
            raise file.error(None, f"{file.key}.columns has names, which need a header; remove {file.key}.header=false")
        has_names = (i for i, (_, cells) in enumerate(sample) if all(matching_columns(name, cells) for name in names))
        header = next(has_names, first)
    elif file.header is False or not _is_header(file, sample, first):
        return None
    else:
        header = first
    # Below a title, a header that was not identified by its names is only the first full row, and may be a pair itself.
    for line, cells in sample[: header + 1 if header and not names else header]:
        if _count_sentences(cells) > 1:
            problem = f"{short_list(cells)} may be a pair, but the header would be line {sample[header][0]}"
            raise file.error(line, f"{problem}; start the file with a header that names each column")
    return header


def _is_header(file: TableFile, sample: Sequence[Row], index: int) -> bool:
    line, cells = sample[index]
    for later_line, later_cells in sample[index + 1 : index + _MAX_TITLE_ROWS]:
        if _names_both_sides(later_cells) and sorted(map(fold, later_cells)) != sorted(map(fold, cells)):
            fix = f"if so, put two of its names in {file.key}.columns, and if not, set {file.key}.header=false"
            raise file.layout_error(later_line, f"{short_list(later_cells)} may be a header under a title", fix)
    if file.header or _names_both_sides(cells):
        return True
    chosen = [cell for number, cell in enumerate(cells, start=1) if not file.columns or number in file.columns]
    if len(_non_empty(cells)) < 2 or _count_sentences(chosen):
        return False
    fix = f"set {file.key}.header to true or false, or if it is a title, put two column names in {file.key}.columns"
    raise file.layout_error(line, f"{short_list(cells)} may be a header or a pair", fix)


def _names_both_sides(cells: Sequence[str]) -> bool:
    return all(any(name.fullmatch(cell.strip()) for cell in cells) for name in (SOURCE_NAME, TARGET_NAME))


def _count_sentences(cells: Sequence[str]) -> int:
    return sum(bool(_SENTENCE_END.search(cell)) for cell in cells)


def _most_common_width(rows: Sequence[Row]) -> int:
    return next((width for width, _ in collections.Counter(len(cells) for _, cells in rows).most_common()), 0)


def _non_empty(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]
