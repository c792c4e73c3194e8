"""A sheet of an Excel or OpenDocument workbook. The library holds it all in memory."""

import zipfile
from collections.abc import Iterator
from typing import Any

from transformer_jax.data.readers.archives import as_plain_file, require_bounded_zip
from transformer_jax.data.readers.columns import folded, listed
from transformer_jax.data.readers.grids import grid_pairs
from transformer_jax.data.readers.table_file import TableFile


def workbook_pairs(file: TableFile) -> Iterator[tuple[str, str]]:
    calamine = file.library("python_calamine")
    with as_plain_file(file.path) as path:
        if zipfile.is_zipfile(path):  # All are, but for the old `.xls`.
            require_bounded_zip(path, file.path)
        try:
            with calamine.CalamineWorkbook.from_path(path) as workbook:
                sheet = _sheet(file, workbook, calamine.SheetVisibleEnum.Visible)
        except calamine.CalamineError as error:
            problem = f"cannot be read as a workbook ({error})"
            raise file.fault(None, f'{problem}; save it again without a password, or as "CSV UTF-8"') from error
    if sheet and sheet.start:
        margin = [""] * sheet.start[1]  # The library leaves out empty columns on the left, though not rows above.
        rows = ((line, [*margin, *map(_text, cells)]) for line, cells in enumerate(sheet.iter_rows(), start=1))
        yield from grid_pairs(file, (row for row in rows if any(map(str.strip, row[1]))), "give each side its own")


def _sheet(file: TableFile, workbook: Any, visible: Any) -> Any:
    if file.sheet is not None:
        name = next((name for name in workbook.sheet_names if folded(name) == folded(file.sheet)), None)
        if name is None:
            raise file.fault(None, f"{file.key}.sheet is {file.sheet!r}, not one of {listed(workbook.sheet_names)}")
        return workbook.get_sheet_by_name(name)
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible]
    sheets = (sheet for sheet in map(workbook.get_sheet_by_name, names) if sheet.start)
    first = next(sheets, None)
    if next(sheets, None):
        raise file.fault(None, f"it has the sheets {listed(names)}; choose one with {file.key}.sheet")
    return first


def _text(cell: Any) -> str:
    """A workbook keeps every number as a float, of which it shows 15 digits."""
    if isinstance(cell, bool):
        return str(cell).upper()
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)
