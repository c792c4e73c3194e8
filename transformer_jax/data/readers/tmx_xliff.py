"""The XML formats of translation tools: TMX, and XLIFF 1.2 and 2. Their columns are languages. Both are streamed."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from transformer_jax.data.readers.columns import (
    SAMPLE_ROWS,
    TableFile,
    fold,
    matching_columns,
    only_match,
    order_by_language,
    short_list,
)
from transformer_jax.data.readers.compression import open_bytes
from transformer_jax.data.readers.text import MAX_LINE_BYTES, Pair
from transformer_jax.errors import InputError

_ROLES = ("source", "target")
_TEXT_ATTRIBUTES = ("equiv-text", "equiv")  # These hold the text that an empty inline tag stands for.
# In these states, tools fill a target with a copy of the source. XLIFF 1.2 marks the target, and XLIFF 2 the segment.
_UNTRANSLATED_STATES = {"new", "needs-translation", "initial"}
_CHUNK_BYTES = 2**16
_MAX_UNIT_BYTES = 2 * MAX_LINE_BYTES


class _Unit(NamedTuple):
    """A translation unit: one text in several languages."""

    line: int
    source_language: str
    languages: tuple[str, ...]
    texts: Sequence[str]


def tmx_pairs(file: TableFile) -> Iterator[Pair]:
    if any(isinstance(column, int) for column in file.columns or ()):
        raise file.error(None, f"a TMX's languages have no order; name them, as in {file.key}.columns=[en,de]")
    return _pairs_from_units(file, _tmx_units(file))


def xliff_pairs(file: TableFile) -> Iterator[Pair]:
    units = _xliff_units(file)
    if file.columns and all(matching_columns(column, _ROLES) for column in file.columns):
        units = (unit._replace(languages=_ROLES) for unit in units)
    return _pairs_from_units(file, units)


def _tmx_units(file: TableFile) -> Iterator[_Unit]:
    default_source = ""
    for line, element in _read_elements(file, "tmx", ["tu"]):
        if element.tag == "header":
            default_source = _language(element, "srclang")
        elif element.tag == "tu" and (variants := element.findall("tuv")):
            languages = tuple(_language(variant, "xml:lang", "lang") for variant in variants)
            source = _language(element, "srclang") if default_source in ("", "*all*") else default_source
            yield _Unit(line, source, languages, [_segment_text(variant.find("seg")) for variant in variants])


def _xliff_units(file: TableFile) -> Iterator[_Unit]:
    source, target = _ROLES
    for line, element in _read_elements(file, "xliff", ["trans-unit", "segment"]):
        if element.tag == "xliff" or "source-language" in element.attrib:
            source = _language(element, "srcLang", "source-language") or "source"
            target = _language(element, "trgLang", "target-language") or "target"
        elif element.tag in ("trans-unit", "segment"):
            sides = [element.find(role) for role in _ROLES]
            # XLIFF 1.2 may name the target language only on each <target>.
            unit_target = _language(sides[1], "xml:lang") if target == "target" and sides[1] is not None else ""
            texts = [_segment_text(side) for side in sides]
            states = {tag.get("state") for tag in (element, sides[1]) if tag is not None}
            if states & _UNTRANSLATED_STATES and texts[0] == texts[1]:
                texts[1] = ""
            yield _Unit(line, source, (source, unit_target or target), texts)


def _language(element: Element, *attributes: str) -> str:
    return next(filter(None, map(element.get, attributes)), "").strip().replace("_", "-")


def _segment_text(segment: Element | None) -> str:
    """Includes the text that inline tags enclose or stand for."""
    if segment is None:
        return ""
    for tag in itertools.islice(segment.iter(), 1, None):
        if not tag.text and not len(tag):
            is_line_break = "lb" in (tag.get("ctype"), tag.get("type")) or tag.get("subType") == "xlf:lb"
            tag.text = next(filter(None, map(tag.get, _TEXT_ATTRIBUTES)), " " * is_line_break)
    return "".join(segment.itertext())


# From units to pairs.


def _pairs_from_units(file: TableFile, units: Iterator[_Unit]) -> Iterator[Pair]:
    """A unit that has only one of the two languages gives a pair with an empty side. One with neither is skipped."""
    sample = list(itertools.islice(units, SAMPLE_ROWS))
    if not sample:
        return
    columns = file.columns or _declared_languages(file, sample)
    all_languages: dict[str, str] = {}
    matched_languages: list[set[str]] = [set(), set()]
    cache: dict[tuple[str, ...], list[int | None]] = {}
    for unit in itertools.chain(sample, units):
        if unit.languages not in cache:
            cache = {} if len(cache) > 1000 else cache  # Keeps memory flat, however the languages vary.
            cache[unit.languages] = _column_indices(file, unit, columns)
            all_languages |= {fold(language): language for language in unit.languages}
            for matched, index in zip(matched_languages, cache[unit.languages], strict=True):
                matched.update([] if index is None else [fold(unit.languages[index])])
        source, target = cache[unit.languages]
        if source is not None or target is not None:
            yield "" if source is None else unit.texts[source], "" if target is None else unit.texts[target]
    for column, matched in zip(columns, matched_languages, strict=True):
        if not matched:
            fix = f"choose two of {short_list(list(all_languages.values()))} with {file.key}.columns"
            raise file.layout_error(None, f"no unit has {column!r}", fix)
        if len(matched) > 1:
            variants = short_list(sorted(matched))
            file.warn(None, f"{variants} are all read as {column!r}; {file.key}.columns can name just one")


def _declared_languages(file: TableFile, sample: Sequence[_Unit]) -> list[str]:
    """The source language that the file declares, and its only other language."""
    languages = list({fold(language): language for unit in sample for language in unit.languages}.values())
    languages = [language for language in languages if language != "target"] if len(languages) > 2 else languages
    sources = {tuple(matching_columns(unit.source_language, languages)) for unit in sample}
    if len(languages) != 2 or sources not in ({(0,)}, {(1,)}):
        fix = f"name the source and target languages with {file.key}.columns"
        raise file.layout_error(None, f"it has the languages {short_list(languages)}", fix)
    return [languages[index] for index in order_by_language(file, [0, 1] if sources == {(0,)} else [1, 0], languages)]


def _column_indices(file: TableFile, unit: _Unit, columns: Sequence[str | int]) -> list[int | None]:
    indices = [
        only_match(file, unit.line, column, unit.languages) if matching_columns(column, unit.languages) else None
        for column in columns
    ]
    if indices[0] is not None and indices[0] == indices[1]:  # `en` and `en-GB`, in a unit that has only the latter.
        indices[min((0, 1), key=lambda side: len(str(columns[side])))] = None
    others = [name for index, name in enumerate(unit.languages) if index not in indices and name != "target"]
    if others and not file.columns:
        raise file.layout_error(unit.line, f"{others[0]!r} is a third language", f"choose two with {file.key}.columns")
    return indices


# Streaming XML.


def _read_elements(file: TableFile, root: str, unit_tags: Collection[str]) -> Iterator[tuple[int, Element]]:
    """Yields elements with their line numbers, and without namespace prefixes.

    An element with one of `unit_tags` comes with its whole subtree. Elements outside those come without children.
    """
    parser = _StreamingParser(file, root, unit_tags)
    with open_bytes(file.path) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            yield from parser.parse(chunk)
        yield from parser.parse(b"")


class _StreamingParser:
    """Drives expat directly, because `iterparse`, defusedxml's included, gives no line numbers and limits no sizes."""

    def __init__(self, file: TableFile, root: str, unit_tags: Collection[str]) -> None:
        self._file, self._unit_tags = file, unit_tags
        self._expected_root: str | None = root
        self._finished: list[tuple[int, Element]] = []
        self._builder, self._depth, self._bytes_read = TreeBuilder(), 0, 0
        self._unit_line, self._unit_offset = 0, 0
        self._expat = parser = expat.ParserCreate()
        parser.buffer_text = parser.specified_attributes = True
        parser.StartElementHandler, parser.EndElementHandler = self._start_tag, self._end_tag
        # If a file names a DTD, expat would silently skip an unknown entity.
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._refuse_entity

    def parse(self, chunk: bytes) -> list[tuple[int, Element]]:
        """Returns the elements that `chunk` completes. An empty chunk ends the file."""
        self._finished, self._bytes_read = [], self._bytes_read + len(chunk)
        try:
            self._expat.Parse(chunk, not chunk)
        except InputError:
            raise
        except expat.ExpatError as error:
            problem = f"not well-formed XML ({expat.ErrorString(error.code)})"
            raise self._file.error(error.lineno, f"{problem}; fix it, or export it again as UTF-8") from error
        except (ValueError, LookupError) as error:
            raise self._file.error(None, f"{error}; export it again as UTF-8") from error
        if self._bytes_read - (self._unit_offset if self._depth else self._expat.CurrentByteIndex) > _MAX_UNIT_BYTES:
            line = self._unit_line if self._depth else self._expat.CurrentLineNumber
            raise self._file.error(line, f"a unit or tag of over {_MAX_UNIT_BYTES:,} bytes; split or remove it")
        return self._finished

    def _start_tag(self, name: str, attributes: dict[str, str]) -> None:
        name = name.rpartition(":")[2]
        if not self._depth:
            self._unit_line, self._unit_offset = self._expat.CurrentLineNumber, self._expat.CurrentByteIndex
            if self._expected_root not in (None, name):
                problem = f"it starts with <{name[:40]}>, not <{self._expected_root}>"
                raise self._file.error(self._unit_line, f"{problem}; give it its format's extension")
            self._expected_root = None
            if name not in self._unit_tags:
                self._finished.append((self._unit_line, Element(name, attributes)))
                return
            self._builder = TreeBuilder()
            self._expat.CharacterDataHandler = self._builder.data
        self._depth += 1
        self._builder.start(name, attributes)

    def _end_tag(self, name: str) -> None:
        if self._depth:
            self._depth -= 1
            element = self._builder.end(name.rpartition(":")[2])
            if not self._depth:
                self._expat.CharacterDataHandler = None
                self._finished.append((self._unit_line, element))

    def _refuse_entity(self, name: str, *_: Any) -> None:
        problem = f"the XML entity {name[:40]!r} is not expanded; write its text in its place"
        raise self._file.error(self._expat.CurrentLineNumber, problem)
