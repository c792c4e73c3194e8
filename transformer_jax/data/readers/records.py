"""Pairs from records with named fields, which may nest: those of JSON and Parquet."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from transformer_jax.data.readers.columns import choose, listed
from transformer_jax.data.readers.table_file import Place, TableFile


def record_pairs(
    file: TableFile, records: Iterable[tuple[Place, Any]], columns: Sequence[str | int] | None
) -> Iterator[tuple[str, str]]:
    """A field's name is its dotted path, in which a list's items count from 1."""
    names, places = None, []
    for place, record in records:
        try:
            fields = list(_flattened(record, ""))
            if (own := [name for name, _ in fields]) != names:
                names, places = own, choose(file, place, columns or (own == ["1", "2"] and own) or None, own)
            if not places:
                raise file.fault(place, f"choose two of the fields {listed(own)} with {file.key}.columns")
            yield _text(fields[places[0]][1]), _text(fields[places[1]][1])
        except RecursionError as error:
            raise file.fault(place, "the record nests too deep") from error
        except UnicodeError as error:
            raise file.fault(place, f"a text is not valid Unicode ({error.reason}); mend or remove it") from error  # type: ignore[attr-defined]


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path[1:], value
        return
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value, start=1):
        yield from _flattened(inner, f"{path}.{name}")


def _text(value: Any) -> str:
    if isinstance(value, str):
        value.encode()  # An escape can spell half a character.
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for a missing text.
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return value.decode() if isinstance(value, bytes) else str(value)
