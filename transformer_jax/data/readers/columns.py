"""Which two of a table's columns, a record's fields or a unit's languages are the source and the target."""

import re
from collections.abc import Sequence

from transformer_jax.data.readers.table_file import Place, TableFile

USUAL_NAMES = (("source", "target"), ("src", "tgt"), ("src", "trg"))
_LANGUAGE = re.compile(r"[a-z]{2,3}([-_][a-z\d]+)*")
# After an underscore only a region or a script counts, or `en` would find `en_notes`.
_SUBTAGS = re.compile(r"(-[A-Za-z\d]+|_([A-Z]{2}|[A-Z][a-z]{3}|\d{3}))+")
_MOST_LISTED = 12


def folded(name: str | int) -> str:
    return str(name).strip().casefold()


def matches(column: str | int, names: Sequence[str]) -> list[int]:
    """The places that a number from 1 or a name could mean.

    A name, in any letter case, finds itself; failing that, a dotted path that ends in it (`translation.en`); failing
    that, itself as a language with a region or script (`en-US`).
    """
    if isinstance(column, int):
        return [column - 1] if 1 <= column <= len(names) else []
    wanted = folded(column)
    return (
        [place for place, name in enumerate(names) if folded(name) == wanted]
        or [place for place, name in enumerate(names) if folded(name).endswith(f".{wanted}")]
        or [place for place, name in enumerate(names) if _is_variety(name.strip().rpartition(".")[2], wanted)]
    )


def only_match(file: TableFile, place: Place, column: str | int, names: Sequence[str]) -> int:
    found = matches(column, names)
    if len(found) != 1:
        among = listed([names[own] for own in found] or names) if any(names) else len(names)
        problem = f"not one but {len(found)} of the columns: {among}" if found else f"not one of the {among} columns"
        raise file.fault(place, f"{file.key}.columns has {column!r}, {problem}")
    return found[0]


def choose(file: TableFile, place: Place, columns: Sequence[str | int] | None, names: Sequence[str]) -> list[int]:
    """The places of `columns`; with none, of the usual names; and an empty list if these are not there either."""
    if columns:
        places = [only_match(file, place, column, names) for column in columns]
        if places[0] == places[1]:
            raise file.fault(place, f"{file.key}.columns finds {names[places[0]]!r} twice; name two different ones")
        return places
    usual = [[_same_name(name, names) for name in pair] for pair in USUAL_NAMES]
    usual = [sides for sides in usual if all(sides)]
    if not usual:
        return []
    places = [own for sides in usual for side in sides for own in side]
    # Fields under different parents, such as `meta.source` and `target`, are seldom a pair.
    if len(places) > 2 or len({names[own].rpartition(".")[0] for own in places}) > 1:
        rivals = listed([names[own] for own in sorted(set(places))])
        raise file.fault(place, f"it is unclear whether the pair is among {rivals}; choose two with {file.key}.columns")
    return places


def oriented(file: TableFile, places: list[int], names: Sequence[str]) -> list[int]:
    """`places`, which only their order has chosen, with the column that a language names on that language's side."""
    if file.languages[0] == file.languages[1]:
        return places
    for side, language in enumerate(file.languages):
        if language and (named := matches(language, names)) and places[side] not in named:
            if places[1 - side] in named and not file.languages[1 - side]:
                return places[::-1]
            key, usual = f"{file.key}.{('source', 'target')[side]}_lang", listed([names[own] for own in places])
            problem = f"{key} is {language}, but the pair would be {usual}; choose two with {file.key}.columns"
            raise file.fault(None, problem)
    return places


def listed(names: Sequence[str]) -> str:
    """For a message, which must stay short whatever the file holds."""
    return str([name.strip()[:40] for name in names[:_MOST_LISTED]] + ["..."] * (len(names) > _MOST_LISTED))


def _same_name(wanted: str, names: Sequence[str]) -> list[int]:
    """`src` is no language, so `src-lang` is not a variety of it."""
    return [place for place in matches(wanted, names) if folded(names[place]).endswith(wanted)]


def _is_variety(name: str, language: str) -> bool:
    start, rest = name[: len(language)], name[len(language) :]
    same = folded(start).replace("_", "-") == language.replace("_", "-")
    return bool(same and _LANGUAGE.fullmatch(language) and (not rest or _SUBTAGS.fullmatch(rest)))
