"""Which row of a table, if any, names its columns.

A first row is the header if it names a source and a target column, and a pair if it has the end of a sentence. Any
other could be either, so it is refused until the config says which.
"""

import re
from collections.abc import Sequence

from transformer_jax.data.readers.columns import folded, listed, matches
from transformer_jax.data.readers.table_file import TableFile

Row = tuple[int, list[str]]  # A line number, and the cells.

SOURCE_NAME, TARGET_NAME = (
    re.compile(rf"({names})([ _-]\w+){{0,2}}", re.IGNORECASE) for names in ("source|src", "target|tgt|trg")
)
# After the Latin marks come those of Chinese, Arabic, Devanagari, Armenian, Ethiopic, Burmese and Khmer.
_SENTENCE_END = re.compile(r"[.!?…](?!\w)|[\u3002\uff01\uff1f\u061f\u06d4\u0964\u0589\u1362\u104b\u17d4]")
_TITLE_ROWS = 10
_OF_SOURCES, _OF_TARGETS = re.compile("source|src|input|origin"), re.compile("target|tgt|trg|output|translat|referen")


def find_header(file: TableFile, sample: Sequence[Row]) -> int | None:
    """Its place among the rows. Those above it are a title."""
    if place := _header_place(file, sample):
        # Unless names have found it, the header is only the first full row.
        for line, cells in sample[: place if _column_names(file) else place + 1]:
            if _count_sentences(cells) > 1:
                problem = f"{listed(cells)} may be a pair, but the header would be line {sample[place][0]}"
                file.doubt(line, f"{problem}; start the file with a header that names each column")
    return place


def _header_place(file: TableFile, sample: Sequence[Row]) -> int | None:
    first = next((place for place, (_, cells) in enumerate(sample) if len(filled(cells)) > 1), 0)
    if named := _column_names(file):
        rows = (place for place, (_, cells) in enumerate(sample) if all(matches(name, cells) for name in named))
        if file.header is False:
            file.warn(None, f"{file.key}.header=false has no effect, for {file.key}.columns has names")
        return next(rows, first)
    if file.header is False:
        return None
    line, cells = sample[first]
    for later, others in sample[first + 1 : first + _TITLE_ROWS]:
        if _names_both_sides(others) and sorted(map(folded, others)) != sorted(map(folded, cells)):
            file.doubt(
                later,
                f"{listed(others)} may be a header under a title; if so, put two of its names in {file.key}.columns, "
                f"and if not, set {file.key}.header=false",
            )
    if file.header or _names_both_sides(cells):
        return first
    chosen = [cell for number, cell in enumerate(cells, start=1) if not file.columns or number in file.columns]
    if len(filled(cells)) < 2 or _count_sentences(chosen):
        return None
    file.doubt(
        line,
        f"{listed(cells)} may be a header or a pair; set {file.key}.header to true or false, "
        f"or if it stands above the header, put two of that one's names in {file.key}.columns",
    )
    return first if file.assumed_header else None


def looks_reversed(first: str, second: str) -> bool:
    """Whether two columns' names say that the target comes first, as `target_text` and `source_text` do."""

    def role(name: str) -> int:
        return bool(_OF_TARGETS.search(folded(name))) - bool(_OF_SOURCES.search(folded(name)))

    return role(first) > role(second)


def filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _column_names(file: TableFile) -> list[str]:
    return [column for column in file.columns or () if isinstance(column, str)]


def _names_both_sides(cells: Sequence[str]) -> bool:
    return all(any(name.fullmatch(cell.strip()) for cell in cells) for name in (SOURCE_NAME, TARGET_NAME))


def _count_sentences(cells: Sequence[str]) -> int:
    return sum(bool(_SENTENCE_END.search(cell)) for cell in cells)
