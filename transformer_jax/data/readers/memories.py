"""Translation memories and localisation files: TMX, and XLIFF 1.2 and 2. Their columns are languages."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from transformer_jax.data.readers.columns import folded, listed, matches, only_match, oriented
from transformer_jax.data.readers.grids import SAMPLE_ROWS
from transformer_jax.data.readers.table_file import TableFile
from transformer_jax.data.readers.xml_units import read_units

_ROLES = ("source", "target")
# The attributes that hold an empty tag's text.
_EQUIVALENTS = ("equiv-text", "equiv")
# The states in which tools fill a target with a copy of the source. XLIFF 1.2 has them on it, and 2 on the segment.
_UNTRANSLATED = {"new", "needs-translation", "initial"}


class _Unit(NamedTuple):
    line: int
    source_language: str
    languages: tuple[str, ...]
    texts: Sequence[str]


def tmx_pairs(file: TableFile) -> Iterator[tuple[str, str]]:
    if any(isinstance(column, int) for column in file.columns or ()):
        raise file.fault(None, f"a TMX's languages have no order; name them, as in {file.key}.columns=[en,de]")
    return _pairs(file, _tmx_units(file))


def xliff_pairs(file: TableFile) -> Iterator[tuple[str, str]]:
    units = _xliff_units(file)
    if file.columns and all(matches(column, _ROLES) for column in file.columns):
        units = (unit._replace(languages=_ROLES) for unit in units)
    return _pairs(file, units)


def _tmx_units(file: TableFile) -> Iterator[_Unit]:
    source = ""
    for line, element in read_units(file, "tmx", ["tu"]):
        if element.tag == "header":
            source = _language(element, "srclang")
        elif element.tag == "tu" and (variants := element.findall("tuv")):
            languages = tuple(_language(variant, "xml:lang", "lang") for variant in variants)
            declared = _language(element, "srclang") if source in ("", "*all*") else source
            yield _Unit(line, declared, languages, [_text(variant.find("seg")) for variant in variants])


def _xliff_units(file: TableFile) -> Iterator[_Unit]:
    source, target = _ROLES
    for line, element in read_units(file, "xliff", ["trans-unit", "segment"]):
        if element.tag == "xliff" or "source-language" in element.attrib:
            source = _language(element, "srcLang", "source-language") or "source"
            target = _language(element, "trgLang", "target-language") or "target"
        elif element.tag in ("trans-unit", "segment"):
            sides = [element.find(role) for role in _ROLES]
            # XLIFF 1.2 may name the target's language only here.
            own = _language(sides[1], "xml:lang") if target == "target" and sides[1] is not None else ""
            texts = [_text(side) for side in sides]
            states = {own.get("state") for own in (element, sides[1]) if own is not None}
            if states & _UNTRANSLATED and texts[0] == texts[1]:
                texts[1] = ""
            yield _Unit(line, source, (source, own or target), texts)


def _language(element: Element, *attributes: str) -> str:
    return next(filter(None, map(element.get, attributes)), "").strip().replace("_", "-")


def _text(segment: Element | None) -> str:
    """All of it, with what inline tags enclose or stand for."""
    if segment is None:
        return ""
    for tag in itertools.islice(segment.iter(), 1, None):
        if not tag.text and not len(tag):
            breaks = "lb" in (tag.get("ctype"), tag.get("type")) or tag.get("subType") == "xlf:lb"
            tag.text = next(filter(None, map(tag.get, _EQUIVALENTS)), " " * breaks)
    return "".join(segment.itertext())


def _pairs(file: TableFile, units: Iterator[_Unit]) -> Iterator[tuple[str, str]]:
    """A unit with one of the two languages has an empty side, and one with neither is no pair."""
    sample = list(itertools.islice(units, SAMPLE_ROWS))
    if not sample:
        return
    columns = file.columns or _declared(file, sample)
    seen: dict[str, str] = {}
    read: list[set[str]] = [set(), set()]
    places: dict[tuple[str, ...], list[int | None]] = {}
    for unit in itertools.chain(sample, units):
        if unit.languages not in places:
            places = {} if len(places) > 1000 else places  # Memory stays flat, whatever the languages.
            places[unit.languages] = _places(file, unit, columns)
            seen |= {folded(language): language for language in unit.languages}
            for own, place in zip(read, places[unit.languages], strict=True):
                own.update([] if place is None else [folded(unit.languages[place])])
        source, target = places[unit.languages]
        if source is not None or target is not None:
            yield "" if source is None else unit.texts[source], "" if target is None else unit.texts[target]
    for column, own in zip(columns, read, strict=True):
        if not own:
            problem = f"no unit has {column!r}; choose two of {listed(list(seen.values()))} with {file.key}.columns"
            raise file.fault(None, problem)
        if len(own) > 1:
            file.warn(None, f"{listed(sorted(own))} are all read as {column!r}; {file.key}.columns can name just one")


def _declared(file: TableFile, sample: Sequence[_Unit]) -> list[str]:
    """The source language that the file declares, and the only other."""
    languages = list({folded(language): language for unit in sample for language in unit.languages}.values())
    languages = [language for language in languages if language != "target"] if len(languages) > 2 else languages
    sources = {tuple(matches(unit.source_language, languages)) for unit in sample}
    if len(languages) != 2 or sources not in ({(0,)}, {(1,)}):
        mend = f"name the source's and the target's with {file.key}.columns"
        raise file.fault(None, f"it has the languages {listed(languages)}; {mend}")
    return [languages[place] for place in oriented(file, [0, 1] if sources == {(0,)} else [1, 0], languages)]


def _places(file: TableFile, unit: _Unit, columns: Sequence[str | int]) -> list[int | None]:
    found = [matches(column, unit.languages) for column in columns]
    places: list[int | None] = [
        only_match(file, unit.line, column, unit.languages) if own else None
        for column, own in zip(columns, found, strict=True)
    ]
    if places[0] is not None and places[0] == places[1]:  # `en` and `en-GB`, in a unit that has only the latter.
        places[min((0, 1), key=lambda side: len(str(columns[side])))] = None
    others = [name for place, name in enumerate(unit.languages) if place not in places and name != "target"]
    if others and not file.columns:
        raise file.fault(unit.line, f"{others[0]!r} is a third language; choose two with {file.key}.columns")
    return places
