"""The small trees that an XML file repeats, one at a time.

This drives expat itself, as `iterparse` does, because `iterparse` can neither refuse entities nor give a line.
"""

from collections.abc import Collection, Iterator
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from transformer_jax.data.readers.archives import open_bytes
from transformer_jax.data.readers.table_file import TableFile
from transformer_jax.data.readers.text import MAX_LINE_BYTES
from transformer_jax.errors import InputError

_CHUNK_BYTES = 2**16


def read_units(file: TableFile, root: str, units: Collection[str]) -> Iterator[tuple[int, Element]]:
    """Each element named in `units`, whole, and each other one outside them, bare. With its line, and no prefixes."""
    reader = _Reader(file, root, units)
    with open_bytes(file.path) as stream:
        while True:
            chunk = stream.read(_CHUNK_BYTES)
            yield from reader.feed(chunk)
            if not chunk:
                return


class _Reader:
    def __init__(self, file: TableFile, root: str, units: Collection[str]) -> None:
        self._file, self._units = file, units
        self._root: str | None = root
        self._found: list[tuple[int, Element]] = []
        self._tree, self._depth, self._line, self._start, self._fed = TreeBuilder(), 0, 0, 0, 0
        self._parser = parser = expat.ParserCreate()
        parser.buffer_text = parser.specified_attributes = True
        parser.StartElementHandler, parser.EndElementHandler = self._open, self._close
        # Where a file names a DTD, expat would skip an unknown entity without a word.
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._refuse_entity

    def feed(self, chunk: bytes) -> list[tuple[int, Element]]:
        """An empty chunk ends the file."""
        self._found, self._fed = [], self._fed + len(chunk)
        try:
            self._parser.Parse(chunk, not chunk)
        except InputError:
            raise
        except expat.ExpatError as error:
            problem = f"not well-formed XML ({expat.ErrorString(error.code)})"
            raise self._file.fault(error.lineno, f"{problem}; mend it, or export it again as UTF-8") from error
        except (ValueError, LookupError) as error:
            raise self._file.fault(None, f"{error}; export it again as UTF-8") from error
        if self._fed - (self._start if self._depth else self._parser.CurrentByteIndex) > 2 * MAX_LINE_BYTES:
            line = self._line if self._depth else self._parser.CurrentLineNumber
            raise self._file.fault(line, f"a unit or tag of over {2 * MAX_LINE_BYTES:,} bytes; split or remove it")
        return self._found

    def _open(self, name: str, attributes: dict[str, str]) -> None:
        name = name.rpartition(":")[2]
        if not self._depth:
            self._line, self._start = self._parser.CurrentLineNumber, self._parser.CurrentByteIndex
            if self._root not in (None, name):
                problem = f"it starts with <{name[:40]}>, not <{self._root}>"
                raise self._file.fault(self._line, f"{problem}; end its name as its format does")
            self._root = None
            if name not in self._units:
                self._found.append((self._line, Element(name, attributes)))
                return
            self._tree = TreeBuilder()
            self._parser.CharacterDataHandler = self._tree.data
        self._depth += 1
        self._tree.start(name, attributes)

    def _close(self, name: str) -> None:
        if self._depth:
            self._depth -= 1
            element = self._tree.end(name.rpartition(":")[2])
            if not self._depth:
                self._parser.CharacterDataHandler = None
                self._found.append((self._line, element))

    def _refuse_entity(self, name: str, *_: Any) -> None:
        problem = f"the XML entity {name[:40]!r} is not expanded; write its text in its place"
        raise self._file.fault(self._parser.CurrentLineNumber, problem)
