"""A document as markup, which is copied, and blocks of running text, which are translated."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import regex

from transformer_jax.inference.text.words import Span

OBJECT = "\ufffc"  # Unicode's character for an object within text.
DEEPEST = 64  # An inline element that is nested this deeply stays where it is.

# Format arguments without a name or a number, whose order is their meaning. In a URL, %2F is an escape.
POSITIONAL = regex.compile(
    r"%%(*SKIP)(*FAIL)|%(?![\dA-F]{2})[\-+#']*+[\d*]*+(?:\.[\d*]++)?[hlz]*+[sdiuxXfeEgGcr@SoFaACp]|\{(?:[:!][^{}]*+)?\}"
)

Parts = list["str | Block"]


class Protected(NamedTuple):
    """A span of a block's text that is copied to the output.

    Attributes:
        is_word: Whether it counts as a word of the sentence, as a name does and an image or an emoji does not.
        stand_in: What the model should preferably read in its place.
    """

    start: int
    end: int
    is_word: bool = True
    stand_in: str = ""


@dataclasses.dataclass
class Element:
    """Inline markup around a span of a block's text, such as a link."""

    opening: Parts
    start: int
    closing: str
    end: int = 0
    children: list["Element"] = dataclasses.field(default_factory=list)


class Block:
    """A paragraph, a heading or the like. Its `text` is what a person reads, without the tags.

    Attributes:
        escape: Turns text into the document's format.
        markup: What the character at each of these positions is written as. It may hold blocks, such as an `alt` text.
        ordered: The positions of markup that must stay in order, because it has a positional argument.
    """

    def __init__(self, escape: Callable[[str], str] = str) -> None:
        self.escape, self.size = escape, 0
        self.protected: list[Protected] = []
        self.markup: dict[int, Parts] = {}
        self.ordered: set[int] = set()
        self.elements: list[Element] = []
        self._open: list[Element] = []
        self._chunks: list[str] = []
        self._origins: list[tuple[int, int, int]] = []  # A chunk's position here, and its span in the document.
        self._last_visible = -1

    @classmethod
    def of(cls, text: str, origin: int = 0, escape: Callable[[str], str] = str) -> "Block":
        block = cls(escape)
        block.add_text(text, (origin, origin + len(text)))
        return block

    @functools.cached_property
    def text(self) -> str:
        return "".join(self._chunks)

    def add_text(self, text: str, origin: Span = (0, 0)) -> None:
        if text:
            self._chunks.append(text)
            self._origins.append((self.size, *origin))
            self._last_visible = self._last_visible if text.isspace() else self.size
            self.size += len(text)

    def add_markup(self, parts: Parts, is_word: bool, origin: Span = (0, 0), character: str = OBJECT) -> None:
        if _has_an_argument(parts):
            self.ordered.add(self.size)
        self.protected.append(Protected(self.size, self.size + 1, is_word or self.size in self.ordered))
        self.markup[self.size] = parts
        self.add_text(character, origin)

    def add_line_break(self, written: str, origin: Span = (0, 0)) -> None:
        """A line break that a sentence may run over. `written` includes the next line's indent or markers."""
        self.markup[self.size] = [written]
        self.add_text("\n", origin)

    def open(self, opening: Parts, closing: str) -> None:
        """Tags with a positional argument are not free to move, so the model reads a stand-in for each."""
        if _has_an_argument([*opening, closing]):
            self.ordered.add(self.size)
            self.add_markup(opening, is_word=True)
            self._open.append(Element([], -1, closing))
        else:
            self._open.append(Element(opening, self.size, closing))

    def close(self) -> None:
        element = self._open.pop()
        element.end = self.size
        if not element.opening:
            self.ordered.add(self.size)
            self.add_markup([element.closing], is_word=True)
        elif self._last_visible < element.start:
            self.add_markup([*element.opening, element.closing], is_word=False)
        else:
            next((outer.children for outer in reversed(self._open) if outer.opening), self.elements).append(element)

    @functools.cached_property
    def all_elements(self) -> list[Element]:
        elements = list(self.elements)
        for element in elements:
            elements += element.children
        return elements

    @functools.cached_property
    def tag_positions(self) -> list[int]:
        return sorted({position for element in self.all_elements for position in (element.start, element.end)})

    def tags_inside(self, start: int, end: int) -> list[int]:
        positions = self.tag_positions if self.elements else []
        return positions[bisect.bisect_right(positions, start) : bisect.bisect_left(positions, end)]

    def in_the_document(self, start: int, end: int) -> Span:
        first, last = (
            bisect.bisect_right(self._origins, at, key=lambda origin: origin[0]) - 1 for at in (start, end - 1)
        )
        (position, origin, _), (last_position, last_origin, last_end) = self._origins[first], self._origins[last]
        return origin + start - position, last_end if end - 1 in self.markup else last_origin + end - last_position


def _has_an_argument(parts: Parts) -> bool:
    return any(POSITIONAL.search(part if isinstance(part, str) else part.text) for part in parts)


def blocks_in(parts: Parts) -> Iterator[Block]:
    """All the blocks, including those inside markup, such as an `alt` text."""
    for part in parts:
        if isinstance(part, Block):
            yield part
            if part.markup or part.elements:
                for inner in (*part.markup.values(), *(element.opening for element in part.all_elements)):
                    yield from blocks_in(inner)


def within(spans: list[Protected], start: int, end: int) -> list[Protected]:
    """The spans that start in a range. `spans` must be sorted."""
    return spans[bisect.bisect_left(spans, (start,)) : bisect.bisect_left(spans, (end,))]
