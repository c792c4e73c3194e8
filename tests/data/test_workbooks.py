import datetime

import openpyxl
import pytest

import transformer_jax as tj
from transformer_jax.data.readers.tables import Table

PAIRS = [("A dog, a cat.", "Ein Hund; „Katze“."), ('"No."', "None")]


def read(folder, sheets, **options):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(folder / "a.xlsx")
    return list(Table(folder / "a.xlsx", **options))


@pytest.mark.parametrize("columns", [None, ("source", "target"), (3, 2)])
def test_a_sheet_is_read_like_a_csv_and_columns_count_from_a(tmp_path, columns):
    rows = [[], [None, "My pairs"], [None, "Target", "Source"], [], *([None, b, a] for a, b in PAIRS)]
    assert read(tmp_path, {"Hidden": [["x", "y"]], "Pairs": rows}, columns=columns) == PAIRS


def test_a_cell_that_is_not_text_gives_its_value(tmp_path):
    rows = [["src", "tgt"], [3, 0.1 + 0.2], [True, datetime.date(2020, 1, 2)], ["Two\nlines.", "#N/A"]]
    assert read(tmp_path, {"Pairs": rows}) == [("3", "0.3"), ("TRUE", "2020-01-02"), ("Two lines.", "")]


def test_of_several_sheets_one_must_be_named(tmp_path):
    sheets = {"Notes": [["Read me.", "Lies mich."]], "Pairs": PAIRS}
    for sheet in (None, "Pears"):
        with pytest.raises(tj.InputError, match=r"data\.train\.sheet") as caught:
            read(tmp_path, sheets, sheet=sheet)
        assert "'Notes', 'Pairs'" in str(caught.value)
    assert read(tmp_path, sheets, sheet="pairs") == PAIRS


def test_a_workbook_that_cannot_be_read_is_refused(tmp_path):
    with pytest.raises(tj.InputError, match=r"line 2.*data\.train\.header"):
        read(tmp_path, {"Pairs": [[], ["Dog", "Hund"]]})
    with pytest.raises(tj.InputError, match=r"data\.train\.separator has no effect"):
        read(tmp_path, {"Pairs": PAIRS}, separator=",")
    with pytest.raises(tj.InputError, match="cannot be read as a workbook"):  # It spans 300 million cells.
        read(tmp_path, {"Pairs": [*PAIRS, *[[]] * 20_000, {"XFD": "far away"}]})
    (tmp_path / "a.xlsx").write_text("A.\tB.\n")
    with pytest.raises(tj.InputError, match="cannot be read as a workbook"):
        list(Table(tmp_path / "a.xlsx"))
