"""Sentence pairs from one file, in the format that its name ends in. What is ambiguous is refused, never guessed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from transformer_jax.data.readers.archives import format_of
from transformer_jax.data.readers.delimited import csv_pairs, tsv_pairs
from transformer_jax.data.readers.json_files import json_lines_pairs, json_pairs
from transformer_jax.data.readers.memories import tmx_pairs, xliff_pairs
from transformer_jax.data.readers.parquet import parquet_pairs
from transformer_jax.data.readers.table_file import TableFile
from transformer_jax.data.readers.workbooks import workbook_pairs

_OF_TEXT = ("separator", "header", "quoted")


class _Format(NamedTuple):
    """Of the settings that it does not follow, those `tolerated` get a warning, because release 1 ran with them."""

    pairs: Callable[[TableFile], Iterator[tuple[str, str]]]
    follows: tuple[str, ...] = ()
    tolerated: tuple[str, ...] = ()


FORMATS = {
    ".tsv": _Format(tsv_pairs, _OF_TEXT),
    ".csv": _Format(csv_pairs, _OF_TEXT),
    ".json": _Format(json_pairs, tolerated=_OF_TEXT),
    **dict.fromkeys((".jsonl", ".ndjson"), _Format(json_lines_pairs, tolerated=_OF_TEXT)),
    **dict.fromkeys((".parquet", ".pq"), _Format(parquet_pairs)),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _Format(workbook_pairs, ("header", "sheet"))),
    ".tmx": _Format(tmx_pairs),
    **dict.fromkeys((".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"), _Format(xliff_pairs)),
}


class Table(TableFile):
    """Iterating reads the pairs anew. A name with no ending of `FORMATS` is that of a TSV."""

    def __iter__(self) -> Iterator[tuple[str, str]]:
        ending = own if (own := format_of(self.path)) in FORMATS else ".tsv"
        form = FORMATS[ending]
        for name in (*_OF_TEXT, "sheet"):
            if getattr(self, name) is not None and name not in form.follows:
                problem = f"{self.key}.{name} has no effect on a {ending} file; remove it"
                if name not in form.tolerated:
                    raise self.fault(None, problem)
                self.warn(None, problem)
        return ((_one_line(source), _one_line(target)) for source, target in form.pairs(self))


def _one_line(text: str) -> str:
    return text.replace("\r\n", " ").replace("\n", " ").replace("\ufeff", "").strip()
