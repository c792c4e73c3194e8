"""Sentence pairs from one file, whose extension decides the format. An ambiguous file is refused, never guessed at."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from transformer_jax.data.readers.columns import TableFile
from transformer_jax.data.readers.compression import format_of
from transformer_jax.data.readers.records import json_lines_pairs, json_pairs, parquet_pairs
from transformer_jax.data.readers.spreadsheets import csv_pairs, tsv_pairs, workbook_pairs
from transformer_jax.data.readers.text import Pair
from transformer_jax.data.readers.tmx_xliff import tmx_pairs, xliff_pairs


class _Format(NamedTuple):
    read: Callable[[TableFile], Iterator[Pair]]
    settings: tuple[str, ...] = ()  # The optional fields of `TableFile` that apply to this format.


FORMATS = {
    ".tsv": _Format(tsv_pairs, ("separator", "header", "quoted")),
    ".csv": _Format(csv_pairs, ("separator", "header", "quoted")),
    ".json": _Format(json_pairs),
    **dict.fromkeys((".jsonl", ".ndjson"), _Format(json_lines_pairs)),
    **dict.fromkeys((".parquet", ".pq"), _Format(parquet_pairs)),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _Format(workbook_pairs, ("header", "sheet"))),
    ".tmx": _Format(tmx_pairs),
    **dict.fromkeys((".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"), _Format(xliff_pairs)),
}


class Table(TableFile):
    """Each iteration reads the pairs again. A file whose extension is not in `FORMATS` is read as TSV."""

    def accepts(self, setting: str) -> bool:
        """Whether the file's format has a use for `separator`, `header`, `quoted` or `sheet`."""
        return setting in FORMATS[self._extension()].settings

    def __iter__(self) -> Iterator[Pair]:
        for setting in ("separator", "header", "quoted", "sheet"):
            if getattr(self, setting) is not None and not self.accepts(setting):
                raise self.error(None, f"{self.key}.{setting} has no effect on a {self._extension()} file; remove it")
        return ((_one_line(source), _one_line(target)) for source, target in FORMATS[self._extension()].read(self))

    def _extension(self) -> str:
        return extension if (extension := format_of(self.path)) in FORMATS else ".tsv"


def _one_line(text: str) -> str:
    return text.replace("\r\n", " ").replace("\n", " ").replace("\ufeff", "").strip()
