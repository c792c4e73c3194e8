"""Pairs from rows of cells, whether a text file or a workbook held them."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from transformer_jax.data.readers.columns import choose, folded, listed, oriented
from transformer_jax.data.readers.headers import Row, filled, find_header, looks_reversed
from transformer_jax.data.readers.table_file import TableFile

SAMPLE_ROWS = 100
_ROWS_TO_COUNT = 10


def grid_pairs(file: TableFile, rows: Iterator[Row], one_column_mend: str) -> Iterator[tuple[str, str]]:
    """`rows` has no empty ones."""
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    if not sample:
        return
    header = find_header(file, sample)
    body = sample if header is None else sample[header + 1 :]
    names = [""] * usual_width(body) if header is None else sample[header][1]
    if len(names) < 2:
        raise file.fault(None, f"there is only one column; {one_column_mend}")
    columns = itertools.zip_longest(names, *(cells[: len(names)] for _, cells in body), fillvalue="")
    used = [place for place, column in enumerate(columns) if filled(column)]
    places = choose(file, None, file.columns, names) or oriented(file, _only_two(file, names, used, body), names)
    common = len(body[0][1]) if len(body) > 1 and len({len(cells) for _, cells in body}) == 1 else None
    repeat, last = [folded(name) for name in filled(names)], max(places)
    for line, cells in itertools.chain(body, rows):
        if len(cells) != len(names):
            _require_no_slip(file, (line, cells), names, last, max(used, default=0), len(cells) == common)
        # Files joined with `cat` repeat the header.
        if folded(cells[last]) in repeat and sorted(own := [folded(cell) for cell in filled(cells)]) == sorted(repeat):
            if own != repeat:
                raise file.fault(line, "the header again, in another order; give each part as a file of its own")
        else:
            yield cells[places[0]], cells[places[1]]


def usual_width(rows: Sequence[Row]) -> int:
    return next((width for width, _ in collections.Counter(len(cells) for _, cells in rows).most_common()), 0)


def _only_two(file: TableFile, names: Sequence[str], used: list[int], body: Sequence[Row]) -> list[int]:
    if len(used) != 2:
        among = f", {listed([names[place] for place in used])}" if any(names) else ""
        raise file.fault(None, f"there are {len(used)} columns{among}; choose two, as in {file.key}.columns=[1,2]")
    first, second = (names[place].strip() for place in used)
    if looks_reversed(first, second):
        mend = f"say which is the source, as in {file.key}.columns=[{used[1] + 1},{used[0] + 1}]"
        raise file.fault(None, f"{first!r} comes before {second!r}; {mend}")
    counts = [[str(start + row) for row in range(_ROWS_TO_COUNT)] for start in range(3)]
    for place in used:  # A column of texts that was saved with its index looks like pairs.
        if ["".join(cells[place : place + 1]).strip() for _, cells in body[1 : 1 + _ROWS_TO_COUNT]] in counts:
            fix = f"if they are one side of the pairs, set {file.key}.columns=[{used[0] + 1},{used[1] + 1}]"
            file.doubt(None, f"column {place + 1} holds row numbers; {fix}")
    return used


def _require_no_slip(file: TableFile, row: Row, names: Sequence[str], last: int, last_used: int, common: bool) -> None:
    """A cell too many or too few before the `last` chosen one would put other columns in the pair's place.

    A width that is `common` to all the first rows is the writer's habit, such as a separator at each one's end.
    """
    line, cells = row
    is_short, is_broken_off = len(cells) <= last_used, _is_broken_off(file, cells)
    may_have_slipped = filled(cells[last + 1 :]) if len(cells) > len(names) else is_short and last > 1
    misfits = len(cells) <= last or filled(cells[len(names) :])
    if misfits or (may_have_slipped and not common) or (is_short and is_broken_off):
        mend = "is a separator missing, or in the text?"
        if is_broken_off:
            mend = f"if its quotes enclose a separator or a line break, set {file.key}.quoted=true"
        raise file.fault(line, f"{len(cells)} cell(s), not {len(names)}; {mend}")
    if is_short and not file.columns:  # Notes after the pair may be left off, or a separator within it.
        fix = f"add the missing separators, or if only the last cells are left off, set {file.key}.columns"
        file.doubt(line, f"{len(cells)} cell(s), not {len(names)}; {fix}")
    elif is_short:
        file.warn(line, f"this row, and maybe others, has under {len(names)} cells; the last are taken to be missing")


def _is_broken_off(file: TableFile, cells: Sequence[str]) -> bool:
    """Whether a cell opens or closes quotes that go on in another."""
    return not file.quoted and any(cell.count('"') % 2 and '"' in (cell[0], cell[-1]) for cell in cells)
